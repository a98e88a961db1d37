"""A one-hot vector times a matrix is one row of that matrix.

    one_hot(i) @ W  =  W[i]

The one-hot is OneHot, or Cast(Equal(i, range)). An index outside the range selects no row, so
the table gets one more row for it and the index is clipped onto that row.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.nodes import constant, kind, made_by, operand, rank, scalar
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweeping

_INDICES = (ir.DataType.INT32, ir.DataType.INT64)
_NARROW = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)


@sweeping("lookup", "no MatMul multiplies a one-hot by a constant matrix")
def one_hot_gather(node: ir.Node, emit: Emitter) -> bool:
    """Replace every product of a one-hot and a constant matrix with a lookup."""
    if kind(node) != "MatMul" or rank(node.inputs[1]) != 2:
        return False
    cast = made_by(operand(node), "Cast")
    hot = made_by(operand(cast or node), "OneHot", "Equal")
    if hot is None or (weight := constant(node.inputs[1])) is None:
        return False
    # The product spreads one infinity or NaN over every row, which a lookup would not.
    if weight.dtype.kind != "f" or not np.isfinite(weight).all():
        return False
    found = (_from_equal if hot.op_type == "Equal" else _from_one_hot)(hot, weight, emit)
    if found is None:
        return False
    table, index = found
    substitute(node.outputs[0], emit.op("Gather", emit.const(table, weight.dtype), index))
    return True


def _from_equal(node: ir.Node, weight: Array, emit: Emitter) -> tuple[Array, ir.Value] | None:
    ids, labels = operand(node), constant(node.inputs[1])
    if labels is None:
        ids, labels = operand(node, 1), constant(node.inputs[0])
    shape, rows = sizes(ids), len(weight)
    if labels is None or not shape or shape[-1] != 1 or ids.dtype not in _INDICES + _NARROW:
        return None
    if labels.size != rows or labels.shape[-1:] != (rows,) or labels.ndim > len(shape):
        return None
    start = int(labels.flat[0])
    if abs(start) > 2**30 or not np.array_equal(labels.reshape(-1), start + np.arange(rows)):
        return None
    index = _clip(emit.op("Squeeze", ids, emit.ints(-1)), start - 1, start + rows, emit)
    if start:
        index = emit.op("Sub", index, emit.const(start, np.int64))
    # Both -1 and `rows` name the added row.
    return np.vstack([weight, np.zeros_like(weight[:1])]), index


def _from_one_hot(node: ir.Node, weight: Array, emit: Emitter) -> tuple[Array, ir.Value] | None:
    ids, levels, rows = operand(node), constant(node.inputs[2]), len(weight)
    last = node.attributes.get_int("axis", -1) == -1 or node.attributes.get_int("axis") == rank(ids)
    if levels is None or scalar(node.inputs[1]) != rows or not last or ids.dtype not in _INDICES:
        return None
    off, on = levels.astype(weight.dtype).astype(np.float64)
    nothing = off * weight.sum(0, np.float64)
    index = _clip(ids, -rows - 1, rows, emit)
    # OneHot counts a negative index from the end of the range, not of the longer table.
    negative = emit.op("Less", index, emit.const(0, np.int64))
    index = emit.op("Where", negative, emit.op("Add", index, emit.const(rows, np.int64)), index)
    return np.vstack([nothing + (on - off) * weight, nothing]), index


def _clip(ids: ir.Value, low: int, high: int, emit: Emitter) -> ir.Value:
    wide = emit.op("Cast", ids, to=ir.DataType.INT64)
    return emit.op("Clip", wide, emit.const(low, np.int64), emit.const(high, np.int64))
