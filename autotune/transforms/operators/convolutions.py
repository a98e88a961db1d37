"""Convolutions that miss the runtime's blocked 2-D kernels, as convolutions that reach them.

- A 3-D Conv is a sum of 2-D ones, one for each tap in depth, with the frames as their batch.
- A depthwise Conv with several filters a channel is a plain one on repeated channels.
- A depthwise ConvTranspose is a depthwise Conv for each phase of its stride, and a shuffle.
- Narrow groups merge into groups of whole blocks, with zeros between unrelated channels.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.indices import END
from autotune.transforms.graph.nodes import attributes_of, is_weight, operand, optional, rank
from autotune.transforms.kernels.convolution import Axis, operands
from autotune.transforms.kernels.subpixel import inner_axis, phase_filters
from autotune.transforms.operators.rule import BLOCK, is_large, likely_shape, rewriting
from autotune.transforms.operators.transposes import interleaved
from autotune.transforms.operators.views import extent, extents, view

# With more zeros than this for each weight, the blocked kernel gains nothing.
_MOST_MERGED = 4


def _is_plain(node: ir.Node) -> bool:
    """Tell whether the weights are constant, the pads explicit and the input large."""
    constants = all(is_weight(w) for w in node.inputs[1:] if w is not None)
    explicit = node.attributes.get_string("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return constants and explicit and is_large(operand(node))


def _planar(
    emit: Emitter, x: ir.Value, weight: Array, bias: Array | None, axes: list[Axis], group: int
) -> ir.Value:
    return emit.op(
        "Conv",
        x,
        *(emit.const(each) for each in (weight, bias) if each is not None),
        group=group,
        strides=[axis.stride for axis in axes],
        dilations=[axis.dilation for axis in axes],
        pads=[axis.pads[side] for side in (0, 1) for axis in axes],
    )


def _conv(node: ir.Node, emit: Emitter) -> ir.Value | None:
    if not _is_plain(node):
        return None
    x, group = operand(node), node.attributes.get_int("group", 1)
    weight, bias, axes = operands(node)
    if len(axes) == 3:
        return None if all(axis.taps == 1 for axis in axes) else _by_frames(node, emit, group)
    repeats = len(weight) // group
    if len(axes) != 2 or weight.shape[1] != 1 or group == 1 or not 1 < repeats < BLOCK:
        return None
    x = emit.op("Gather", x, emit.const(np.arange(len(weight)) // repeats, np.int64), axis=1)
    return _planar(emit, x, weight, bias, axes, len(weight))


def _by_frames(node: ir.Node, emit: Emitter, group: int) -> ir.Value | None:
    x, (weight, bias, (depth, *plane)) = operand(node), operands(node)
    filters, width = weight.shape[:2]
    depthwise = width == 1 and filters == group > 1
    # With few filters or channels, adding up the taps' results costs as much as computing them.
    if not depthwise and (group > 1 or min(filters, width) < BLOCK):
        return None
    batch, channels, length, *image = extents(emit, x)
    if all(axis.is_pointwise for axis in plane):
        x = view(emit, x, batch, channels, length, image[0] * image[1])
        y = _planar(emit, x, weight[..., 0], bias, [depth, Axis(1)], group)
        return view(emit, y, batch, filters, depth.extent(emit, length)[1], *image)
    frames, x = depth.extent(emit, length)[1], emit.transpose(x, 0, 2, 1, 3, 4)
    if any(depth.pads):
        x = emit.op("Pad", x, emit.ints(*depth.pads), None, emit.ints(1))
    total = None
    for tap in range(depth.taps):
        start, behind = tap * depth.dilation, (depth.taps - 1 - tap) * depth.dilation
        cut = (emit.ints(n) for n in (start, -behind or END, 1, depth.stride))
        part = x if depth.taps == depth.stride == 1 else emit.op("Slice", x, *cut)
        part = view(emit, part, batch * frames, channels, *image)
        y = _planar(emit, part, weight[:, :, tap], None if tap else bias, plane, group)
        total = emit.plus(y, total)
    assert total is not None
    outputs = (axis.extent(emit, size)[1] for axis, size in zip(plane, image, strict=True))
    return emit.transpose(view(emit, total, batch, frames, filters, *outputs), 0, 2, 1, 3, 4)


def _depthwise_transposed(node: ir.Node, emit: Emitter) -> ir.Value | None:
    if not _is_plain(node) or "output_shape" in node.attributes:
        return None
    x, (weight, bias, axes) = operand(node), operands(node)
    channels, likely, flat = len(weight), likely_shape(x), rank(x) == 3
    depthwise = weight.shape[1] == 1 and node.attributes.get_int("group") == channels >= BLOCK // 2
    extras = list(node.attributes.get_ints("output_padding") or [0] * len(axes))
    # Other filters would have to be filled with zeros, which spread a NaN.
    whole = all(axis.taps % axis.stride == 0 and axis.dilation == 1 for axis in axes)
    if not depthwise or not whole or len(axes) > 2 or max(axis.stride for axis in axes) > 4:
        return None
    if flat:
        x, weight = emit.op("Unsqueeze", x, emit.ints(2)), weight[:, :, None]
        axes, extras, likely = [Axis(1), *axes], [0, *extras], [*likely[:2], 1, likely[2]]
    strides = [axis.stride for axis in axes]
    inner, starts, ends = zip(*map(inner_axis, axes, extras), strict=True)
    phases = [
        _planar(emit, x, phase[:, None], bias, list(inner), channels)
        for phase in phase_filters(weight, strides)
    ]
    fixed = None, channels, 1 if flat else None, None
    shape = [extent(emit, phases[0], axis, size) for axis, size in enumerate(fixed)]
    y = interleaved(
        emit, emit.op("Concat", *phases, axis=1), shape, likely, strides, blocks_first=True
    )
    if any(starts) or any(ends):
        stops = emit.ints(*(-end or END for end in ends))
        y = emit.op("Slice", y, emit.ints(*starts), stops, emit.ints(2, 3))
    return emit.op("Squeeze", y, emit.ints(2)) if flat else y


def _merged(node: ir.Node, emit: Emitter) -> ir.Value | None:
    if not _is_plain(node) or rank(node.inputs[1]) != 4:
        return None
    weight, group = operands(node)[0], node.attributes.get_int("group", 1)
    filters, width = len(weight) // group, weight.shape[1]
    count = BLOCK // math.gcd(BLOCK, filters, width)
    if not 1 < count <= _MOST_MERGED or group % count or max(filters, width) > BLOCK:
        return None
    merged = np.zeros((len(weight), count, *weight.shape[1:]), np.float32)
    rows = np.arange(len(weight))
    merged[rows, rows // filters % count] = weight
    kernel = emit.const(merged.reshape(len(weight), -1, *weight.shape[2:]))
    attributes = attributes_of(node) | {"group": group // count}
    return emit.op("Conv", operand(node), kernel, *filter(None, [optional(node, 2)]), **attributes)


planar_convs = rewriting(
    "planar",
    "no Conv is 3-D or has several filters a channel, and no ConvTranspose is depthwise",
    Conv=_conv,
    ConvTranspose=_depthwise_transposed,
)
merge_groups = rewriting("merged", "no 2-D Conv has narrow groups", Conv=_merged)
