"""MatMul or Gemm with a constant weight as a 1x1 Conv over one row of pixels.

The arithmetic is the same. With a few rows and a large weight the time goes to reading the
weight, which the runtime's channel-blocked convolution does faster than its matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from autotune.model.case import Case
from autotune.transforms.graph.emit import Emitter, array
from autotune.transforms.graph.nodes import constant, operand, optional
from autotune.transforms.graph.pixels import as_pixels, as_rows


def decline(case: Case) -> str:
    """Say why the case is not a product of rows and a matrix."""
    if case.op_type not in ("MatMul", "Gemm") or len(case.weight_shape) != 2:
        return "not a product with a matrix"
    return "the input is transposed" if dict(case.attributes).get("transA") else ""


def size(case: Case) -> int:
    """Count the weights for each row of the input, in units of 1024."""
    return math.prod(case.weight_shape) // (1024 * max(1, math.prod(case.input_shape[:-1])))


def variants(case: Case) -> Sequence[str]:
    """There is one form."""
    return ("row",)


def ladder() -> Sequence[Case]:
    """List products of ever fewer rows with one large matrix."""
    return [Case("MatMul", (1, n, 768), (768, 3072)) for n in (64, 32, 16, 8, 4, 2, 1)]


def replace(node: ir.Node, variant: str) -> None:
    """Replace a MatMul or a Gemm."""
    emit = Emitter(node, "matmul_conv")
    attributes = node.attributes
    weight = array(node.inputs[1]) * attributes.get_float("alpha", 1.0)
    filters = weight if attributes.get_int("transB") else weight.T
    width, depth = filters.shape
    row, leading = as_pixels(emit, operand(node), depth)
    y = as_rows(emit, emit.op("Conv", row, emit.const(filters[..., None, None])), leading, width)
    if (bias := constant(optional(node, 2))) is not None:
        y = emit.op("Add", y, emit.const(bias * attributes.get_float("beta", 1.0)))
    emit.replace(y)
