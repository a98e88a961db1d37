"""Conv as one Gather and one MatMul, channels last.

Each output pixel's window is gathered into a row, and the rows are multiplied by the weight as
a [taps * channels, filters] matrix, which the runtime packs once. The arithmetic is the Conv's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from autotune.model.case import Case
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.kernels import convolution, tiling


def decline(case: Case) -> str:
    """Say why the case is not a dense Conv with several taps."""
    if reason := convolution.decline_dense(case):
        return reason
    return "one tap needs no windows" if math.prod(case.weight_shape[2:]) == 1 else ""


def size(case: Case) -> int:
    """Count the filters: the products that each gathered number takes part in."""
    return case.weight_shape[0]


def variants(case: Case) -> Sequence[str]:
    """There is one form."""
    return ("gather",)


def ladder() -> Sequence[Case]:
    """List short strided 1-D layers of growing width."""
    return [convolution.conv_case(n, n, (64,), 3, strides=(2,)) for n in (16, 32, 64, 128, 256)]


def replace(node: ir.Node, variant: str) -> None:
    """Replace a Conv."""
    tiling.replace_conv(Emitter(node, "im2col"), (1, 1))
