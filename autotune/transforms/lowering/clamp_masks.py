"""The huge negative numbers that mask attention scores rise to the setting `floor`.

Softmax gives a score 10,000 below the largest no weight either, and that number fits in
float16. Only a row that is masked entirely comes out differently.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, constant, kind
from autotune.transforms.graph.sweep import sweep

# Numbers at or below this are taken for masks.
_MASKED = -10_000.0
# The inputs through which a mask reaches each operator's result; None stands for all.
_CARRIERS: dict[str, tuple[int, ...] | None] = {
    **dict.fromkeys(("Add", "Concat", "Max", "Min", "Mul", "Sum")),
    **dict.fromkeys(("Cast", "CastLike", "Div", "Expand", "Flatten", "Gather", "Identity"), (0,)),
    **dict.fromkeys(("Reshape", "Slice", "Squeeze", "Sub", "Tile", "Transpose", "Trilu"), (0,)),
    "Clip": (0, 1),
    "Pad": (0, 2),
    "ScatterND": (0, 2),
    "Unsqueeze": (0,),
    "Where": (1, 2),
}
# The inputs that go into a Softmax.
_SCORES = {
    ("", "Softmax", 0),
    ("", "Attention", 3),
    (RUNTIME_DOMAIN, "Attention", 5),
    (RUNTIME_DOMAIN, "MultiHeadAttention", 5),
}


def clamp_masks(model: ir.Model, settings: Settings, /) -> Outcome:
    """Raise every fill that reaches nothing but Softmax; the sites are the nodes that read one."""
    floor = float(settings.get("floor", _MASKED))
    if not -math.inf < floor < 0:
        raise ValueError(f"the floor of masks must be a finite negative number, not {floor}")
    scores = _scores(model)
    raised: dict[tuple[ir.Value, ir.Graph], ir.Value] = {}

    def step(node: ir.Node, emit: Emitter) -> bool:
        if kind(node) == "ConstantOfShape" and node.outputs[0] in scores:
            return _raise_fill(node, floor)
        changed = False
        for index, value in enumerate(node.inputs):
            if value is None or not _reaches_softmax(node, index, scores):
                continue
            key = value, emit.graph
            if key not in raised and (array := _raised(constant(value), floor)) is not None:
                raised[key] = emit.const(array, array.dtype)
            if key in raised:
                node.replace_input_with(index, raised[key])
                changed = True
        return changed

    return sweep(model, "mask", step, f"no constant below {floor:g} serves only to mask a Softmax")


def _scores(model: ir.Model) -> set[ir.Value]:
    """Find the values whose contents matter to nothing but a Softmax."""
    scores: set[ir.Value] = set()
    for node in reversed(list(model.graph.all_nodes())):
        for value in node.outputs:
            uses = [use for use in value.uses() if kind(use.node) not in ("Shape", "Size")]
            private = uses and not value.is_graph_output()
            if private and all(_reaches_softmax(use.node, use.idx, scores) for use in uses):
                scores.add(value)
    return scores


def _reaches_softmax(node: ir.Node, index: int, scores: set[ir.Value]) -> bool:
    if (node.domain, node.op_type, index) in _SCORES:
        return True
    carried = _CARRIERS.get(kind(node), ())
    return (carried is None or index in carried) and node.outputs[0] in scores


def _raise_fill(node: ir.Node, floor: float) -> bool:
    fill = node.attributes.get_tensor("value")
    array = None if fill is None else _raised(fill.numpy(), floor)
    if array is not None:
        node.attributes.add(ir.AttrTensor("value", ir.tensor(array)))
    return array is not None


def _raised(array: Array | None, floor: float) -> Array | None:
    if array is None or not ir.DataType.from_numpy(array.dtype).is_floating_point():
        return None
    # The floor may itself lie beyond the range of a narrow type.
    with np.errstate(over="ignore"):
        lowest = np.asarray(floor).astype(array.dtype)
    masked = (array <= _MASKED) & (array < lowest)
    return np.where(masked, lowest, array) if masked.any() else None
