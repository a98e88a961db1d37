"""The experimental operators that ONNX dropped, which the runtime accepts only up to opset 9."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import attributes_of, operand

RETIRED = (
    "Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh",
)  # fmt: skip


def replace_retired(node: ir.Node) -> None:
    """Write one of the `RETIRED` operators in those of opset 18."""
    emit, x, given = Emitter(node, "retired"), operand(node), attributes_of(node)

    def times(value: ir.Value, name: str) -> ir.Value:
        return emit.op("Mul", value, emit.const(given.get(name, 1.0)))

    match node.op_type:
        case "Affine":
            y = emit.op("Add", times(x, "alpha"), emit.const(given.get("beta", 0.0)))
        case "Scale":
            y = times(x, "scale")
        case "ImageScaler":
            bias = np.reshape(given.get("bias") or 0.0, (-1, 1, 1))
            y = emit.op("Add", times(x, "scale"), emit.const(bias))
        case "ScaledTanh" | "ParametricSoftplus":
            function = "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
            y = times(emit.op(function, times(x, "beta")), "alpha")
        case "DynamicSlice":
            y = emit.op("Slice", *node.inputs)
        case _:
            left, top, right, bottom = given["border"]
            ends = [-border or np.iinfo(np.int64).max for border in (bottom, right)]
            if size := given.get("scale"):
                ends = [top + size[0], left + size[1]]
            y = emit.op("Slice", x, emit.ints(top, left), emit.ints(*ends), emit.ints(2, 3))
    emit.replace(y)
