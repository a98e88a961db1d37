"""Models that amplify rounding: no two ways of computing them agree, and nobody is to blame."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace

from autotune.measure.child import ChildError
from autotune.measure.client import WorkerClient
from autotune.model.facts import ModelFile
from autotune.model.feeds import Feed, Feeds
from autotune.model.stress import nudged
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.objective.tally import Errors
from autotune.trial.jobs import pipeline_of
from autotune.trial.lab import Lab
from autotune.trial.ranges import FeedFile
from autotune.trial.reference import Reference

# While the baseline is right, so many feeds are enough to look at.
_FEEDS = 2
# Of the limit: the part that is tuned must leave room for its own rounding.
_SHARE = 0.5


@dataclass(frozen=True)
class Amplification:
    """Rounding alone moves the outputs by `error`, and grows most at `node`.

    `last` are the nodes up to which the graph has to stay as it is, and `kept` all of those.
    `sound` says that the default session is right before and after them.
    """

    error: float | None = None
    node: str = ""
    op_type: str = ""
    last: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    nodes: int = 0
    sound: bool = True

    def notice(self, *, against_default: bool) -> str:
        """Tell the user."""
        effect = (
            "changes its outputs" if self.error is None else f"gives an error of {self.error:.2g}"
        )
        text = f"This model amplifies rounding: a change in the last bit {effect}."
        if self.node:
            text += (
                f" The error grows at {self.op_type} '{self.node}', so {len(self.kept)} of the "
                f"{self.nodes} nodes, up to there, stay as they are."
            )
        return text + " Outputs are compared with your default session's." * against_default


@dataclass(frozen=True)
class FindGrowth:
    """Find where rounding errors grow beyond the limit in these outputs, if they do."""

    source: ModelFile
    feed: FeedFile
    nudged: FeedFile
    outputs: tuple[str, ...]
    limit: float
    checks_default: bool

    def run(self) -> Amplification | None:
        from autotune.transforms.kept import ancestors
        from autotune.trial.error_growth import default_is_sound, find_growth

        model, feed = pipeline_of(self.source).build({}, {})[0], self.feed.read()
        passes = find_growth(model, feed, self.nudged.read(), self.outputs, _SHARE * self.limit)
        if not passes:
            return None
        last = [each.node for found in passes for each in found]
        kept = ancestors(last)
        steepest = max(passes[0], key=lambda each: each.after / max(each.before, 1e-7)).node
        return Amplification(
            node=str(steepest.name),
            op_type=steepest.op_type,
            last=tuple(str(node.name) for node in last),
            kept=tuple(str(node.name) for node in model.graph if node in kept),
            nodes=len(model.graph),
            sound=not self.checks_default or default_is_sound(model, feed, passes, self.limit),
        )


def find_amplification(
    lab: Lab,
    worker: WorkerClient,
    reference: Reference,
    feeds: Feeds,
    rules: Rules,
    limits: Limits,
    baseline: Errors | None,
) -> Amplification | None:
    """Run the reference, which the worker holds, on inputs moved by their last bit.

    `baseline` has the errors of a default session on the CPU that is about to be blamed.
    """
    feed, noise = _noisiest(worker, reference, feeds, rules, limits, every=bool(baseline))
    breaks = bool(limits.breach(noise))
    if not (breaks or baseline):
        return None
    # Integer inputs have no last bit to move, so the job adds noise inside the graph too.
    own = FeedFile.write(feed, lab.scratch / "plain.npz")
    other = FeedFile.write(nudged(feed), lab.scratch / "nudged.npz")
    judged = tuple(port.name for port in rules.outputs if not rules.skips(port.name))
    found = None
    with suppress(ChildError):
        job = FindGrowth(reference.source, own, other, judged, limits.error, bool(baseline))
        found = lab.run(job)
    if found is None and breaks:
        found = Amplification(sound=bool(baseline and limits.explained(baseline, noise)))
    if found and breaks and not noise.fault and math.isfinite(noise.error):
        return replace(found, error=noise.error if noise.error > limits.error else None)
    return found


def _noisiest(
    worker: WorkerClient,
    reference: Reference,
    feeds: Feeds,
    rules: Rules,
    limits: Limits,
    *,
    every: bool,
) -> tuple[Feed, Errors]:
    """Give the first feed on which the last bit breaks the limits, or else the worst one."""
    known, seen = reference.scale(rules), []
    own = zip(feeds.search, reference.outputs, strict=True)
    for feed, expected in sorted(own, key=lambda each: each[0].size)[: None if every else _FEEDS]:
        tally, moved = known.pooling(), nudged(feed)
        if moved.digest() != feed.digest():
            with suppress(ChildError):
                tally.add(moved, expected, worker.run(moved))
        seen.append((feed, tally.errors()))
        if limits.breach(tally.errors()):
            return seen[-1]
    return max(seen, key=lambda each: each[1].error)
