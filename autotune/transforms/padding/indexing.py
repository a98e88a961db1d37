"""Rules for operators that pick elements, or join tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import add

from autotune.transforms.graph.shapes import OPEN_END
from autotune.transforms.padding.elementwise import AS_VALUE
from autotune.transforms.padding.facts import Fact, Positions, Rule, Step, UnprovedError
from autotune.transforms.padding.intervals import hull
from autotune.transforms.padding.size import ONE, ZERO, Size

_ANY_POSITION = "reads positions that may lie in the padding"


def _keep(step: Step, x: Fact, axis: int, count: int) -> None:
    """Keep the first positions, which the node reads, from being cut off."""
    if x.shape[axis] != step.length:
        raise UnprovedError(_ANY_POSITION)
    step.conditions.shortest = max(step.conditions.shortest, count)


def _slice(step: Step) -> Fact:
    result, starts, ends = step[0], step.numbers(1), step.sizes(2)
    axes = step.numbers(3) if step.optional(3) else range(len(starts))
    strides = step.numbers(4) if step.optional(4) else [1] * len(starts)
    for start, end, axis, stride in zip(starts, ends, axes, strides, strict=True):
        result = _slice_axis(step, result, axis % result.rank, start, end, stride)
    return result


def _slice_axis(step: Step, x: Fact, axis: int, start: int, end: Size, stride: int) -> Fact:
    size, stop = x.shape[axis], end.number
    if (start, stride) == (0, 1) and (step.equal(size, end) or (stop or 0) >= OPEN_END):
        return x
    if stop is None:
        return _slice_table(step, x, axis, start, end - Size(start), stride)
    if axis in x.positions:
        if stride < 1 or start < 0 or not 0 <= stop < OPEN_END:
            raise UnprovedError(_ANY_POSITION)
        _keep(step, x, axis, stop)
        return x.resized(axis, ONE if (start, stop) == (0, 1) else step.unknown_size(axis))
    if size.number is None or stride < 1:
        return x.resized(axis, step.unknown_size(axis))
    return x.resized(axis, Size(len(range(size.number)[start:stop:stride])))


def _slice_table(step: Step, x: Fact, axis: int, start: int, count: Size, stride: int) -> Fact:
    """Take as many rows of a table as a free axis has, as for position embeddings."""
    rows = x.shape[axis].number
    forward = rows is not None and start >= 0 and stride == 1
    if not (forward and step.conditions.limit(count, (rows or 0) - start, step.node)):
        raise UnprovedError(AS_VALUE)
    result = x.resized(axis, count)
    return result.with_positions(axis, x.along(axis)) if step.is_cut(count) else result


def _looked_up(x: Fact, axes: range, at: Fact) -> Fact:
    """Describe a lookup, in which the axes of the indices take the place of `axes`."""
    shape = (*x.shape[: axes.start], *at.shape, *x.shape[axes.stop :])
    shift = at.rank - len(axes)
    kept = {a: a if a < axes.start else a + shift for a in range(x.rank) if a not in axes}
    positions = {axes.start + a: each for a, each in at.computed(x.values).positions.items()}
    return Fact(shape, x.values, {**x.moved(shape, kept).positions, **positions})


def _own_position(step: Step, x: Fact, axis: int, at: Fact) -> int:
    """Find the axis of the indices along which each reads its own position of `x`."""
    if at.counts is None or x.positions[axis].inner != ONE:
        raise UnprovedError(_ANY_POSITION)
    in_row = step.equal(at.stride or x.shape[axis], step.length)
    if not (in_row and step.equal(at.shape[at.counts], step.length)):
        raise UnprovedError(_ANY_POSITION)
    return at.counts


def _gather(step: Step) -> Fact:
    x, at = step[0], step[1]
    axis = step.axis(0)
    result = _looked_up(x, range(axis, axis + 1), at)
    if axis not in x.positions:
        if step.holds_length(at):
            raise UnprovedError(AS_VALUE)
        return result
    if at.contents is not None and at.values.low >= 0:
        _keep(step, x, axis, int(at.values.high) + 1)
        return result
    return result.with_positions(axis + _own_position(step, x, axis, at), x.positions[axis])


def gather_nd(step: Step, coordinates: list[Fact]) -> Fact:
    """Describe a GatherND; `coordinates` are the tensors that its indices were joined from."""
    x, at = step[0], step[1]
    depth = at.shape[-1].number
    if depth is None or step.attribute("batch_dims", 0):
        raise UnprovedError(_ANY_POSITION)
    result = _looked_up(x, range(depth), at.without([at.rank - 1]))
    for axis in (axis for axis in x.positions if axis < depth):
        if len(coordinates) != depth or any(each.shape[-1] != ONE for each in coordinates):
            raise UnprovedError(_ANY_POSITION)
        to = _own_position(step, x, axis, coordinates[axis])
        result = result.with_positions(to, x.positions[axis])
    return result


def _gather_elements(step: Step) -> Fact:
    x, at = step[0], step[1]
    axis = step.axis(0)
    step.need_whole(x, [axis])
    for other in {*x.positions, *at.positions} - {axis}:
        same = step.equal(x.shape[other], at.shape[other])
        if not same or x.positions[other].inner != at.positions[other].inner:
            raise UnprovedError(_ANY_POSITION)
    return at.computed(x.values)


def _concat(step: Step) -> Fact:
    parts = step.given()
    axis = step.axis(0)
    for part in parts:
        step.need_whole(part, [axis])
    layout = step.broadcast(*(part.resized(axis, ONE) for part in parts))
    if any(part.positions.keys() != layout.positions.keys() for part in parts):
        raise UnprovedError("joins positions to an axis that cannot be cut with them")
    fixed = not any(part.shape[axis].symbols for part in parts)
    size = reduce(add, (part.shape[axis] for part in parts)) if fixed else step.unknown_size(axis)
    positions = {
        a: Positions(
            hull(*(part.positions[a].first for part in parts)),
            hull(*(part.positions[a].cut_off for part in parts)),
            each.inner,
        )
        for a, each in layout.positions.items()
    }
    values = hull(*(part.values for part in parts))
    return replace(layout.resized(axis, size), values=values, positions=positions)


def _split(step: Step) -> list[Fact]:
    x, count = step[0], len(step.node.outputs)
    axis = step.axis(0)
    step.need_whole(x, [axis])
    if step.optional(1):
        return [x.resized(axis, Size(size)) for size in step.numbers(1)]
    return [x.resized(axis, x.shape[axis] / Size(count))] * count


def _pad(step: Step) -> Fact:
    result, pads = step[0].computed(), step.numbers(1)
    axes = step.numbers(3) if step.optional(3) else range(result.rank)
    for named, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if before or after:
            step.need_whole(result, [axis := named % result.rank])
            size = result.shape[axis] + Size(before + after)
            fixed = not size.symbols and size != ZERO
            result = result.resized(axis, size if fixed else step.unknown_size(axis))
    return result


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
}
