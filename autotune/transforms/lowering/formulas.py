"""Formulas for operators that have no body in ONNX, or one that does not suit an accelerator.

The bodies of Softplus and ReduceLogSumExp overflow or compute in float64, and that of
LayerNormalization computes shapes and, like MeanVarianceNormalization's, subtracts nearly equal
squares.

A formula gives a value for each output that is read, or None before it has emitted anything.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import (
    RUNTIME_DOMAIN,
    constant,
    fixed_shape,
    is_used,
    operand,
    optional,
    rank,
)
from autotune.transforms.lowering.einsum import einsum

Results = Sequence[ir.Value | None] | None

_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
# A minimax fit: erf(x) = tanh(x * P((x / 4)^2)) within 6e-8 up to |x| = 4, where erf has reached 1.
_ERF_END = 4
_ERF = (2.6669103, -6.276452, 5.8794043, -2.5629474, -0.047202222, 1.6442477, 1.1283797)
# The activations that fused operators take, with their parameters in order.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Relu": (),
    "Selu": ("alpha", "gamma"),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": ("alpha",),
}


def _number(node: ir.Node, emit: Emitter, value: float) -> ir.Value:
    """Add a scalar of the type that the node computes in."""
    dtype = operand(node).dtype
    assert dtype is not None
    return emit.const(value, dtype.numpy())


def _gelu(node: ir.Node, emit: Emitter) -> Results:
    x = emit.plus(operand(node), optional(node, 1))
    if node.op_type == "FastGelu":
        root = math.sqrt(2 / math.pi)
        square = emit.op("Mul", emit.op("Mul", x, x), _number(node, emit, 0.044715 * root))
        curve = emit.op("Tanh", emit.op("Mul", x, emit.plus(square, _number(node, emit, root))))
    else:
        curve = emit.op("Erf", emit.op("Mul", x, _number(node, emit, math.sqrt(0.5))))
    half = _number(node, emit, 0.5)
    return [emit.op("Mul", x, emit.op("Add", emit.op("Mul", curve, half), half))]


def _erf(node: ir.Node, emit: Emitter) -> Results:
    # The fit is exact only to the rounding of float32.
    if operand(node).dtype not in (ir.DataType.FLOAT16, ir.DataType.FLOAT):
        return None
    x = emit.op("Clip", operand(node), *(_number(node, emit, s * _ERF_END) for s in (-1, 1)))
    square = emit.op("Mul", emit.op("Mul", x, x), _number(node, emit, _ERF_END**-2))
    total, *terms = (_number(node, emit, term) for term in _ERF)
    for term in terms:
        total = emit.op("Add", emit.op("Mul", square, total), term)
    return [emit.op("Tanh", emit.op("Mul", x, total))]


def _quick_gelu(node: ir.Node, emit: Emitter) -> Results:
    x, alpha = operand(node), node.attributes.get_float("alpha", 1.702)
    scaled = x if alpha == 1 else emit.op("Mul", x, _number(node, emit, alpha))
    return [emit.op("Mul", x, emit.op("Sigmoid", scaled))]


def _softplus(node: ir.Node, emit: Emitter) -> Results:
    x = operand(node)
    small = emit.op("Exp", emit.op("Neg", emit.op("Abs", x)))
    rest = emit.op("Log", emit.op("Add", small, _number(node, emit, 1)))
    return [emit.op("Add", emit.op("Relu", x), rest)]


def _log_sum_exp(node: ir.Node, emit: Emitter) -> Results:
    x, axes = operand(node), node.inputs[1:]
    if x.dtype not in _FLOATS or node.attributes.get_int("noop_with_empty_axes"):
        return None
    # An infinite peak would give NaN when it is subtracted from itself.
    largest = float(np.finfo(x.dtype.numpy()).max)
    limits = _number(node, emit, -largest), _number(node, emit, largest)
    peak = emit.op("Clip", emit.op("ReduceMax", x, *axes), *limits)
    total = emit.op("ReduceSum", emit.op("Exp", emit.op("Sub", x, peak)), *axes)
    result = emit.op("Add", emit.op("Log", total), peak)
    if node.attributes.get_int("keepdims", 1):
        return [result]
    # Unlike Squeeze, this reads absent or empty axes as the node did.
    return [emit.op("ReduceSum", result, *axes, keepdims=0)]


def _normalized(
    emit: Emitter, x: ir.Value, dtype: ir.DataType | None, axis: int, epsilon: float, center: bool
) -> ir.Value:
    """Scale the axes from `axis`, which is negative, to unit mean square."""
    assert dtype is not None
    # Squares overflow the narrow types.
    wide = dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    x, axes = emit.op("Cast", x, to=int(wide)), emit.ints(*range(axis, 0))
    if center:
        x = emit.op("Sub", x, emit.op("ReduceMean", x, axes))
    power = emit.op("ReduceMean", emit.op("Mul", x, x), axes)
    spread = emit.op("Sqrt", emit.op("Add", power, emit.const(epsilon, wide.numpy())))
    return emit.op("Div", x, spread)


def _scaled(emit: Emitter, x: ir.Value, scale: ir.Value) -> ir.Value:
    return emit.op("Mul", emit.op("CastLike", x, scale), scale)


def _layer_norm(node: ir.Node, emit: Emitter) -> Results:
    x, axis = operand(node), node.attributes.get_int("axis", -1)
    if is_used(*node.outputs[1:]) or (axis >= 0 and rank(x) < 0):
        return None
    axis -= rank(x) if axis >= 0 else 0
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    unit = _normalized(emit, x, x.dtype, axis, epsilon, node.op_type == "LayerNormalization")
    return [emit.plus(_scaled(emit, unit, operand(node, 1)), optional(node, 2))]


def _mean_variance(node: ir.Node, emit: Emitter) -> Results:
    x, axes = operand(node), emit.ints(*node.attributes.get_ints("axes", (0, 2, 3)))
    x = emit.op("Sub", x, emit.op("ReduceMean", x, axes))
    return [emit.op("Div", x, emit.op("Sqrt", emit.op("ReduceMean", emit.op("Mul", x, x), axes)))]


def _skip_norm(node: ir.Node, emit: Emitter) -> Results:
    if is_used(*node.outputs[1:3]):
        return None
    x, scale, epsilon = operand(node), operand(node, 2), node.attributes.get_float("epsilon", 1e-12)
    centered = node.op_type == "SkipLayerNormalization"
    total = emit.plus(emit.op("Add", x, node.inputs[1]), optional(node, 4 if centered else 3))
    if centered:
        shift = filter(None, [optional(node, 3)])
        result = emit.op("LayerNormalization", total, scale, *shift, axis=-1, epsilon=epsilon)
    else:
        result = _scaled(emit, _normalized(emit, total, x.dtype, -1, epsilon, False), scale)
    return [result, None, None, total]


def _fused_matmul(node: ir.Node, emit: Emitter) -> Results:
    orders = []
    for x, side in zip(node.inputs, "AB", strict=True):
        order = list(range(rank(x)))
        batch, swap = (node.attributes.get_int(f"{a}{side}", 0) for a in ("transBatch", "trans"))
        if (batch or swap) and not order:
            return None
        if batch:
            order = [*order[1:-1], 0, order[-1]]
        orders.append([*order[:-2], *order[-2:][::-1]] if swap else order)
    factors = [
        operand(node, i) if order == sorted(order) else emit.transpose(operand(node, i), *order)
        for i, order in enumerate(orders)
    ]
    product, alpha = emit.op("MatMul", *factors), node.attributes.get_float("alpha", 1.0)
    return [product if alpha == 1 else emit.op("Mul", product, _number(node, emit, alpha))]


def _unfused(node: ir.Node, emit: Emitter) -> ir.Value:
    kept = {k: a for k, a in node.attributes.items() if not k.startswith("activation")}
    return emit.op(node.op_type.removeprefix("Fused"), *filter(None, node.inputs[:3]), **kept)


def _fused_gemm(node: ir.Node, emit: Emitter) -> Results:
    name = node.attributes.get_string("activation", "")
    if name not in _ACTIVATIONS:
        return None
    given = {key: node.attributes.get_float(f"activation_{key}") for key in _ACTIVATIONS[name]}
    return [emit.op(name, _unfused(node, emit), **given)]


def _fused_conv(node: ir.Node, emit: Emitter) -> Results:
    name = node.attributes.get_string("activation", "")
    if name not in (*_ACTIVATIONS, "Clip", ""):
        return None
    given = node.attributes.get_floats("activation_params", ())
    x = emit.plus(_unfused(node, emit), optional(node, 3))
    if name == "Clip":
        return [emit.op(name, x, *(_number(node, emit, limit) for limit in given))]
    return [emit.op(name, x, **dict(zip(_ACTIVATIONS[name], given, strict=False))) if name else x]


def _pairwise(node: ir.Node, emit: Emitter) -> Results:
    op_type = "Add" if node.op_type in ("Sum", "Mean") else node.op_type
    if op_type == node.op_type and len(node.inputs) == 2:
        return None
    result = reduce(lambda a, b: emit.op(op_type, a, b), node.inputs[1:], operand(node))
    if node.op_type == "Mean":
        result = emit.op("Mul", result, _number(node, emit, 1 / len(node.inputs)))
    return [result]


def _gather_nd(node: ir.Node, emit: Emitter) -> Results:
    """Constant indices are rows of the data once the axes that they address are merged."""
    x, indices, fixed = operand(node), constant(node.inputs[1]), fixed_shape(operand(node))
    if indices is None or not indices.size or fixed is None or 0 in fixed:
        return None
    head, tail = fixed[: indices.shape[-1]], fixed[indices.shape[-1] :]
    if node.attributes.get_int("batch_dims", 0) or ((indices >= head) | (-indices > head)).any():
        return None
    rows = np.ravel_multi_index(tuple(indices.reshape(-1, len(head)).T), head, mode="wrap")
    if not np.array_equal(rows, np.arange(math.prod(head))):
        x = emit.op("Gather", emit.reshape(x, math.prod(head), *tail), emit.const(rows, np.int64))
    return [emit.reshape(x, *indices.shape[:-1], *tail)]


FORMULAS: dict[tuple[str, str], Callable[[ir.Node, Emitter], Results]] = {
    ("", "Einsum"): einsum,
    ("", "Erf"): _erf,
    ("", "GatherND"): _gather_nd,
    ("", "LayerNormalization"): _layer_norm,
    ("", "Max"): _pairwise,
    ("", "Mean"): _pairwise,
    ("", "MeanVarianceNormalization"): _mean_variance,
    ("", "Min"): _pairwise,
    ("", "Reciprocal"): lambda node, emit: [emit.op("Div", _number(node, emit, 1), operand(node))],
    ("", "ReduceLogSumExp"): _log_sum_exp,
    ("", "RMSNormalization"): _layer_norm,
    ("", "SimplifiedLayerNormalization"): _layer_norm,
    ("", "Softplus"): _softplus,
    ("", "Sum"): _pairwise,
    (RUNTIME_DOMAIN, "BiasGelu"): _gelu,
    (RUNTIME_DOMAIN, "FastGelu"): _gelu,
    (RUNTIME_DOMAIN, "FusedConv"): _fused_conv,
    (RUNTIME_DOMAIN, "FusedGemm"): _fused_gemm,
    (RUNTIME_DOMAIN, "FusedMatMul"): _fused_matmul,
    (RUNTIME_DOMAIN, "Gelu"): _gelu,
    (RUNTIME_DOMAIN, "QuickGelu"): _quick_gelu,
    (RUNTIME_DOMAIN, "SkipLayerNormalization"): _skip_norm,
    (RUNTIME_DOMAIN, "SkipSimplifiedLayerNormalization"): _skip_norm,
}
