"""Exact NumPy forms of the operators that exporters use to compute shapes, pads and weights.

The operators that only move data also work on object arrays, whose entries are sizes: an
int, the name of a free axis, or None when nothing is known. ONNX's reference evaluator and
ONNX Script's constant folding take only numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array


def _slice(node: ir.Node, x: Array, starts: Array, ends: Array, *rest: Array | None) -> Array:
    axes, steps = (*rest, None, None)[:2]
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        start = max(int(starts[i]), -x.shape[axis])
        index[axis] = slice(start, int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


def _reshape(node: ir.Node, x: Array, shape: Array) -> Array:
    literal = node.attributes.get_int("allowzero", 0)
    return x.reshape([size if size or literal else x.shape[i] for i, size in enumerate(shape)])


def _axes(node: ir.Node, axes: Array | None) -> Any:
    return node.attributes.get_ints("axes") if axes is None else tuple(axes.reshape(-1))


def _squeeze(node: ir.Node, x: Array, axes: Array | None = None) -> Array:
    return np.squeeze(x, _axes(node, axes))


def _unsqueeze(node: ir.Node, x: Array, axes: Array | None = None) -> Array:
    return np.expand_dims(x, _axes(node, axes))


def _transpose(node: ir.Node, x: Array) -> Array:
    return np.transpose(x, node.attributes.get_ints("perm"))


def _concat(node: ir.Node, *parts: Array) -> Array:
    return np.concatenate(parts, node.attributes["axis"].as_int())


def _gather(node: ir.Node, x: Array, at: Array) -> Any:
    return np.take(x, at, node.attributes.get_int("axis", 0))


def _cast(node: ir.Node, x: Array) -> Array:
    to = ir.DataType(node.attributes["to"].as_int())
    if x.dtype == object and to in (ir.DataType.INT32, ir.DataType.INT64):
        return x
    if x.dtype == object or to.numpy().kind not in "biuf" or to.numpy().isbuiltin != 1:
        raise ValueError("not a plain numeric cast")
    return x.astype(to.numpy())


def _fill(node: ir.Node, shape: Array) -> Array:
    value = node.attributes.get_tensor("value")
    return np.broadcast_to(np.float32(0) if value is None else value.numpy()[0], tuple(shape))


def _divide(node: ir.Node, a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


MOVES: dict[str, Callable[..., Any]] = {
    "Cast": _cast,
    "Concat": _concat,
    "Gather": _gather,
    "Identity": lambda node, x: x,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": lambda node, a, b: a + b,
    "ConstantOfShape": _fill,
    "Div": _divide,
    "Equal": lambda node, a, b: a == b,
    "Expand": lambda node, x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Mul": lambda node, a, b: a * b,
    "Neg": lambda node, x: -x,
    "Range": lambda node, *limits: np.arange(*map(np.ndarray.item, limits), dtype=limits[0].dtype),
    "Sqrt": lambda node, x: np.sqrt(x),
    "Sub": lambda node, a, b: a - b,
    "Where": lambda node, test, a, b: np.where(test, a, b),
}


def evaluate(node: ir.Node, inputs: list[Array | None]) -> Array | None:
    """Compute the node's one output; None if it is not one of ours or the inputs do not suit."""
    symbolic = [array is not None and array.dtype == object for array in inputs]
    function = MOVES.get(node.op_type)
    if not any(symbolic):
        function = function or ARITHMETIC.get(node.op_type)
    elif node.op_type != "Concat" and any(symbolic[1:]):
        return None
    if function is None or node.domain:
        return None
    try:
        with np.errstate(all="raise"):
            return np.asarray(function(node, *inputs), object if any(symbolic) else None)
    except (ArithmeticError, IndexError, TypeError, ValueError):
        # The node may sit in a branch that never runs; if it does, the runtime reports the error.
        return None
