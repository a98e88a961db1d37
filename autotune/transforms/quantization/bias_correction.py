"""Bias correction for convolutions with fixed ranges.

    Conv(x, W, b)  ~  Conv(x, rounded(W), b + (W - rounded(W)) @ mean(x))

After a Relu the mean is a large part of every input, so much of the error that rounding the weights
causes is the same everywhere. The bias takes that part out, at no cost in time.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.model.calibration import Ranges
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.nodes import is_weight, operand, optional
from autotune.transforms.quantization.sites import weight_of


def means_of(node: ir.Node, ranges: Ranges) -> Array | None:
    """Give the mean of each input channel, if the node is a Conv whose bias can be corrected."""
    bias, means = optional(node, 2), ranges.means.get(str(operand(node).name))
    if node.op_type != "Conv" or not means or (bias is not None and not is_weight(bias)):
        return None
    channels = array(weight_of(node)).shape[1] * node.attributes.get_int("group", 1)
    return np.array(means) if len(means) == channels else None


def correct_bias(node: ir.Node, rounded: Array, means: Array) -> None:
    """Give a Conv the bias that suits these `rounded` weights."""
    weight, groups = array(weight_of(node)), node.attributes.get_int("group", 1)
    lost = (weight - rounded).reshape(groups, len(weight) // groups, weight.shape[1], -1).sum(3)
    shift = np.einsum("goi,gi->go", lost, means.reshape(groups, -1)).reshape(-1)
    bias = optional(node, 2)
    corrected = Emitter(node, "bias").const(shift if bias is None else array(bias) + shift)
    node.resize_inputs(3)
    node.replace_input_with(2, corrected)
