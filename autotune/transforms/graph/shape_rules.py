"""The shapes that ONNX does not infer: with named sizes, and of the runtime's own operators."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from autotune.transforms.graph.equalities import Size, factors
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN
from autotune.transforms.graph.proved import sizes

Shape = list[Size] | None

# The first output has the type and the shape of the first input.
LIKE_INPUT = (
    "BiasGelu", "FastGelu", "Gelu", "QuickGelu", "SimplifiedLayerNormalization",
    "SkipLayerNormalization", "SkipSimplifiedLayerNormalization",
)  # fmt: skip
# These are shaped like the standard operator, given its inputs and attributes.
FUSED = {"FusedConv": "Conv", "FusedGemm": "Gemm", "FusedMatMul": "MatMul"}


def broadcast_size(a: Size, b: Size) -> Size:
    """Broadcast two sizes. A free axis has to be 1 or equal to a fixed one that it meets."""
    if a in (1, b):
        return b
    return a if b == 1 or isinstance(a, int) else b if isinstance(b, int) else None


def concatenated(node: ir.Node, inferred: list[Size]) -> list[Size]:
    """Correct ONNX's shape of a Concat: the runtime lets an empty operand have any shape."""
    axis = node.attributes["axis"].as_int() % len(inferred)
    shapes = filled_operands(node) or [sizes(x) or [None] * len(inferred) for x in node.inputs]
    for i, size in enumerate(inferred):
        names = {shape[i] for shape in shapes}
        if i != axis and isinstance(size, str) and names != {size}:
            named = [shape[i] for shape in filled_operands(node) if shape[i] is not None]
            inferred[i] = named[0] if named else None
    return inferred


def filled_operands(concat: ir.Node) -> list[list[Size]]:
    """List the shapes of the operands that have a fixed size, not 0, along the joined axis."""
    axis = concat.attributes["axis"].as_int()
    shapes = [s for s in map(sizes, concat.inputs) if s and -len(s) <= axis < len(s)]
    return [shape for shape in shapes if isinstance(shape[axis], int) and shape[axis]]


def quotient(whole: list[Size], part: list[Size]) -> Size:
    """Give the size that -1 stands for in a Reshape, if it is a number or one of the names."""
    if None in whole or None in part:
        return None
    (above, all_names), (below, part_names) = factors(whole), factors(part)
    if part_names - all_names:
        return None
    names = list((all_names - part_names).elements())
    if not names and below and above % below == 0:
        return above // below
    return names[0] if len(names) == 1 and above == below else None


def standard_form(node: ir.Node) -> tuple[str, list[str]] | None:
    """Give the standard operator with the same result shape, and the attributes to pass on."""
    if node.domain != RUNTIME_DOMAIN or node.op_type not in FUSED:
        return None
    if node.op_type == "FusedMatMul":
        moved = any(a.value for name, a in node.attributes.items() if name.startswith("trans"))
        return None if moved else ("MatMul", [])
    return FUSED[node.op_type], [a for a in node.attributes if not a.startswith("activation")]


def first_output(node: ir.Node, inputs: Sequence[Shape]) -> Shape:
    """Give the first output's shape for one of the runtime's operators, from its inputs' shapes."""
    x, second, third = (*inputs, None, None, None)[:3]
    if node.domain != RUNTIME_DOMAIN or not x:
        return None
    if node.op_type == "RotaryEmbedding":
        return x
    if node.op_type == "MatMulNBits":
        return [*x[:-1], node.attributes.get_int("N")]
    if node.op_type == "EmbedLayerNormalization":
        return [*x, third[-1] if third else None]
    if node.op_type == "Attention":
        widths = node.attributes.get_ints("qkv_hidden_sizes")
        packed = second[-1] if second else None
        return [*x[:2], widths[2] if widths else packed // 3 if isinstance(packed, int) else None]
    if node.op_type == "MultiHeadAttention":
        return [*x[:2], third[2] if third and len(third) == 3 else None]
    if node.op_type == "GroupQueryAttention":
        return [*x[:2], x[-1] if second else None]
    return None
