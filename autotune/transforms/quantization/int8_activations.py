"""MatMulNBits at accuracy level 4: it rounds each block of its input to int8, on each run.

At the lower levels it expands its weights to float on each run, and multiplies those.
"""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN
from autotune.transforms.graph.sweep import sweeping

_INT8 = 4


@sweeping("int8", "no MatMulNBits multiplies in float")
def int8_activations(node: ir.Node, emit: Emitter) -> bool:
    """Set the accuracy level of a MatMulNBits."""
    packed = (node.domain, node.op_type) == (RUNTIME_DOMAIN, "MatMulNBits")
    if not packed or node.attributes.get_int("accuracy_level", 0) == _INT8:
        return False
    node.attributes.add(ir.AttrInt64("accuracy_level", _INT8))
    return True
