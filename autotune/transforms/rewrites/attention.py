"""What the rewrites of attention share: finding the projections of keys and values."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array
from autotune.transforms.graph.nodes import constant, made_by, only_reader, operand, rank, scalar
from autotune.transforms.graph.proved import sizes

# Orders of [batch, length, head, size] in the right operand of attention's two products.
KEYS, VALUES = [0, 2, 3, 1], [0, 2, 1, 3]


@dataclass(frozen=True)
class Projection:
    """x @ weight + bias, with the weight as [width, head, size] and the bias as [head, size].

    `product` computes it, `reshape` splits it into heads, and `order` is how attention reads it.
    """

    product: ir.Node
    reshape: ir.Node
    order: list[int]
    weight: Array
    bias: Array

    @property
    def x(self) -> ir.Value:
        """The rows that are projected."""
        return operand(self.product)


def projection(value: ir.Value) -> Projection | None:
    """Recognize the keys or the values that one product of an attention alone reads."""
    order, scale = [0, 1, 2, 3], 1.0
    # Go up through Transposes and scalar factors that have no other reader.
    while only_reader(value) and (node := made_by(value, "Transpose", "Mul", "Div")):
        if rank(value) != 4:
            break
        if node.op_type == "Transpose":
            perm = node.attributes.get_ints("perm", (3, 2, 1, 0))
            order = [perm[axis] for axis in order]
        elif factor := scalar(node.inputs[1]):
            scale *= factor if node.op_type == "Mul" else 1 / factor
        else:
            break
        value = operand(node)
    return _projection(value, order, scale) if order in (KEYS, VALUES) else None


def _projection(value: ir.Value, order: list[int], scale: float) -> Projection | None:
    reshape, shape = made_by(value, "Reshape"), sizes(value) or []
    if reshape is None or len(shape) != 4 or not only_reader(value):
        return None
    value, bias = operand(reshape), None
    if only_reader(value) and (add := made_by(value, "Add")):
        index = int(constant(add.inputs[0]) is not None)
        value, bias = operand(add, index), constant(add.inputs[1 - index])
        if bias is None:
            return None
    product = made_by(value, "MatMul")
    if not product or not only_reader(value) or (weight := constant(product.inputs[1])) is None:
        return None
    x, (batch, length, heads, size) = operand(product), shape
    if not isinstance(heads, int) or not isinstance(size, int) or rank(x) != 3:
        return None
    if weight.shape[1:] != (heads * size,) or batch is None or (sizes(x) or [])[0] != batch:
        return None
    if length == 1 or (bias is not None and bias.shape != (heads * size,)):
        return None
    bias = np.zeros(heads * size) if bias is None else bias
    weight, bias = weight.reshape(-1, heads, size) * scale, bias.reshape(heads, size) * scale
    return Projection(product, reshape, order, weight, bias)
