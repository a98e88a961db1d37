"""A Conv with few filters as one MatMul and a sum of shifted copies (kn2row).

    y[i] = sum over taps t of (x . w[t])[i + t]

Every tap is multiplied first, which shrinks the data from channels to taps * filters, and only
that is shifted. The stock kernel copies the wide input once for each tap instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autotune.model.case import Case
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.indices import END
from autotune.transforms.kernels import convolution


def decline(case: Case) -> str:
    """Say why the case is not a dense Conv that the products shrink."""
    if reason := convolution.decline_dense(case):
        return reason
    filters, channels, *taps = case.weight_shape
    if any(axis.stride > 1 for axis in convolution.case_axes(case)):
        return "a stride would leave most products unread"
    if math.prod(taps) == 1:
        return "one tap needs no shift"
    return "the products outgrow the input" if filters * math.prod(taps) > 2 * channels else ""


def size(case: Case) -> int:
    """Count the channels for each filter."""
    return case.weight_shape[1] // case.weight_shape[0]


def variants(case: Case) -> Sequence[str]:
    """There is one form."""
    return ("slices",)


def ladder() -> Sequence[Case]:
    """List 1-D layers with ever fewer filters."""
    return [convolution.conv_case(64, n, (4096,), 7) for n in (16, 8, 4, 2, 1)]


def replace(node: ir.Node, variant: str) -> None:
    """Replace a Conv."""
    emit = Emitter(node, "shift_add")
    weight, bias, axes = convolution.operands(node)
    filters, channels, *taps = weight.shape
    rank = len(axes)
    image = convolution.channels_last(emit, rank)
    by_tap = emit.const(np.moveaxis(weight, 0, -1).reshape(channels, -1))
    z = convolution.channels_first(emit, emit.op("MatMul", image.value, by_tap), rank)
    fronts, backs = zip(*(axis.unit_stride_pads for axis in axes), strict=True)
    if any(fronts) or any(backs):
        z = emit.op("Pad", z, emit.ints(0, 0, *fronts, 0, 0, *backs))

    terms = []
    for i, tap in enumerate(np.ndindex(*taps)):
        shifts = [t * axis.dilation for t, axis in zip(tap, axes, strict=True)]
        ends = [(n + 1 - axis.reach) or END for n, axis in zip(shifts, axes, strict=True)]
        starts, stops = emit.ints(i * filters, *shifts), emit.ints((i + 1) * filters, *ends)
        terms.append(emit.op("Slice", z, starts, stops, emit.ints(*range(1, rank + 2))))
    if bias is not None:
        terms.append(emit.const(bias.reshape(-1, *[1] * rank)))
    emit.replace(emit.op("Sum", *terms))
