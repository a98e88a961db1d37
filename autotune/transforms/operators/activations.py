"""Activations and powers that the runtime computes one element at a time, from vectorized ones.

    PRelu(x)     = Relu(x) - slope * Relu(-x)
    Elu(x)       = Relu(x) + alpha * (exp(min(x, 0)) - 1), and likewise Selu and Celu
    Softplus(x)  = Relu(x) + log(1 + exp(-|x|))
    tanh(Softplus(x)) = n / (n + 2) with n = e^x * (e^x + 2), which Mish multiplies by x
    x^(k / 4)    = a product of x, its square root and its fourth root

LRN is x times a power of the pooled squares of its neighbouring channels.
"""

from __future__ import annotations

from functools import reduce

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import (
    constant,
    kind,
    made_by,
    only_reader,
    operand,
    per_channel,
    rank,
    scalar,
)
from autotune.transforms.operators.rule import fixed_size, is_large, rewriting
from autotune.transforms.operators.views import extents

# From here on tanh(Softplus(x)) is 1 in float32, and e^2x is still far from overflowing.
_SATURATED = 20
_HIGHEST_POWER = 8
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


def _prelu(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, slope = operand(node), constant(node.inputs[1])
    if slope is None or not np.isfinite(slope).all() or not is_large(x) or slope.ndim > rank(x):
        return None
    if slope.size == 1:
        return emit.op("LeakyRelu", x, alpha=slope.item())
    if rank(x) == 4 and per_channel(node.inputs[1], 4, 1, fixed_size(x, 1)) is not None:
        # Products by channel and Relu keep the runtime's blocked layout; Neg and Min do not.
        below = emit.op("Relu", emit.op("Mul", x, emit.const(np.full_like(slope, -1))))
        return emit.op("Add", emit.op("Relu", x), emit.op("Mul", below, emit.const(-slope)))
    below = emit.op("Mul", emit.op("Min", x, emit.const(0)), node.inputs[1])
    return emit.op("Add", emit.op("Relu", x), below)


def _times(emit: Emitter, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else emit.op("Mul", x, emit.const(factor))


def _elu(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, selu = operand(node), node.op_type == "Selu"
    alpha = node.attributes.get_float("alpha", _SELU_ALPHA if selu else 1.0)
    if not is_large(x) or alpha <= 0:
        return None
    below = emit.op("Min", x, emit.const(0))
    below = _times(emit, below, 1 / alpha) if node.op_type == "Celu" else below
    below = _times(emit, emit.op("Sub", emit.op("Exp", below), emit.const(1)), alpha)
    y = emit.op("Add", emit.op("Relu", x), below)
    return _times(emit, y, node.attributes.get_float("gamma", _SELU_GAMMA)) if selu else y


def _softplus(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x = operand(node)
    if not is_large(x) or kind(only_reader(node.outputs[0])) == "Tanh":
        return None
    small, one = emit.op("Exp", emit.op("Neg", emit.op("Abs", x))), emit.const(1)
    rounded = emit.op("Add", small, one)
    # What the sum rounded away is all of the result where x is far below 0.
    lost = emit.op("Sub", small, emit.op("Sub", rounded, one))
    return emit.op("Add", emit.op("Relu", x), emit.op("Add", emit.op("Log", rounded), lost))


def _tanh_softplus(emit: Emitter, x: ir.Value) -> ir.Value:
    power, two = emit.op("Exp", emit.op("Min", x, emit.const(_SATURATED))), emit.const(2)
    n = emit.op("Mul", power, emit.op("Add", power, two))
    return emit.op("Div", n, emit.op("Add", n, two))


def _tanh(node: ir.Node, emit: Emitter) -> ir.Value | None:
    softplus = made_by(operand(node), "Softplus")
    if softplus is None or not is_large(operand(node)):
        return None
    return _tanh_softplus(emit, operand(softplus))


def _mish(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x = operand(node)
    return emit.op("Mul", x, _tanh_softplus(emit, x)) if is_large(x) else None


def _has_roots(exponent: float) -> bool:
    return 0 < abs(exponent) <= _HIGHEST_POWER and (4 * exponent).is_integer()


def _raised(emit: Emitter, x: ir.Value, exponent: float) -> ir.Value:
    """Multiply the repeated roots and squares of x that the exponent's bits name."""
    quarters, factors, root = round(4 * abs(exponent)), [], x
    for bit in (2, 1):
        if quarters % (2 * bit):
            root = emit.op("Sqrt", root)
            factors += [root] * bool(quarters & bit)
    if exponent < 0:
        # Inverting last would overflow on the way to a result that is merely small.
        factors, x = [emit.op("Reciprocal", f) for f in factors], emit.op("Reciprocal", x)
    for bit in range(2, quarters.bit_length()):
        x = emit.op("Mul", x, x) if bit > 2 else x
        factors += [x] * (quarters >> bit & 1)
    return reduce(lambda a, b: emit.op("Mul", a, b), factors)


def _power(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, exponent = operand(node), scalar(node.inputs[1])
    # The runtime multiplies squares and cubes out, and its fusions look for them.
    if exponent is None or exponent in (1, 2, 3) or not _has_roots(exponent):
        return None
    if not is_large(x) or rank(node.inputs[1]) > rank(x):
        return None
    if exponent.is_integer():
        return _raised(emit, x, exponent)
    # Unlike Sqrt, Pow takes -inf for inf and -0 for 0.
    x = emit.op("Max", x, emit.op("Sub", emit.const(np.finfo(np.float32).min), x))
    return emit.op("Abs", _raised(emit, x, exponent))


def _local_response(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, read, size = operand(node), node.attributes.get_float, node.attributes.get_int("size", 0)
    if not is_large(x) or rank(x) < 3 or size % 2 == 0 or read("bias", 1.0) <= 0:
        return None
    exponent = -read("beta", 0.75)
    squares = emit.op("Pad", emit.op("Mul", x, x), emit.ints(*[size // 2] * 2), None, emit.ints(1))
    ends = (extents(emit, x)[1] + start for start in range(size))
    shifts = (
        emit.op("Slice", squares, emit.ints(start), end.value, emit.ints(1))
        for start, end in enumerate(ends)
    )
    total = _times(emit, emit.op("Sum", *shifts), read("alpha", 1e-4) / size)
    base = emit.op("Add", total, emit.const(read("bias", 1.0)))
    if _has_roots(exponent):
        return emit.op("Mul", x, _raised(emit, base, exponent))
    return emit.op("Mul", x, emit.op("Pow", base, emit.const(exponent)))


fast_activations = rewriting(
    "activation",
    "no large tensor meets a PRelu, Elu, Softplus, Mish, LRN or slow Pow",
    **dict.fromkeys(("Elu", "Selu", "Celu"), _elu),
    PRelu=_prelu,
    Softplus=_softplus,
    Tanh=_tanh,
    Mish=_mish,
    Pow=_power,
    LRN=_local_response,
)
