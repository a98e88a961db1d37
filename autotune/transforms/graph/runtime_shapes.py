"""The shape of the first output of the runtime's own operators, which ONNX does not know."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from autotune.transforms.graph.equalities import Size

Shape = list[Size] | None

RUNTIME_DOMAIN = "com.microsoft"
# The first output has the type and the shape of the first input.
LIKE_INPUT = (
    "BiasGelu", "FastGelu", "Gelu", "QuickGelu", "SimplifiedLayerNormalization",
    "SkipLayerNormalization", "SkipSimplifiedLayerNormalization",
)  # fmt: skip
# These are shaped like the standard operator, given its inputs and attributes.
FUSED = {"FusedConv": "Conv", "FusedGemm": "Gemm", "FusedMatMul": "MatMul"}


def standard_form(node: ir.Node) -> tuple[str, list[str]] | None:
    """Give the standard operator with the same result shape, and the attributes to pass on."""
    if node.domain != RUNTIME_DOMAIN or node.op_type not in FUSED:
        return None
    if node.op_type == "FusedMatMul":
        moved = any(a.value for name, a in node.attributes.items() if name.startswith("trans"))
        return None if moved else ("MatMul", [])
    return FUSED[node.op_type], [a for a in node.attributes if not a.startswith("activation")]


def first_output(node: ir.Node, inputs: Sequence[Shape]) -> Shape:
    """Give the shape of a node's first output, from the shapes of its inputs."""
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
