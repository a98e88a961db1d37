"""The runtime's fused residual and normalization, as the two operators that it is made of.

    SkipLayerNormalization(x, skip, scale, shift, bias)
        = LayerNormalization(Sum(x, skip, bias), scale, shift)

Models that were optimized before bring the fused node, whose CPU loop is not vectorized. The
runtime would fuse an Add again, but leaves Sum alone.
"""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, is_used, operand, optional
from autotune.transforms.graph.sweep import substitute, sweeping

# For each fused operator: the plain one, and how many weights that takes.
_PARTS = {
    "SkipLayerNormalization": ("LayerNormalization", 2),
    "SkipSimplifiedLayerNormalization": ("SimplifiedLayerNormalization", 1),
}


@sweeping("skip", "no residual addition is fused with its normalization")
def split_skip_norms(node: ir.Node, emit: Emitter) -> bool:
    """Split each fused node in float32 whose statistics are not read."""
    if node.domain != RUNTIME_DOMAIN or node.op_type not in _PARTS or is_used(*node.outputs[1:3]):
        return False
    if operand(node, 2).dtype != ir.DataType.FLOAT:
        return False
    op_type, count = _PARTS[node.op_type]
    total = emit.op("Sum", *filter(None, [*node.inputs[:2], optional(node, 2 + count)]))
    weights = filter(None, node.inputs[2 : 2 + count])
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    substitute(node.outputs[0], emit.op(op_type, total, *weights, axis=-1, epsilon=epsilon))
    if is_used(*node.outputs[3:]):
        substitute(node.outputs[3], total)
    return True
