"""Broadcasts and repeats along a short last axis, for which the runtime pays row by row.

A constant of a few numbers, such as the colours' means of a channels-last image, is repeated along
the axis before, so that whole lines are rows. An Expand or a Tile of a last axis of size 1 is a
Concat of copies, and so is an operand that has one number for each short row. Where one row meets
many, as in the differences between points, the last two axes change places. A batch of tiny
MatMuls is computed element by element, with the batch as the last axis.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.indices import Ints
from autotune.transforms.graph.nodes import constant, operand, rank
from autotune.transforms.graph.proved import sizes
from autotune.transforms.operators.rule import fixed_size, is_large, likely_shape, rewriting
from autotune.transforms.operators.views import extent, extents, product, swapped, view

_SHORT = 32
_MOST_COPIES = 8
_MOST_SWAPPED = 4
# The products in a tiny matrix product, and how many of those make a batch worth turning.
_TINY, _MANY = 128, 128
# The most numbers in a repeated constant.
_LONGEST_LINE = 1 << 17


def _copies(emit: Emitter, x: ir.Value, count: int) -> ir.Value:
    return emit.op("Concat", *[x] * count, axis=-1)


def _arithmetic(node: ir.Node, emit: Emitter) -> ir.Value | None:
    y, inputs = node.outputs[0], [operand(node), operand(node, 1)]
    width, line = fixed_size(y, -1), fixed_size(y, -2)
    if not 1 < width <= _SHORT or not is_large(y):
        return None
    for index, x in enumerate(inputs):
        other, given = sizes(inputs[1 - index]) or [], constant(x)
        # A bias stays as the runtime and the quantizer know it, to be fused into its layer.
        if other[-2:] != (sizes(y) or [])[-2:] or _is_bias(node, inputs[1 - index]):
            continue
        if given is not None and given.size == width == given.shape[-1]:
            if not _SHORT // 2 <= line <= _LONGEST_LINE // width:
                continue
            inputs[index] = emit.const(np.broadcast_to(given, (*given.shape[:-2], line, width)))
        elif _is_column(x, y) and width <= _MOST_COPIES:
            inputs[index] = _copies(emit, x, width)
        else:
            continue
        return emit.op(node.op_type, *inputs)
    return _across_rows(node, emit) if width <= _MOST_SWAPPED else None


def _across_rows(node: ir.Node, emit: Emitter) -> ir.Value | None:
    """Swap the last two axes where one short row meets many."""
    inputs, y = [operand(node), operand(node, 1)], node.outputs[0]
    single = [rank(x) == 1 or fixed_size(x, -2) == 1 for x in inputs]
    if sum(single) != 1 or rank(y) < 2 or likely_shape(y)[-2] < _SHORT:
        return None
    if any(fixed_size(x, -1) != fixed_size(y, -1) or _is_bias(node, x) for x in inputs):
        return None
    transposed = []
    for x in inputs:
        *leading, rows, width = [Ints(emit, 1)] * (rank(x) == 1) + extents(emit, x)
        transposed.append(
            swapped(emit, x, [product(emit, leading), rows, width], *leading, width, rows)
        )
    result = emit.op(node.op_type, *transposed)
    *leading, width, rows = (extent(emit, result, axis) for axis in range(rank(y)))
    return swapped(emit, result, [product(emit, leading), width, rows], *leading, rows, width)


def _tiny_products(node: ir.Node, emit: Emitter) -> ir.Value | None:
    a, b = operand(node), operand(node, 1)
    m, k, n = fixed_size(a, -2), fixed_size(a, -1), fixed_size(b, -1)
    batch = (sizes(a) or [])[:-2]
    if not 0 < m * k * n <= _TINY or None in batch or batch != (sizes(b) or [])[:-2]:
        return None
    if math.prod(likely_shape(a)[:-2]) < _MANY:
        return None
    leading = extents(emit, a)[:-2]
    one, count = Ints(emit, 1), product(emit, leading)
    a = swapped(emit, a, [one, count, Ints(emit, m * k)], m, k, 1, count)
    b = swapped(emit, b, [one, count, Ints(emit, k * n)], k, n, count)
    terms = view(emit, emit.op("Mul", a, b), m, k, count * n)
    y = emit.op("MatMul", emit.const(np.ones((1, k))), terms)
    return swapped(emit, y, [one, Ints(emit, m * n), count], *leading, m, n)


def _is_bias(node: ir.Node, x: ir.Value) -> bool:
    source = x.producer()
    return node.op_type == "Add" and source is not None and "MatMul" in source.op_type


def _is_column(x: ir.Value, y: ir.Value) -> bool:
    """Tell whether x has one number for each row of y's last two axes."""
    shape, whole = sizes(x) or [], sizes(y) or []
    return len(shape) > 1 and shape[-2:] == [whole[-2], 1] and whole[-2] != 1


def _repeat(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, y = operand(node), node.outputs[0]
    count = fixed_size(y, -1)
    if fixed_size(x, -1) != 1 or not 1 < count <= _MOST_COPIES or not is_large(y):
        return None
    if rank(x) == rank(y) and (sizes(x) or [])[:-1] == (sizes(y) or [])[:-1]:
        return _copies(emit, x, count)
    return None


fast_broadcasts = rewriting(
    "broadcast",
    "no large tensor is broadcast, repeated or multiplied in very short rows",
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _arithmetic),
    **dict.fromkeys(("Expand", "Tile"), _repeat),
    MatMul=_tiny_products,
)
