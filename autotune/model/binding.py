"""The sizes that `--freeze-shapes` gives to free axes, taken from the feeds."""

from __future__ import annotations

from collections.abc import Sequence

from autotune.model.facts import Port
from autotune.model.feeds import Feed


def bound_shapes(inputs: Sequence[Port], feeds: Sequence[Feed]) -> dict[str, list[int | None]]:
    """Give each input's shape, with None for an axis on which the feeds differ."""
    shapes = {}
    for port in inputs:
        seen = {feed.shapes[port.name] for feed in feeds}
        if len({len(shape) for shape in seen}) == 1:
            axes = zip(*seen, strict=True)
            shapes[port.name] = [a[0] if len(set(a)) == 1 else None for a in axes]
    return shapes
