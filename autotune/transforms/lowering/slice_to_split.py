"""Slices of one tensor that tile one of its axes become a single Split."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import constant, is_used, kind, operand, optional
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweep

Span = tuple[int, int]


def slice_to_split(model: ir.Model, settings: Settings, /) -> Outcome:
    """Merge every such group; its site is its first Slice."""
    passed: set[ir.Node] = set()

    def step(node: ir.Node, emit: Emitter) -> bool:
        merged = _merge(node, emit, passed)
        # A Split made from here on would come too late for this node's readers.
        passed.add(node)
        return merged

    return sweep(model, "split", step, "no Slices of one tensor tile an axis of fixed size")


def _merge(node: ir.Node, emit: Emitter, passed: set[ir.Node]) -> bool:
    cut = _cut(node)
    if cut is None:
        return False
    x, (axis, length, own) = operand(node), cut
    parts: dict[Span, list[ir.Node]] = {}
    for other in x.consumers():
        if other.graph is node.graph and other not in passed and is_used(*other.outputs):
            found = _cut(other)
            if found is not None and found[0] == axis and operand(other) is x:
                parts.setdefault(found[2], []).append(other)
    before, after = _tiling(parts, 0, own[0]), _tiling(parts, own[1], length)
    if before is None or after is None or not (before or after):
        return False
    spans = [*before, own, *after]
    lengths = emit.ints(*(end - start for start, end in spans))
    results = emit.multi("Split", len(spans), x, lengths, axis=axis)
    for span, result in zip(spans, results, strict=True):
        for other in parts[span]:
            substitute(other.outputs[0], result)
    return True


def _cut(node: ir.Node) -> tuple[int, int, Span] | None:
    """Give the one axis that a Slice cuts, its length, and the span that is kept."""
    shape = sizes(operand(node)) if kind(node) == "Slice" else None
    if not shape:
        return None
    numbers = []
    for index, default in ((1, 0), (2, 0), (3, 0), (4, 1)):
        array = constant(optional(node, index))
        if optional(node, index) is not None and (array is None or array.size != 1):
            return None
        numbers.append(default if array is None else int(array.item()))
    start, end, axis, step = numbers
    length = shape[axis]
    if step != 1 or not isinstance(length, int):
        return None
    start, end, _ = slice(start, end).indices(length)
    return (axis % len(shape), length, (start, end)) if start < end else None


def _tiling(spans: Iterable[Span], start: int, end: int) -> list[Span] | None:
    paths: dict[int, list[Span]] = {start: []}
    for span in sorted(spans):
        if span[0] in paths:
            paths.setdefault(span[1], [*paths[span[0]], span])
    return paths.get(end)
