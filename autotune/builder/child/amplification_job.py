"""The job that finds where a model amplifies rounding."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.builder.child.build_jobs import pipeline_of
from autotune.builder.ranges import FeedFile
from autotune.model.facts import ModelFile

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


def find_amplifier(
    source: ModelFile,
    feed: FeedFile,
    perturbed: FeedFile,
    outputs: tuple[str, ...],
    limit: float,
    checks_default: bool,
) -> Amplification | None:
    """Find where rounding errors grow beyond the limit in these outputs, if they do."""
    from autotune.builder.child.error_growth import default_is_sound, find_growth
    from autotune.transforms.graph.kept import ancestors

    model, arrays = pipeline_of(source).build({}, {})[0], feed.read()
    passes = find_growth(model, arrays, perturbed.read(), outputs, _SHARE * limit)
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
        sound=not checks_default or default_is_sound(model, arrays, passes, limit),
    )
