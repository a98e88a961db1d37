"""Fold per-channel scales and shifts into the weights of the linear operator beside them.

After it:   s * (W x + b) + t  =  (s W) x + (s b + t)
Before it:  W (s * x + t) + b  =  (W s) x + (W t + b)

BatchNormalization, and Mul, Div, Add or Sub with a constant, all have this form. A shift does
not fold from before a Conv that pads, whose zeros would be shifted too, or a ConvTranspose.
Nor does a large one: it takes a large offset off x, and W x + W t would lose the digits that
x + t kept.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.nodes import (
    constant,
    is_weight,
    kind,
    made_by,
    only_reader,
    operand,
    optional,
    per_channel,
    rank,
)
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweep
from autotune.transforms.kernels.cases import OPERATORS

# With inputs of about unit size after the shift, this keeps the rounding near 1e-5.
_MAX_SHIFT = 256


@dataclass(frozen=True)
class _Affine:
    """scale * x + shift for each channel, and how many nodes it stands for."""

    scale: Array
    shift: Array
    nodes: int = 1

    def then(self, outer: _Affine) -> _Affine:
        shift = outer.scale * self.shift + outer.shift
        return _Affine(outer.scale * self.scale, shift, self.nodes + outer.nodes)


def _identity(channels: int) -> _Affine:
    return _Affine(np.ones(channels), np.zeros(channels), 0)


def fold_affine(model: ir.Model, settings: Settings, /) -> Outcome:
    """Fold every constant per-channel affine into a Conv, ConvTranspose, MatMul or Gemm."""
    declined = "no constant per-channel scale or shift lies next to a Conv, MatMul or Gemm"
    with np.errstate(all="ignore"):
        return sweep(model, "affine", _fold, declined)


def _fold(node: ir.Node, emit: Emitter) -> bool:
    if not _is_linear(node):
        return False
    channels_in, channels_out = _channels(node)
    source, before = _chain_before(node, channels_in)
    end, after = _chain_after(node, channels_out)
    # MatMul has no bias of its own, so one Add has to stay.
    stays = node.op_type == "MatMul" and (after.shift.any() or before.shift.any())
    if before.nodes + after.nodes <= stays:
        return False
    weight, bias = _folded(node, before, after)
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        return False
    node.replace_input_with(0, source)
    if (before.scale != 1).any() or (after.scale != 1).any():
        node.replace_input_with(1, emit.const(weight))
    result = node.outputs[0]
    if node.op_type != "MatMul":
        node.resize_inputs(3)
        node.replace_input_with(2, emit.const(bias))
        node.attributes.pop("beta", None)
    elif stays:
        emit.anchor = end.producer() or node
        if end is result:
            # New nodes go before the anchor, so an Add after the MatMul needs a copy of it.
            result = emit.op("MatMul", *node.inputs)
            (result.producer() or node).name = node.name
        result = emit.op("Add", result, emit.const(bias))
    if end is not result:
        substitute(end, result)
    return True


def _is_linear(node: ir.Node) -> bool:
    if kind(node) not in OPERATORS or not all(is_weight(v) for v in node.inputs[1:] if v):
        return False
    weight = operand(node, 1)
    if weight.dtype != ir.DataType.FLOAT:
        return False
    if node.op_type == "Gemm":
        bias = constant(optional(node, 2))
        per_row = bias is not None and bias.ndim == 2 and bias.shape[0] != 1
        return not per_row and not node.attributes.get_int("transA", 0)
    return node.op_type != "MatMul" or (rank(weight) == 2 and rank(node.inputs[0]) > 0)


def _channels(node: ir.Node) -> tuple[int, int]:
    first, second = array(node.inputs[1]).shape[:2]
    second *= node.attributes.get_int("group", 1)
    flipped = node.op_type == "Conv" or node.attributes.get_int("transB", 0) != 0
    return (second, first) if flipped else (first, second)


def _layout(node: ir.Node) -> tuple[int, int]:
    """Give the rank of the operator's input and output, and their channel axis."""
    if node.op_type == "MatMul":
        return rank(node.inputs[0]), rank(node.inputs[0]) - 1
    return rank(node.inputs[1]), 1


