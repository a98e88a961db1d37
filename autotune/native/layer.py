"""The description of a native layer. c/layer.h has the same fields for the kernels."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from typing import Literal

DOMAIN = "autotune.native"
MAX_RANK = 8
MAX_OPERANDS = 12
FEW_CHANNELS = 16

Kind = Literal[
    "elementwise", "matmul", "conv", "conv_transpose", "depthwise", "max_pool", "average_pool",
    "upsample", "reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "layer_norm", "rms_norm",
    "softmax", "attention", "transpose",
]  # fmt: skip
Padding = Literal["given_pads", "same_upper", "same_lower"]


@dataclass(frozen=True)
class Window:
    """One spatial axis. `extra` is a transposed convolution's output padding."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    extra: int = 0


@dataclass(frozen=True)
class Layer:
    """An operator, with all that the graph fixes of it. It has `inputs` of its own.

    `constant` is a normalization's epsilon, or the factor of attention's scores. `bfloat16` says
    that its weights were published in that format, and are not pruned.
    """

    kind: Kind
    inputs: int = 1
    windows: tuple[Window, ...] = ()
    channels: int = 0
    filters: int = 0
    groups: int = 1
    padding: Padding = "given_pads"
    ceil_mode: bool = False
    counts_padding: bool = False
    transposed: bool = False
    zeroes_masked_rows: bool = False
    bfloat16: bool = False
    heads: int = 0
    shared_heads: int = 0
    order: tuple[int, ...] = ()
    first_axis: int = 0
    split_axis: int = 0
    constant: float = 0.0

    @property
    def has_weights(self) -> bool:
        """Whether it multiplies by a matrix of weights."""
        return self.kind in ("matmul", "conv", "conv_transpose")

    @property
    def multiplies(self) -> bool:
        """Whether it runs on tiles, and so has schedules to choose among."""
        return self.has_weights or self.kind == "attention"

    @property
    def gathers(self) -> bool:
        """Whether its channels are so few, as in a first layer, that a row is a whole window."""
        return self.kind == "conv" and self.taps > 1 and self.channels // self.groups < FEW_CHANNELS

    @property
    def can_center(self) -> bool:
        """Whether each row of its product is all channels of one token or pixel."""
        return self.has_weights and self.groups == 1 and self.channels >= FEW_CHANNELS

    @property
    def taps(self) -> int:
        """The pixels in its window."""
        return math.prod(window.kernel for window in self.windows)

    @property
    def strided(self) -> bool:
        """Whether its window moves by more than one pixel."""
        return any(window.stride > 1 for window in self.windows)

    def without_strides(self) -> Layer:
        """Give the layer that c/polyphase.h makes of it, with the pixels of a step as channels."""
        windows = (Window(math.ceil(w.kernel / w.stride)) for w in self.windows)
        phases = math.prod(window.stride for window in self.windows)
        return replace(self, windows=tuple(windows), channels=self.channels * phases)

    @property
    def label(self) -> str:
        """A name that layers of one kind and size share."""
        words = [self.kind, "x".join(str(window.kernel) for window in self.windows)]
        words += [f"{self.channels}->{self.filters}"] * bool(self.channels)
        for name in ("stride", "dilation"):
            steps = [getattr(window, name) for window in self.windows]
            words += [f"{name}={'x'.join(map(str, steps))}"] * any(step > 1 for step in steps)
        words += [f"groups={self.groups}"] * (self.groups > 1 and self.has_weights)
        words += [f"heads={self.heads}"] * bool(self.heads)
        return " ".join(filter(None, words))


@dataclass(frozen=True)
class Formula:
    """C expressions, of which each may read `x`, the operands `in[i]` and earlier results `v<i>`.

    `x` is the operator's result. `scalars` tells for each operand whether its last axis is 1.
    """

    steps: tuple[str, ...] = ()
    scalars: tuple[bool, ...] = ()


def function_name(kind: str, digest: str) -> str:
    """Name a function, and so its kernel."""
    return f"Native{kind.title().replace('_', '')}_{digest[:12]}"


def operator_name(op_type: str) -> str:
    """Give the kernels of one kind one name, without their hashes."""
    return re.sub(r"^(Native\w+)_[0-9a-f]{12}$", r"\1", op_type)
