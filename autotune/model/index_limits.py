"""How large an integer input may be, going by the tables that it indexes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import onnx_ir as ir
from onnx_ir.convenience import get_const_tensor
from onnx_ir.passes.common import InlinePass

# These pass on the values of their first input, and the others those of any input.
_MOVES = {
    *("Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Slice", "Split"),
    *("Transpose", "Expand", "Tile", "Gather", "Pad", "Abs"),
}
_MERGES = {"Concat", "Where", "Max", "Add"}
_LOOKUPS = {"Gather": "axis", "GatherElements": "axis", "GatherBlockQuantized": "gather_axis"}
# The table that each integer input of the fused embedding indexes.
_EMBEDDING = {0: 2, 1: 4, 8: 3}


def index_limits(model: ir.Model) -> dict[str, int]:
    """Give, for each input that indexes tables, the number of values that all of them take."""
    if model.functions:
        model = model.clone()
        with suppress(ir.passes.PassError, ValueError):
            InlinePass()(model)
    fed = (v for v in model.graph.inputs if not v.is_initializer() and v.dtype is not None)
    limits = {str(v.name): min(_limits(v), default=0) for v in fed if v.dtype.is_integer()}  # type: ignore[union-attr]
    return {name: limit for name, limit in limits.items() if limit > 0}


def _limits(source: ir.Value) -> Iterator[int]:
    """Follow the input's values, with what has been added to them and with how many others."""
    pending, seen = [(source, 0, 1)], {source}
    while pending:
        value, offset, terms = pending.pop()
        for node, position in value.uses():
            if rows := _rows(node, position):
                yield max((rows - offset) // terms, 1)
            elif node.op_type in _MERGES or (node.op_type in _MOVES and position == 0):
                other = node.inputs[1 - position] if node.op_type == "Add" else None
                more = int(other is not None and get_const_tensor(other) is None)
                fresh = [y for y in node.outputs if y not in seen]
                pending += [(y, offset + _largest(other), terms + more) for y in fresh]
                seen.update(fresh)


def _rows(node: ir.Node, position: int) -> int:
    if node.op_type in _LOOKUPS and position == 1:
        return _extent(node.inputs[0], node.attributes.get_int(_LOOKUPS[node.op_type], 0))
    if node.op_type == "GatherND" and position == 1:
        first, depth = node.attributes.get_int("batch_dims", 0), _extent(node.inputs[1], -1) or 1
        return min(_extent(node.inputs[0], first + axis) for axis in range(depth))
    if node.op_type == "EmbedLayerNormalization" and position in _EMBEDDING:
        return _extent(node.inputs[_EMBEDDING[position]], 0)
    return _largest(node.inputs[1]) if node.op_type == "OneHot" and position == 0 else 0


def _extent(table: ir.Value | None, axis: int) -> int:
    while table and (node := table.producer()) and node.op_type in ("DequantizeLinear", "Cast"):
        table = node.inputs[0]
    stored = get_const_tensor(table) if table else None
    shape = stored.shape if stored is not None else table.shape if table else None
    size = shape[axis] if shape and -len(shape) <= axis < len(shape) else 0
    return size if isinstance(size, int) else 0


def _largest(value: ir.Value | None) -> int:
    stored = get_const_tensor(value) if value else None
    return int(stored.numpy().max(initial=0)) if stored is not None else 0
