"""Raising a normalized model to opset 23, which has Attention and RotaryEmbedding.

From 18 to 23 operators only gained types and optional attributes, apart from the few named here.
So the nodes stay as they are, with their names and what is proved of their shapes.
"""

from __future__ import annotations

import onnx_ir as ir

OPSET = 23
_IR_VERSION = 11
# The opset in which each of these changed its inputs, attributes or meaning.
_CHANGED = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21}
# The runtime has no kernel for the form that these have in opset 22.
_WITHOUT_KERNEL = (
    "GlobalLpPool", "MaxRoiPool", "Multinomial", "RandomNormal", "RandomNormalLike",
    "RandomUniform", "RandomUniformLike", "RoiAlign",
)  # fmt: skip


def can_raise(model: ir.Model) -> bool:
    """Tell whether every node means the same in opset 23."""
    old = model.opset_imports[""]
    present = {node.op_type for node in model.graph.all_nodes()}
    # A hidden node's type ends in the name of its operator.
    limits = _CHANGED | dict.fromkeys(_WITHOUT_KERNEL, 22)
    changed = tuple(name for name, since in limits.items() if since > old)
    return not any(name.endswith(changed) for name in present)


def raise_opset(model: ir.Model) -> None:
    """Declare opset 23, unless the model has a later one."""
    model.opset_imports[""] = max(model.opset_imports[""], OPSET)
    model.ir_version = max(model.ir_version, _IR_VERSION)
