"""Upper bounds on attention scores, from the weights alone.

A finite mask such as -10000 hides a key only if no score can make up for it. A normalization
puts each row of d values in a ball of radius sqrt(d). A projection stretches that by at most its
largest singular value, and a score is at most the product of two such lengths.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array
from autotune.transforms.graph.nodes import (
    RUNTIME_DOMAIN,
    constant,
    made_by,
    operand,
    optional,
    rank,
    reduced_axes,
    scalar,
)
from autotune.transforms.operators.rule import fixed_size

# A score this far below another gets a weight that float32 rounds to zero.
GAP = 110.0
# What is assumed of scores and other activations: beyond it, their squares overflow float32.
LARGEST = 1e19
# Bounds that pass through more nodes than this without a normalization are of no use.
_MAX_DEPTH = 60

# These yield elements of their first input, or values that are no larger.
_NO_LARGER = (
    "Abs", "Cast", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Gelu",
    "Identity", "Neg", "ReduceMax", "ReduceMean", "ReduceMin", "Relu", "Reshape", "Slice", "Split",
    "Squeeze", "Tile", "Transpose", "Unsqueeze",
)  # fmt: skip
_AT_MOST_ONE = ("Cos", "Erf", "Sigmoid", "Sin", "Softmax", "Tanh")
# For each normalization, the inputs that hold its scale and its shift.
_NORMS = {
    "EmbedLayerNormalization": (5, 6),
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1, 2),
    "SimplifiedLayerNormalization": (1, 2),
    "SkipLayerNormalization": (2, 3),
}
# Rows of the form z * scale + shift, where z is no longer than the radius.
_Ball = tuple[float, Array, Array]


class Bounds:
    """Bounds of one graph's values, each worked out once. Infinity stands for no bound."""

    def __init__(self) -> None:
        self._known: dict[tuple[ir.Value, int, int], float] = {}
        self._depth = 0

    def magnitude(self, value: ir.Value) -> float:
        """Bound the absolute value of every element."""
        return self._remember((value, 0, 0), lambda: self._magnitude(value))

    def norm(self, value: ir.Value, axis: int, size: int) -> float:
        """Bound the length of each run of `size` elements along an axis, counted from the end."""

        def bound() -> float:
            found = self._norm(value, axis, size)
            return math.sqrt(size) * self.magnitude(value) if found is None else found

        return self._remember((value, axis, size), bound)

    def projected(self, x: ir.Value, weight: Array, bias: Array | float, size: int) -> float:
        """Bound the length of each run of `size` columns of `x @ weight + bias`."""
        width = weight.shape[-2]
        radius, scale, shift = _ball(x) or (self.norm(x, -1, width), np.ones(1), np.zeros(1))
        weight = weight.astype(np.float64)
        centres = (np.broadcast_to(shift, width) @ weight + bias).reshape(-1, size)
        scaled = np.swapaxes(weight * scale.reshape(-1, 1), -1, -2).reshape(-1, size, width)
        if not (math.isfinite(radius) and np.isfinite(scaled).all()):
            return math.inf
        other = scaled.transpose(0, 2, 1)
        stretch = np.linalg.eigvalsh(scaled @ other if size <= width else other @ scaled)[:, -1]
        return float((radius * np.sqrt(stretch.clip(0)) + np.linalg.norm(centres, axis=1)).max())

    def _remember(self, key: tuple[ir.Value, int, int], bound: Callable[[], float]) -> float:
        if key not in self._known:
            self._depth += 1
            found = bound() if self._depth < _MAX_DEPTH else math.inf
            self._depth -= 1
            self._known[key] = math.inf if math.isnan(found) else found
        return self._known[key]

    def _magnitude(self, value: ir.Value) -> float:
        node, dtype = value.producer(), value.dtype
        if dtype == ir.DataType.BOOL or made_by(value, *_AT_MOST_ONE):
            return 1.0
        if dtype is None or not dtype.is_floating_point():
            return math.inf
        if (array := constant(value)) is not None:
            return max(-float(array.min(initial=0)), float(array.max(initial=0)))
        if ball := _ball(value):
            return float((ball[0] * np.abs(ball[1]) + np.abs(ball[2])).max())
        if node is None:
            return math.inf
        if made_by(value, *_NO_LARGER):
            return self.magnitude(operand(node))
        return self._product(node) if made_by(value, "MatMul") else self._arithmetic(value, node)

    def _arithmetic(self, value: ir.Value, node: ir.Node) -> float:
        each = (self.magnitude(x) for x in node.inputs if x is not None)
        if made_by(value, "Add", "Sub", "Sum"):
            return sum(each)
        if made_by(value, "Mul"):
            return math.prod(each)
        if made_by(value, "Concat", "Max", "Min", "Where"):
            return max(each)
        if made_by(value, "Div") and (divisor := scalar(node.inputs[1])):
            return next(each) / abs(divisor)
        return math.inf

    def _product(self, node: ir.Node) -> float:
        a, b = operand(node), operand(node, 1)
        if _is_average(a):
            return self.magnitude(b)
        if rank(b) < 2 or not (size := fixed_size(a, -1) or fixed_size(b, -2)):
            return math.inf
        if (weight := constant(b)) is not None:
            return self.projected(a, weight, 0.0, 1)
        return self.norm(a, -1, size) * self.norm(b, -2, size)

    def _norm(self, value: ir.Value, axis: int, size: int) -> float | None:
        node, extent = value.producer(), fixed_size(value, axis)
        if not extent or extent % size:
            return None
        if (array := constant(value)) is not None:
            runs = np.moveaxis(array, axis, -1).reshape(-1, size).astype(np.float64)
            return float(np.linalg.norm(runs, axis=1).max(initial=0))
        if axis == -1 and (ball := _ball(value)):
            shift = np.broadcast_to(ball[2], extent)
            return float(ball[0] * np.abs(ball[1]).max() + np.linalg.norm(shift))
        if node is None:
            return None
        if made_by(value, "Add", "Sub", "Sum"):
            return sum(self.norm(operand(node, i), axis, size) for i in range(len(node.inputs)))
        if made_by(value, "Mul", "Div") and (factor := scalar(node.inputs[1])):
            factor = abs(factor if node.op_type == "Mul" else 1 / factor)
            return self.norm(operand(node), axis, size) * factor
        if axis == -1 and made_by(value, "MatMul") and rank(node.inputs[1]) >= 2:
            weight = constant(node.inputs[1])
            return None if weight is None else self.projected(operand(node), weight, 0.0, size)
        source = _source_axis(value, node, axis, size)
        return None if source is None else self.norm(operand(node), source, size)


