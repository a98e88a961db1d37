"""A Split becomes one Slice for each part that is read."""

from __future__ import annotations

from itertools import accumulate, pairwise

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import constant, is_used, kind, operand, optional
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweeping


@sweeping("slice", "no Split has parts of known sizes")
def split_to_slice(node: ir.Node, emit: Emitter) -> bool:
    """Replace every Split whose parts have known sizes."""
    if kind(node) != "Split":
        return False
    axis = node.attributes.get_int("axis", 0)
    cuts = _cuts(node, axis)
    if cuts is None:
        return False
    for part, (start, end) in zip(node.outputs, pairwise(cuts), strict=True):
        if is_used(part):
            limits = emit.ints(start), emit.ints(end), emit.ints(axis)
            substitute(part, emit.op("Slice", operand(node), *limits))
    return True


def _cuts(node: ir.Node, axis: int) -> list[int] | None:
    if optional(node, 1) is not None:
        lengths = constant(node.inputs[1])
        return None if lengths is None else [0, *accumulate(lengths.tolist())]
    shape, count = sizes(operand(node)), len(node.outputs)
    length = shape[axis] if shape else None
    if not isinstance(length, int):
        return None
    return [min(length, index * -(-length // count)) for index in range(count + 1)]
