"""ConvTranspose as a convolution and a shuffle.

With stride s, output q * s + r (before cropping) is the sum over j of x[q - j] * w[r + j * s].
So each of the s phases r is an ordinary filter of ceil(taps / s) taps, and one convolution
with s times the filters computes them all. Channels last, interleaving the phases of the last
axis is only a Reshape. A variant is that convolution's Toom-Cook tile; "1" is im2col.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autotune.model.case import Case
from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.indices import END, regroup
from autotune.transforms.kernels import convolution, tiling
from autotune.transforms.kernels.convolution import Axis


def decline(case: Case) -> str:
    """Say why the case is not a dense ConvTranspose with explicit pads."""
    if reason := convolution.decline_dense(case, "ConvTranspose"):
        return reason
    axes = convolution.case_axes(case)
    if "output_shape" in dict(case.attributes) or axes[0].auto_pad.startswith("SAME"):
        return "the pads are implied by the output's shape"
    return "the filter is dilated" if any(axis.dilation > 1 for axis in axes) else ""


def size(case: Case) -> int:
    """Count the input channels: the products behind each number that is moved."""
    return case.weight_shape[0]


def variants(case: Case) -> Sequence[str]:
    """List the tiles; where the taps do not overlap there is nothing to tile."""
    if all(axis.taps <= axis.stride for axis in convolution.case_axes(case)):
        return ("1",)
    return ("6", "4", "1") if len(case.weight_shape) == 3 else ("4", "2", "1")


def ladder() -> Sequence[Case]:
    """List fourfold 1-D upsampling layers of growing width."""
    attributes = (("pads", (2, 2)), ("strides", (4,)))
    return [
        Case("ConvTranspose", (1, n, 512), (n, n // 2, 8), attributes, bias=True)
        for n in (8, 16, 32, 64, 128, 256)
    ]


def replace(node: ir.Node, variant: str) -> None:
    """Replace a ConvTranspose."""
    emit = Emitter(node, "subpixel")
    weight, bias, axes = convolution.operands(node)
    rank, filters = len(axes), weight.shape[1]
    strides = [axis.stride for axis in axes]
    extras = node.attributes.get_ints("output_padding") or [0] * rank
    inner, starts, ends = zip(*map(inner_axis, axes, extras), strict=True)

    image = tiling.convolve(
        emit,
        convolution.channels_last(emit, rank),
        phase_filters(weight, strides),
        None if bias is None else np.tile(bias, math.prod(strides)),
        tiling.plan(inner, [int(variant)] * rank),
    )
    z = image.value
    if rank == 2:
        z = emit.reshape(z, 0, 0, 0, strides[0], strides[1] * filters)
        z = emit.transpose(z, 0, 1, 3, 2, 4)
    sizes = [n * stride for n, stride in zip(image.sizes, strides, strict=True)]
    z = regroup(emit, z, *sizes, filters)
    if any(starts) or any(ends):
        stops = emit.ints(*(-end or END for end in ends))
        z = emit.op("Slice", z, emit.ints(*starts), stops, emit.ints(*range(1, rank + 1)))
    emit.replace(convolution.channels_first(emit, z, rank))


def inner_axis(axis: Axis, extra: int) -> tuple[Axis, int, int]:
    """Give the convolution's axis, and how many outputs to crop in front and behind."""
    taps = math.ceil(axis.taps / axis.stride)
    skipped = min(axis.pads[0] // axis.stride, taps - 1)
    tail = axis.taps - axis.pads[1] + extra
    back = max(math.ceil(tail / axis.stride) - 1, 0)
    inner = Axis(taps, pads=(taps - 1 - skipped, back))
    return inner, axis.pads[0] - skipped * axis.stride, (back + 1) * axis.stride - tail


def phase_filters(weight: Array, strides: Sequence[int]) -> Array:
    """Rearrange [channels, filters, *taps] to [phases * filters, channels, *taps a phase]."""
    channels, filters, *taps = weight.shape
    pads = [(0, -n % s) for n, s in zip(taps, strides, strict=True)]
    padded = np.pad(weight, [(0, 0), (0, 0), *pads])
    split = [n for k, s in zip(taps, strides, strict=True) for n in (math.ceil(k / s), s)]
    steps = range(2, 2 + len(split), 2)
    phases = np.flip(padded.reshape(channels, filters, *split), tuple(steps))
    phases = phases.transpose(*(i + 1 for i in steps), 1, 0, *steps)
    return phases.reshape(-1, channels, *split[::2])
