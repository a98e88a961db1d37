"""The bias of a layer that widens a lot becomes one more row of its weights.

    x @ W + b  =  [x 1] @ [W; b]

A pass over the narrow input replaces a pass over the wide output, as in a vocabulary head.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import constant, kind, only_reader, operand, rank
from autotune.transforms.graph.sweep import substitute, sweeping

# A feed-forward layer widens less, and its bias is better fused with its activation.
_MIN_WIDENING = 16


@sweeping("bias", f"no MatMul with a bias has {_MIN_WIDENING} times as many outputs as inputs")
def bias_row(node: ir.Node, emit: Emitter) -> bool:
    """Move the bias of every such MatMul into its weights."""
    if kind(node) != "MatMul" or (weight := constant(node.inputs[1])) is None or weight.ndim != 2:
        return False
    product, count, (rows, columns) = node.outputs[0], rank(node.inputs[0]), weight.shape
    add = only_reader(product)
    # Weights that another node reads would be stored twice.
    if add is None or kind(add) != "Add" or len(operand(node, 1).uses()) > 1:
        return False
    bias = constant(add.inputs[add.inputs[0] is product])
    if bias is None or weight.dtype != np.float32 or columns < _MIN_WIDENING * rows:
        return False
    if bias.shape[-1:] != (bias.size,) or bias.size != columns or bias.ndim > count:
        return False
    pads = emit.ints(*[0] * (2 * count - 1), 1)
    node.replace_input_with(0, emit.op("Pad", node.inputs[0], pads, emit.const(1)))
    node.replace_input_with(1, emit.const(np.vstack([weight, bias.reshape(1, -1)])))
    substitute(add.outputs[0], product)
    return True