def _chain_after(node: ir.Node, channels: int) -> tuple[ir.Value, _Affine]:
    value, total = node.outputs[0], _identity(channels)
    while (reader := only_reader(value)) and (step := _affine(reader, value, node, channels)):
        value, total = reader.outputs[0], total.then(step)
    return value, total


def _chain_before(node: ir.Node, channels: int) -> tuple[ir.Value, _Affine]:
    value, total = operand(node), _identity(channels)
    count, axis = _layout(node)
    safe = value, total
    while only_reader(value) and (producer := value.producer()):
        source = next((v for v in producer.inputs if v is not None and not is_weight(v)), None)
        # The constant must not be what broadcasts the input to its full shape.
        if source is None or rank(source) != count:
            break
        full = (sizes(source) or [])[axis] == channels
        step = _affine(producer, source, node, channels) if full else None
        if step is None or (step.shift.any() and not _takes_shift(node)):
            break
        value, total = source, step.then(total)
        if np.abs(total.shift).max() <= _MAX_SHIFT:
            safe = value, total
    value, total = safe
    if made_by(value, "Mul", "Div"):
        # This may be the tail of a GELU or a normalization, which the runtime fuses only whole.
        return operand(node), _identity(channels)
    return value, total


def _takes_shift(node: ir.Node) -> bool:
    pads = any(node.attributes.get_ints("pads", ()))
    same = node.attributes.get_string("auto_pad", "").startswith("SAME")
    return node.op_type != "ConvTranspose" and not pads and not same


def _affine(node: ir.Node, x: ir.Value, linear: ir.Node, channels: int) -> _Affine | None:
    """Read a node as a per-channel affine of `x`."""
    count, axis = _layout(linear)
    if kind(node) == "BatchNormalization":
        return _batch_norm(node) if axis == 1 and node.inputs[0] is x else None
    if kind(node) not in ("Add", "Sub", "Mul", "Div"):
        return None
    first = node.inputs[0] is x
    given = per_channel(node.inputs[1 if first else 0], count, axis, channels)
    if given is None:
        return None
    values = given.astype(np.float64)
    one, zero = np.ones(channels), np.zeros(channels)
    return {
        "Add": _Affine(one, values),
        "Sub": _Affine(one, -values) if first else _Affine(-one, values),
        "Mul": _Affine(values, zero),
        "Div": _Affine(1 / values, zero) if first else None,
    }[node.op_type]


def _batch_norm(node: ir.Node) -> _Affine | None:
    if node.attributes.get_int("training_mode", 0) or not all(map(is_weight, node.inputs[1:])):
        return None
    gain, shift, mean, variance = (array(v).astype(np.float64) for v in node.inputs[1:])
    scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return _Affine(scale, shift - mean * scale)


def _folded(node: ir.Node, before: _Affine, after: _Affine) -> tuple[Array, Array]:
    stored = array(node.inputs[1])
    groups = node.attributes.get_int("group", 1)
    flipped = node.op_type == "Conv" or node.attributes.get_int("transB", 0) != 0
    # One view for every operator: [group, output, input, tap].
    weight = stored.reshape(groups, stored.shape[0] // groups, stored.shape[1], -1)
    weight = weight if flipped else weight.swapaxes(1, 2)
    given = constant(optional(node, 2))
    bias = np.zeros_like(after.shift)
    if given is not None:
        bias += given.reshape(-1) * node.attributes.get_float("beta", 1.0)
    if before.shift.any():
        moved = np.einsum("goit,gi->go", weight, before.shift.reshape(groups, -1))
        bias += moved.reshape(-1) * node.attributes.get_float("alpha", 1.0)
    weight = weight * after.scale.astype(np.float32).reshape(groups, -1, 1, 1)
    weight *= before.scale.astype(np.float32).reshape(groups, 1, -1, 1)
    weight = weight if flipped else weight.swapaxes(1, 2)
    return weight.reshape(stored.shape), (bias * after.scale + after.shift).astype(np.float32)
