"""Broadcasts and repeats along a short last axis, for which the runtime pays row by row.

A constant of a few numbers, such as the colours' means of a channels-last image, is repeated along
the axis before, so that whole lines are rows. An Expand or a Tile of a last axis of size 1 is a
Concat of copies, and so is an operand that has one number for each short row.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import constant, operand, rank
from autotune.transforms.graph.proved import sizes
from autotune.transforms.operators.rule import fixed_size, is_large, rewriting

_SHORT = 32
_MOST_COPIES = 8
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
    return None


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
    "no large tensor is broadcast or repeated along a short last axis",
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _arithmetic),
    **dict.fromkeys(("Expand", "Tile"), _repeat),
)
