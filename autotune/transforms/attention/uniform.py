"""Tensors that hold one number everywhere, such as the mask that exporters give to an encoder."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.nodes import constant, kind, made_by, operand, scalar

_MOVES = ("Expand", "Gather", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze")
_BINARY: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "And": min,
    "Equal": operator.eq,
    "Mul": operator.mul,
    "Or": max,
    "Sub": operator.sub,
}
_MAX_DEPTH = 12


def uniform(value: ir.Value, depth: int = _MAX_DEPTH) -> float | None:
    """Give the number that every element equals, if the graph shows one. True is 1."""
    if (array := constant(value)) is not None:
        same = array.size and array.dtype.kind in "biuf" and (array == array.flat[0]).all()
        return float(array.flat[0]) if same else None
    node = value.producer()
    if node is None or not depth or not (name := kind(node)) or not node.inputs:
        return None
    if name == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return 0.0 if fill is None else float(np.ravel(fill.numpy())[0])
    if name == "GreaterOrEqual":
        return 1.0 if _counts_up(operand(node)) and scalar(node.inputs[1]) == 0 else None
    if name not in (*_MOVES, *_BINARY, "Cast", "Not", "Where"):
        return None
    first = uniform(operand(node), depth - 1)
    return first if first is None or name in _MOVES else _apply(node, first, depth - 1)


def _apply(node: ir.Node, first: float, depth: int) -> float | None:
    if node.op_type == "Where":
        return uniform(operand(node, 1 if first else 2), depth)
    # Every type holds 0 and 1 exactly, so no rounding or overflow has to be modelled.
    if first not in (0, 1):
        return None
    if node.op_type in ("Cast", "Not"):
        return first if node.op_type == "Cast" else 1 - first
    second = uniform(operand(node, 1), depth)
    result = None if second is None else float(_BINARY[node.op_type](first, second))
    return result if result in (0, 1) and (second in (0, 1) or first == result == 0) else None


def _counts_up(value: ir.Value) -> bool:
    """Recognize positions, which are never negative."""
    while node := made_by(value, *_MOVES):
        value = operand(node)
    node = made_by(value, "Range")
    return node is not None and scalar(node.inputs[0]) == 0 and scalar(node.inputs[2]) == 1
