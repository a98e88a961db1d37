"""The nodes that only move float data, as the steps of c/moves.h: one for each of their outputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from autotune.native.steps import Step
from autotune.transforms.graph.nodes import constant, is_weight, kind, operand, optional, rank
from autotune.transforms.graph.proved import sizes
from autotune.transforms.kernels.layout import permutation
from autotune.transforms.native.layers import is_float

# Beyond the size of any axis, and safe to add to one.
_END = 1 << 60


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """Give the inputs that a move reads when it runs. All others are constants."""
    return [operand(node, i) for i in range(len(node.inputs) if kind(node) == "Concat" else 1)]


def move_steps(node: ir.Node) -> list[Step]:
    """Describe a node, or give no steps if it is no such move."""
    if (describe := _MOVES.get(kind(node))) is None:
        return []
    data = data_inputs(node)
    fixed = all(x is None or is_weight(x) for x in node.inputs[len(data) :])
    # The runtime folds a move of weights.
    if not fixed or all(map(is_weight, data)) or not all(map(is_float, (*data, *node.outputs))):
        return []
    return describe(node, rank(data[0]))


def only_reshapes(node: ir.Node) -> bool:
    """Tell whether the runtime does a move without copying."""
    return kind(node) in ("Reshape", "Squeeze", "Unsqueeze", "Identity")


def _view(
    count: int, order: Iterable[int], ends: Mapping[int, tuple[int, int]] | None = None
) -> list[Step]:
    pairs = ((ends or {}).get(axis, (0, _END)) for axis in range(count))
    numbers = (max(-_END, min(end, _END)) for pair in pairs for end in pair)
    return [Step("view", numbers=(*numbers, *order), rank=count)]


def _integers(node: ir.Node, place: int) -> list[int]:
    given = constant(optional(node, place))
    return [] if given is None else [int(each) for each in given.reshape(-1)]


def _axis(node: ir.Node, count: int) -> int:
    return node.attributes.get_int("axis", 0) % count


def _slice(node: ir.Node, count: int) -> list[Step]:
    starts, ends, axes, steps = (_integers(node, place) for place in range(1, 5))
    if not starts or any(step != 1 for step in steps):
        return []
    given = zip(axes or range(len(starts)), starts, ends, strict=True)
    return _view(count, range(count), {axis % count: (start, end) for axis, start, end in given})


def _split(node: ir.Node, count: int) -> list[Step]:
    axis, parts = _axis(node, count), len(node.outputs)
    size = (sizes(node.inputs[0]) or [])[axis]
    lengths = _integers(node, 1)
    whole = sum(lengths) or size
    if not (whole and isinstance(whole, int)):
        return []
    lengths = lengths or [math.ceil(whole / parts)] * parts
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    views = (step for pair in ends for step in _view(count, range(count), {axis: pair}))
    return [replace(step, axis=axis, size=whole) for step in views]


def _gather(node: ir.Node, count: int) -> list[Step]:
    if rank(node.inputs[1]) != 0:
        return []
    axis, (index,) = _axis(node, count), _integers(node, 1)
    others = (each for each in range(count) if each != axis)
    return _view(count, others, {axis: (index, index + 1 or _END)})


def _squeeze(node: ir.Node, count: int) -> list[Step]:
    axes = {axis % count for axis in _integers(node, 1)}
    return _view(count, (axis for axis in range(count) if axis not in axes)) if axes else []


def _unsqueeze(node: ir.Node, count: int) -> list[Step]:
    given, old = _integers(node, 1), iter(range(count))
    new = {axis % (count + len(given)) for axis in given}
    order = (-1 if axis in new else next(old) for axis in range(count + len(given)))
    return _view(count, order) if given else []


def _transpose(node: ir.Node, count: int) -> list[Step]:
    """One that changes the rows would be copied a number at a time."""
    shape, order = sizes(node.inputs[0]) or [], permutation(node)
    long = [axis for axis in order if shape[axis] != 1]
    return _view(count, order) if long and long[-1] == max(long) else []


def _reshape(node: ir.Node, _: int) -> list[Step]:
    shape = _integers(node, 1)
    keeps_zero = node.attributes.get_int("allowzero", 0)
    return [] if keeps_zero and 0 in shape else [Step("reshape", numbers=tuple(shape))]


def _concat(node: ir.Node, count: int) -> list[Step]:
    return [Step("concat", rank=count, axis=_axis(node, count))]


_MOVES: dict[str, Callable[[ir.Node, int], list[Step]]] = {
    "Identity": lambda _, count: _view(count, range(count)),
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Reshape": _reshape,
    "Concat": _concat,
}
