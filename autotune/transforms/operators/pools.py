"""Pools that the runtime computes slowly, as pools that it computes fast.

On whole blocks of channels, a 1-D pool is a 2-D one of height 1, which has a blocked kernel, and a
maximum or a mean over a large rectangle is one along the columns and then one along the rows.
LpPool is the root of a sum.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import attributes_of, operand
from autotune.transforms.kernels.convolution import Axis, axes_of
from autotune.transforms.operators.rule import BLOCK, fixed_size, is_large, rewriting

# Two passes have to read this many times fewer elements than one.
_LEAST_SAVING = 3


def _axes(node: ir.Node) -> list[Axis]:
    """Give the axes of a large pool whose windows all lie within its explicit pads."""
    axes = axes_of(attributes_of(node), node.attributes.get_ints("kernel_shape", ()))
    plain = all(axis.dilation == 1 and not axis.auto_pad.startswith("SAME") for axis in axes)
    # The blocked kernel divides by zero where the result is empty. An input never is.
    least = (fixed_size(operand(node), 2 + i) or 1 for i in range(len(axes)))
    plain &= all(axis.outputs(size) > 0 for axis, size in zip(axes, least, strict=True))
    return axes * (plain and is_large(operand(node)) and not node.attributes.get_int("ceil_mode"))


def _pooled(emit: Emitter, op_type: str, x: ir.Value, *axes: Axis, count_pads: int) -> ir.Value:
    return emit.op(
        op_type,
        x,
        kernel_shape=[axis.taps for axis in axes],
        strides=[axis.stride for axis in axes],
        pads=[axis.pads[side] for side in (0, 1) for axis in axes],
        count_include_pad=count_pads if op_type == "AveragePool" else None,
    )


def _pool(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, axes, op_type = operand(node), _axes(node), node.op_type
    count_pads, channels = node.attributes.get_int("count_include_pad", 0), fixed_size(x, 1)
    if not channels or channels % BLOCK:
        return None
    if len(axes) == 1:
        x = emit.op("Unsqueeze", x, emit.ints(2))
        y = _pooled(emit, op_type, x, Axis(1), *axes, count_pads=count_pads)
        return emit.op("Squeeze", y, emit.ints(2))
    if len(axes) != 2:
        return None
    down, across = axes
    if down.taps * across.taps < _LEAST_SAVING * (down.taps * across.stride + across.taps):
        return None
    y = _pooled(emit, op_type, x, down, Axis(1), count_pads=count_pads)
    return _pooled(emit, op_type, y, Axis(1), across, count_pads=count_pads)


def _lp_pool(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, axes = operand(node), _axes(node)
    if not axes or node.attributes.get_int("p", 2) != 2:
        return None
    mean = _pooled(emit, "AveragePool", emit.op("Mul", x, x), *axes, count_pads=1)
    return emit.op("Sqrt", emit.op("Mul", mean, emit.const(math.prod(a.taps for a in axes))))


fast_pools = rewriting(
    "pool",
    "no large pool is 1-D, has a wide window or is an LpPool",
    MaxPool=_pool,
    AveragePool=_pool,
    LpPool=_lp_pool,
)
