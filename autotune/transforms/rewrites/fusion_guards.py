"""The runtime's fused operators do not broadcast as the operators that they replace did.

Its fusions take two axes for equal where they only broadcast. So wherever the graph does not
prove them equal, an Expand gives the fused operator the shape that the original would have used.
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import operand, optional, same_shape
from autotune.transforms.graph.shapes import sizes
from autotune.transforms.graph.sweep import sweep


def guard_fusions(model: ir.Model, fused: Collection[str]) -> None:
    """Guard the nodes of these names."""
    masks: dict[tuple[object, ...], ir.Value] = {}

    def step(node: ir.Node, emit: Emitter) -> bool:
        if node.name not in fused:
            return False
        if node.op_type.startswith("Skip"):
            return _guard_residual(node, emit)
        return node.op_type == "Attention" and _guard_mask(node, emit, masks)

    sweep(model, "broadcast", step, "")


def _guard_residual(node: ir.Node, emit: Emitter) -> bool:
    x, skip = operand(node), operand(node, 1)
    if same_shape(x, skip):
        return False
    x = emit.op("Expand", x, emit.op("Shape", skip))
    node.replace_input_with(0, x)
    node.replace_input_with(1, emit.op("Expand", skip, emit.op("Shape", x)))
    return True


def _guard_mask(node: ir.Node, emit: Emitter, made: dict[tuple[object, ...], ir.Value]) -> bool:
    mask, rows = optional(node, 3), (sizes(node.inputs[0]) or [None])[:2]
    shape = sizes(mask) or []
    # With a past, the mask is longer than the input.
    if len(shape) != 2 or optional(node, 4) is not None or (shape == rows and None not in rows):
        return False
    key = (node.graph, mask, *rows) if None not in rows else (node,)
    if key not in made:
        made[key] = emit.op("Expand", mask, emit.op("Shape", node.inputs[0], end=2))
    node.replace_input_with(3, made[key])
    return True