def _source_axis(value: ir.Value, node: ir.Node, axis: int, size: int) -> int | None:
    """Find the axis of a node's input whose runs the node only moves or picks."""
    count = rank(node.inputs[0]) if node.inputs else -1
    if count < 1:
        return None
    if made_by(value, "Transpose"):
        return node.attributes.get_ints("perm", range(count)[::-1])[axis] - count
    if axis != -1 or (fixed_size(operand(node), -1) or 1) % size:
        return None
    if made_by(value, "Gather"):
        return -1 if node.attributes.get_int("axis", 0) % count < count - 1 else None
    return -1 if made_by(value, "Reshape", "Squeeze", "Unsqueeze") else None


def _is_average(weights: ir.Value) -> bool:
    node = made_by(weights, "Softmax")
    return node is not None and node.attributes.get_int("axis", -1) in (-1, rank(weights) - 1)


def _ball(value: ir.Value, steps: int = 4) -> _Ball | None:
    """Recognize rows that were normalized, and then scaled and shifted by constants."""
    node = value.producer()
    if node is None or value is not node.outputs[0] or not steps:
        return None
    if node.op_type in _NORMS and node.domain in ("", RUNTIME_DOMAIN):
        given = [optional(node, index) for index in _NORMS[node.op_type]]
        scale, shift = _row(given[0]), np.zeros(1) if given[1] is None else _row(given[1])
        last = node.attributes.get_int("axis", -1) in (-1, rank(value) - 1)
        if scale is None or shift is None or not last:
            return None
        width = scale.size if scale.size > 1 else fixed_size(value, -1)
        return (math.sqrt(width), scale, shift) if width else None
    if _is_normalized(value) and (width := fixed_size(value, -1)):
        return math.sqrt(width), np.ones(1), np.zeros(1)
    if made_by(value, "Gather") and _source_axis(value, node, -1, 1):
        return _ball(operand(node), steps - 1)
    if made_by(value, "Add", "Mul"):
        side = int(constant(node.inputs[0]) is not None)
        inner, row = operand(node, side), _row(node.inputs[1 - side])
        same_width = fixed_size(inner, -1) == fixed_size(value, -1) != 0
        if row is not None and same_width and (ball := _ball(inner, steps - 1)):
            radius, scale, shift = ball
            if node.op_type == "Add":
                return radius, scale, shift + row
            return radius, scale * row, shift * row
    return None


def _row(value: ir.Value | None) -> Array | None:
    array = constant(value)
    if array is None or array.size != math.prod(array.shape[-1:]):
        return None
    return array.reshape(-1).astype(np.float64)


def _is_normalized(value: ir.Value) -> bool:
    """Recognize x / sqrt(mean(x ** 2) + epsilon) over the last axis."""
    divide = made_by(value, "Div")
    root = divide and made_by(operand(divide, 1), "Sqrt")
    add = root and made_by(operand(root), "Add")
    mean = add and made_by(operand(add), "ReduceMean")
    square = mean and made_by(operand(mean), "Pow", "Mul")
    if not (divide and add and mean and square) or not (scalar(add.inputs[1]) or 0) > 0:
        return False
    x = operand(divide)
    squared = scalar(square.inputs[1]) == 2 if square.op_type == "Pow" else square.inputs[1] is x
    kept = bool(mean.attributes.get_int("keepdims", 1))
    return squared and kept and square.inputs[0] is x and reduced_axes(mean) == [rank(x) - 1]
