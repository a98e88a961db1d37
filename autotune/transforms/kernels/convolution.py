"""A convolution's geometry, and the channels-last form in which the kernels compute it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from autotune.model.case import Attribute, Case
from autotune.transforms.graph import proved
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.indices import Ints
from autotune.transforms.graph.nodes import attributes_of, constant, operand, optional


@dataclass(frozen=True)
class Axis:
    """How a filter moves along one spatial axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    pads: tuple[int, int] = (0, 0)
    auto_pad: str = "NOTSET"

    @property
    def reach(self) -> int:
        """The number of inputs from the first tap to the last."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads just the input in its own place."""
        return self.taps == self.stride == 1 and self.pads == (0, 0)

    @property
    def unit_stride_pads(self) -> tuple[int, int]:
        """The padding in front and behind, which at stride 1 does not depend on the size."""
        if not self.auto_pad.startswith("SAME"):
            return self.pads
        front = (self.reach - (self.auto_pad == "SAME_UPPER")) // 2
        return front, self.reach - 1 - front

    def outputs(self, size: int) -> int:
        """Count the outputs for an input of this size."""
        if self.auto_pad.startswith("SAME"):
            return -(-size // self.stride)
        return (size + sum(self.pads) - self.reach) // self.stride + 1

    def extent(self, emit: Emitter, size: Ints) -> tuple[Ints, Ints]:
        """Give the padding in front and the number of outputs, for a size that may be free."""
        if not self.auto_pad.startswith("SAME"):
            outputs = (size + (sum(self.pads) - self.reach + self.stride)) // self.stride
            return Ints(emit, self.pads[0]), outputs
        outputs = size.ceil_div(self.stride)
        total = Ints(emit, self.reach - 1)
        if self.stride > 1:
            total = (outputs * self.stride + (self.reach - self.stride) - size).at_least(0)
        return (total + int(self.auto_pad == "SAME_LOWER")) // 2, outputs


@dataclass(frozen=True)
class Image:
    """A value laid out as [batch, *sizes, channels]."""

    value: ir.Value
    sizes: Sequence[Ints]


def axes_of(attributes: Mapping[str, Any], taps: Sequence[int]) -> list[Axis]:
    """Read the attributes of a Conv or ConvTranspose."""
    rank = len(taps)
    auto_pad = attributes.get("auto_pad") or "NOTSET"
    pads = (auto_pad == "NOTSET" and attributes.get("pads")) or [0] * 2 * rank
    strides = attributes.get("strides") or [1] * rank
    dilations = attributes.get("dilations") or [1] * rank
    return [
        Axis(taps[i], strides[i], dilations[i], (pads[i], pads[rank + i]), auto_pad)
        for i in range(rank)
    ]


def case_axes(case: Case) -> list[Axis]:
    """Give the spatial axes of a case."""
    return axes_of(dict(case.attributes), case.weight_shape[2:])


def case_outputs(case: Case) -> list[int]:
    """Give the spatial sizes of a Conv's output."""
    return [a.outputs(n) for a, n in zip(case_axes(case), case.input_shape[2:], strict=True)]


def width(case: Case) -> int:
    """Give the harmonic mean of channels and filters: products for each number read or written."""
    filters, channels = case.weight_shape[:2]
    return 2 * channels * filters // (channels + filters)


def decline_dense(case: Case, op_type: str = "Conv") -> str:
    """Say why a case is not a 1-D or 2-D convolution that joins every channel to every filter."""
    if case.op_type != op_type:
        return f"not a {op_type}"
    if len(case.weight_shape) not in (3, 4):
        return "neither 1-D nor 2-D"
    if dict(case.attributes).get("group", 1) != 1:
        return "the channels are in groups"
    if any(a.auto_pad.startswith("SAME") and a.stride > a.reach + 1 for a in case_axes(case)):
        return "auto_pad asks for negative padding, which runtimes treat differently"
    return ""


def conv_case(
    channels: int, filters: int, sizes: Sequence[int], taps: int, **attributes: Attribute
) -> Case:
    """Describe a Conv with a bias that keeps its input's size, as a calibration case."""
    attributes["pads"] = (taps // 2,) * 2 * len(sizes)
    weight = (filters, channels, *[taps] * len(sizes))
    return Case("Conv", (1, channels, *sizes), weight, tuple(sorted(attributes.items())), True)


def operands(node: ir.Node) -> tuple[Array, Array | None, list[Axis]]:
    """Read the weight, the bias and the axes of a Conv or ConvTranspose."""
    weight = array(node.inputs[1])
    return weight, constant(optional(node, 2)), axes_of(attributes_of(node), weight.shape[2:])


def channels_last(emit: Emitter, rank: int) -> Image:
    """Move the channels of the anchor's input, which has `rank` spatial axes, to the end."""
    x = operand(emit.anchor)
    moved = emit.transpose(x, 0, *range(2, rank + 2), 1)
    shape = proved.sizes(x) or []
    sizes = []
    for axis, size in enumerate(shape[2:] if len(shape) == rank + 2 else [None] * rank, 1):
        fixed = size if isinstance(size, int) and size > 0 else None
        # Free sizes are read after the move, so that nothing keeps the other layout alive.
        sizes.append(Ints(emit, fixed or emit.op("Shape", moved, start=axis, end=axis + 1)))
    return Image(moved, sizes)


def channels_first(emit: Emitter, x: ir.Value, rank: int) -> ir.Value:
    """Move the channels back to axis 1."""
    return emit.transpose(x, 0, rank + 1, *range(1, rank + 1))
