"""A 1-D Conv as a 2-D Conv of height 1.

The arithmetic is the same, but the runtime keeps its direct, channel-blocked kernels for 2-D
and computes 1-D by im2col. Grouped and depthwise filters are taken too.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from autotune.model.case import Case
from autotune.transforms.graph.emit import Emitter, array
from autotune.transforms.graph.nodes import attributes_of
from autotune.transforms.kernels import convolution


def decline(case: Case) -> str:
    """Say why the case is not a 1-D Conv."""
    return "" if case.op_type == "Conv" and len(case.weight_shape) == 3 else "not a 1-D Conv"


def size(case: Case) -> int:
    """Count the outputs along the axis."""
    return convolution.case_outputs(case)[0]


def variants(case: Case) -> Sequence[str]:
    """There is one form."""
    return ("row",)


def ladder() -> Sequence[Case]:
    """List narrow layers of growing length."""
    return [convolution.conv_case(32, 32, (n,), 5) for n in (4, 16, 64, 256, 1024, 4096)]


def replace(node: ir.Node, variant: str) -> None:
    """Replace a Conv."""
    emit = Emitter(node, "conv_2d")
    x, weight, *bias = node.inputs
    attributes = attributes_of(node)
    for name in ("kernel_shape", "strides", "dilations"):
        if name in attributes:
            attributes[name] = [1, *attributes[name]]
    if "pads" in attributes:
        front, back = attributes["pads"]
        attributes["pads"] = [0, front, 0, back]
    row = emit.op("Unsqueeze", x, emit.ints(2))
    y = emit.op("Conv", row, emit.const(array(weight)[:, :, None]), *bias, **attributes)
    emit.replace(emit.op("Squeeze", y, emit.ints(2)))
