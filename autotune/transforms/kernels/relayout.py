"""The operators that can work channels last as well as channels first, and how each moves."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter, array
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, is_weight, optional
from autotune.transforms.graph.proved import sizes

_STANDARD = """
    Abs Add Cast Ceil Celu Clip Cos Div Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity
    LeakyRelu Log Max Mean Min Mish Mul Neg PRelu Pow Reciprocal Relu Selu Sigmoid Sin Softplus
    Softsign Sqrt Sub Sum Tanh Where
"""
ELEMENTWISE = {"": _STANDARD.split(), RUNTIME_DOMAIN: ["FastGelu", "Gelu", "QuickGelu"]}
REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
# Where each operator takes the list of axes that it works on.
AXES_INPUT = {"Pad": 3, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1} | dict.fromkeys(REDUCTIONS, 1)


def to_last(rank: int) -> tuple[int, ...]:
    """Give the permutation that moves axis 1 to the end."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> tuple[int, ...]:
    """Give the permutation that moves the last axis to 1."""
    return (0, rank - 1, *range(1, rank - 1))


def rank_of(value: ir.Value | None) -> int:
    """Give a value's rank, or -1 if it is not known."""
    if value is None:
        return -1
    shape = value.const_value.shape if value.const_value is not None else sizes(value)
    return -1 if shape is None else len(shape)


def data_inputs(node: ir.Node, ranks: tuple[int, ...] = (3, 4)) -> list[ir.Value]:
    """List the computed inputs that move with the node; none if it cannot move."""
    if not node.outputs or any(rank_of(value) not in ranks for value in node.outputs):
        return []
    inputs = [value for value in node.inputs if value is not None]
    rank = rank_of(node.outputs[0])
    if _is_elementwise(node) or (node.domain, node.op_type) == ("", "Concat"):
        data = [value for value in inputs if not is_weight(value) and rank_of(value) != 0]
        return data if all(rank_of(value) == rank for value in data) else []
    if node.domain or not inputs or rank_of(inputs[0]) not in ranks or is_weight(inputs[0]):
        return []
    movable = node.op_type == "Split" or _axes(node) is not None
    return inputs[:1] if movable else []


def move(emit: Emitter, ranks: tuple[int, ...] = (3, 4)) -> None:
    """Replace the anchor, which has `data_inputs`, by its channels-last form and Transposes."""
    node = emit.anchor
    data = data_inputs(node, ranks)
    rank = max(rank_of(data[0]), rank_of(node.outputs[0]))
    inputs = [
        emit.transpose(x, *to_last(rank_of(x))) if x and x in data else x for x in node.inputs
    ]
    op_type = node.op_type
    attributes: dict[str, Any] = dict(node.attributes)
    if op_type in ("Concat", "Split"):
        attributes["axis"] = to_first(rank)[node.attributes.get_int("axis", 0)]
    if (axes := _axes(node)) is not None:
        place = AXES_INPUT[op_type]
        inputs += [None] * (place + 1 - len(inputs))
        inputs[place] = _axes_like(emit, node, [to_first(rank)[axis] for axis in axes])
    elif op_type != "Split":
        inputs = [_moved_constant(emit, x, rank) for x in inputs]
    results = emit.multi(op_type, len(node.outputs), *inputs, domain=node.domain, **attributes)
    emit.replace(*(emit.transpose(y, *to_first(rank_of(node.outputs[0]))) for y in results))


def _is_elementwise(node: ir.Node) -> bool:
    # The fused GELUs add their optional second input along the last axis, whatever it holds.
    biased = node.domain and len(node.inputs) > 1
    return node.op_type in ELEMENTWISE.get(node.domain, ()) and not biased


def _axes(node: ir.Node) -> list[int] | None:
    """Give the axes that a node works on, if they are known and it can move."""
    if node.domain or node.op_type not in AXES_INPUT:
        return None
    rank = max(rank_of(node.inputs[0]), rank_of(node.outputs[0]))
    given = optional(node, AXES_INPUT[node.op_type])
    if given is None:
        if node.op_type == "Slice" and is_weight(node.inputs[1]):
            return list(range(array(node.inputs[1]).size))
        return list(range(rank)) if node.op_type == "Pad" else None
    if not is_weight(given) or not array(given).size:
        return None
    axes = [int(axis) % rank for axis in array(given).ravel()]
    if node.op_type in REDUCTIONS and axes != [1]:
        # The runtime reduces a middle axis eight times slower than the last, so pooling stays.
        return None
    changes_rank = rank_of(node.inputs[0]) != rank_of(node.outputs[0])
    return None if changes_rank and min(axes) < 2 else axes


def _axes_like(emit: Emitter, node: ir.Node, axes: list[int]) -> ir.Value:
    """Add a list of axes; Slice needs it in the integer type of its other inputs."""
    narrow = node.op_type == "Slice" and any(
        value is not None and value.dtype == ir.DataType.INT32 for value in node.inputs[1:]
    )
    return emit.const(axes, np.int32 if narrow else np.int64)


def _moved_constant(emit: Emitter, value: ir.Value | None, rank: int) -> ir.Value | None:
    if not is_weight(value) or array(value).size == 1:
        return value
    held = array(value)
    held = held.reshape((1,) * (rank - held.ndim) + held.shape).transpose(to_last(rank))
    # The runtime's bias fusions look for a plain vector.
    is_vector = held.size == held.shape[-1] and _is_elementwise(emit.anchor)
    return emit.const(held.ravel() if is_vector else held, held.dtype)
