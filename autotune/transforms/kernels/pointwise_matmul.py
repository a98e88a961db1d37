"""A 1x1 Conv as a MatMul, channels last: y[pixel, filter] = x[pixel, :] . w[:, filter].

The runtime packs a MatMul's weight once, and between other channels-last kernels the
Transposes cancel. A stride or padding becomes a Gather of the pixels that are read.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from autotune.model.case import Case
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.kernels import convolution, tiling


def decline(case: Case) -> str:
    """Say why the case is not a dense Conv with one tap."""
    if reason := convolution.decline_dense(case):
        return reason
    return "more than one tap" if math.prod(case.weight_shape[2:]) > 1 else ""


def size(case: Case) -> int:
    """Give the products for each number that is transposed, as a width."""
    return convolution.width(case)


def variants(case: Case) -> Sequence[str]:
    """There is one form."""
    return ("matmul",)


def ladder() -> Sequence[Case]:
    """List short 1-D layers of growing width."""
    return [convolution.conv_case(n, n, (50,), 1) for n in (32, 64, 128, 256, 512, 1024)]


def replace(node: ir.Node, variant: str) -> None:
    """Replace a Conv."""
    tiling.replace_conv(Emitter(node, "pointwise_matmul"), (1, 1))
