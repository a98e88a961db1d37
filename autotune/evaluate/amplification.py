"""Models that amplify rounding: no two ways of computing them agree."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

from autotune.builder.child.amplification_job import Amplification, find_amplifier
from autotune.builder.processes import Processes
from autotune.builder.ranges import FeedFile
from autotune.evaluate.reference import Reference
from autotune.measure.child import ChildError
from autotune.measure.client import WorkerClient
from autotune.model.feeds import Feed
from autotune.model.stress import perturbed
from autotune.objective.errors import Errors
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules

# While the baseline is right, so many feeds are enough to look at.
_FEEDS = 2
# From this share of the limit, rounding alone gets trials rejected on some of the other feeds.
_NEAR = 0.2


def find_amplification(
    processes: Processes,
    worker: WorkerClient,
    reference: Reference,
    rules: Rules,
    limits: Limits,
    baseline: Errors | None,
) -> Amplification | None:
    """Run the reference, which the worker holds, on inputs moved by their last bit.

    `baseline` has the errors of a default session on the CPU that breaks the limits.
    """
    feed, noise = _noisiest(worker, reference, rules, limits, every=bool(baseline))
    breaks = bool(limits.violation(noise))
    if not (breaks or baseline or noise.error > _NEAR * limits.error):
        return None
    # Integer inputs have no last bit to move, so the job adds noise inside the graph too.
    own = FeedFile.write(feed, processes.scratch / "plain.npz")
    other = FeedFile.write(perturbed(feed), processes.scratch / "perturbed.npz")
    judged = tuple(port.name for port in rules.outputs if not rules.skips(port.name))
    found = None
    with suppress(ChildError):
        found = processes.run(
            find_amplifier, reference.source, own, other, judged, limits.error, bool(baseline)
        )
    if found is None and breaks:
        found = Amplification(sound=bool(baseline and limits.explained(baseline, noise)))
    if found and breaks and not noise.fault and math.isfinite(noise.error):
        return replace(found, error=noise.error if noise.error > limits.error else None)
    return found


def _noisiest(
    worker: WorkerClient,
    reference: Reference,
    rules: Rules,
    limits: Limits,
    *,
    every: bool,
) -> tuple[Feed, Errors]:
    """Give the first feed on which the last bit breaks the limits, or else the worst one."""
    known, seen = reference.scale(rules), []
    own = zip(reference.feeds.search, reference.outputs, strict=True)
    for feed, expected in sorted(own, key=lambda each: each[0].size)[: None if every else _FEEDS]:
        tracker, moved = known.with_same_scale(), perturbed(feed)
        if moved.digest() != feed.digest():
            with suppress(ChildError):
                tracker.add(moved, expected, worker.run(moved))
        seen.append((feed, tracker.errors()))
        if limits.violation(tracker.errors()):
            return seen[-1]
    return max(seen, key=lambda each: each[1].error)
