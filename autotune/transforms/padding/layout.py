"""Rules for operators that make tensors of a shape, or give elements another shape."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from autotune.transforms.graph.shapes import OPEN_END
from autotune.transforms.padding.elementwise import AS_VALUE, of_sizes
from autotune.transforms.padding.facts import Fact, Positions, Rule, Step, UnprovedError
from autotune.transforms.padding.intervals import ZEROS, Interval
from autotune.transforms.padding.size import ONE, ZERO, Size, product

_REST = Size(-1)


def _shape(step: Step) -> Fact:
    attributes = step.node.attributes
    span = slice(attributes.get_int("start"), attributes.get_int("end"))
    return of_sizes(np.array(step[0].shape[span], object))


def _range(step: Step) -> Fact:
    (start,), (limit,), (delta,) = step.numbers(0), step.sizes(1), step.numbers(2)
    size = limit - Size(start)
    if delta != 1 or size.offset or size.factor < 0 or (step.is_cut(size) and size != step.length):
        raise UnprovedError(AS_VALUE)
    values = Interval(start, start + OPEN_END)
    positions = {0: Positions(Interval(start, start), values)} if step.is_cut(size) else {}
    return Fact((size,), values, positions, counts=None if start else 0)


def _constant_of_shape(step: Step) -> Fact:
    tensor = step.node.attributes.get_tensor("value")
    fill = 0.0 if tensor is None else float(tensor.numpy().item())
    return step.uniform(step.sizes(0), Interval(fill, fill))


def _expand(step: Step) -> Fact:
    x, target = step[0], step.sizes(1)
    shape = step.broadcast(x.computed(), replace(step.uniform(target), positions={})).shape
    added = len(shape) - x.rank
    kept = {i: i + added for i, size in enumerate(x.shape) if size == shape[i + added]}
    result = x.moved(shape, kept)
    everywhere = step.uniform(shape, x.values).positions
    return replace(result, positions={**everywhere, **result.positions})


def _tile(step: Step) -> Fact:
    result = step[0]
    for axis, times in enumerate(step.sizes(1)):
        if step.is_cut(times):
            raise UnprovedError(AS_VALUE)
        if times != ONE:
            step.need_whole(result, [axis])
            result = result.resized(axis, result.shape[axis] * times)
    return result


def _transpose(step: Step) -> Fact:
    x = step[0]
    order = step.node.attributes.get_ints("perm", range(x.rank)[::-1])
    return x.moved([x.shape[old] for old in order], {old: new for new, old in enumerate(order)})


def _unsqueeze(step: Step) -> Fact:
    x, added = step[0], step.numbers(1)
    rank = x.rank + len(added)
    kept = [axis for axis in range(rank) if axis not in added and axis - rank not in added]
    shape = [x.shape[kept.index(axis)] if axis in kept else ONE for axis in range(rank)]
    return x.moved(shape, dict(enumerate(kept)))


def _squeeze(step: Step) -> Fact:
    x = step[0]
    if step.optional(1) and step.numbers(1):
        dropped = [axis % x.rank for axis in step.numbers(1)]
    elif any(size.symbols for size in x.shape):
        raise UnprovedError("drops a free axis whenever its size is 1")
    else:
        dropped = [axis for axis, size in enumerate(x.shape) if size == ONE]
    step.need_whole(x, dropped)
    return x.without(dropped)


def _flatten(step: Step) -> Fact:
    shape, axis = step[0].shape, step.attribute("axis", 1)
    return _regroup(step, [product(shape[:axis]), product(shape[axis:])])


def _reshape(step: Step) -> Fact:
    source, target = step[0].shape, step.sizes(1)
    if not step.attribute("allowzero", 0):
        target = [source[axis] if size == ZERO else size for axis, size in enumerate(target)]
    # Exporters reshape one input to the sizes of another. A wrong guess only fails its guard.
    before, after = ([s for size in shape for s in size.symbols] for shape in (source, target))
    foreign = [symbol for symbol in after if symbol not in before]
    if foreign and (spare := [symbol for symbol in before if symbol not in after]):
        end = -1 if target[0] == _REST else 0
        step.equal(Size(1, (foreign[end],)), Size(1, (spare[end],)))
    if _REST in target:
        rest = product(source) / product(size for size in target if size != _REST)
        target = [rest if size == _REST else size for size in target]
    return _regroup(step, target)


def _regroup(step: Step, shape: list[Size]) -> Fact:
    """Follow each axis by the number of elements in front of it, which a reshape keeps."""
    x = step[0]
    if product(x.shape) != product(shape):
        raise UnprovedError("reshapes to sizes that need not fit another length")
    old, new = (
        [(product(sizes[:axis]), size) for axis, size in enumerate(sizes)]
        for sizes in (x.shape, shape)
    )
    result = x.moved(shape, {axis: new.index(each) for axis, each in enumerate(old) if each in new})
    cut = sorted(step.uniform(shape).positions)
    for (axis, each), to in zip(sorted(x.positions.items()), cut, strict=True):
        in_front = product(x.shape[: axis + 1]) / each.inner / step.length
        outer = in_front / new[to][0]
        result = result.with_positions(to, replace(each, inner=shape[to] / outer / step.length))
    return result


def _trilu(step: Step) -> Fact:
    x, (diagonal,) = step[0], step.numbers(1) if step.optional(1) else [0]
    if any(x.shape[axis] != step.length for axis in x.positions if axis >= x.rank - 2):
        raise UnprovedError("takes a triangle of merged axes")
    result = x.computed(Interval(min(x.values.low, 0), max(x.values.high, 0)))
    if (last := x.rank - 1) not in x.positions:
        return result
    # A causal mask shows the first key to every query.
    upper, first = step.attribute("upper", 1), result.values
    if upper and diagonal > 0:
        first = ZEROS
    elif not upper and diagonal >= 0:
        first = x.along(last).first
    return result.with_positions(last, Positions(first, result.values))


RULES: dict[str, Rule] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
