"""The layers that read a LayerNormalization get their biases from it, at no cost.

A normalized row z of d values sums to 0. So if the normalization returns z + 1, then

    (z * gain + shift) W + b  =  (z + 1) (U - mean(U) + c / d)

where U is W with its rows scaled by the gain, the mean is that of each column, and c is
shift W + b. Nothing else may read the normalization, so this suits transformers that normalize
before each block.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.nodes import constant, is_used, kind, only_reader, operand, optional
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweeping


@sweeping("unit", "no LayerNormalization is read only by products with weights, one with a bias")
def fold_norm_bias(node: ir.Node, emit: Emitter) -> bool:
    """Fold the biases behind every such normalization."""
    if (affine := _affine(node)) is None:
        return False
    (gain, shift), rows = affine, node.outputs[0]
    products = [reader for reader in rows.consumers() if kind(reader) != "Shape"]
    weights = [_weight(product, node, gain.size) for product in products]
    biases = [_bias(product) for product in products]
    if any(weight is None for weight in weights) or not any(biases):
        return False
    folded = [
        _folded(weight, gain, shift, bias[1] if bias else 0.0)
        for weight, bias in zip(weights, biases, strict=True)
        if weight is not None
    ]
    if not all(np.isfinite(weight).all() for weight in folded):
        return False
    ones = emit.const(np.ones(gain.size))
    node.resize_inputs(3)
    node.replace_input_with(1, ones)
    node.replace_input_with(2, ones)
    for product, weight, bias in zip(products, folded, biases, strict=True):
        product.replace_input_with(1, emit.const(weight))
        if bias:
            substitute(bias[0].outputs[0], product.outputs[0])
    return True


def _affine(node: ir.Node) -> tuple[Array, Array] | None:
    """Read the gain and the shift of a normalization over the last axis."""
    rows = node.outputs[0]
    if kind(node) != "LayerNormalization" or rows.dtype != ir.DataType.FLOAT:
        return None
    shape, gain = sizes(rows) or [None], constant(node.inputs[1])
    last = node.attributes.get_int("axis", -1) in (-1, len(shape) - 1) and len(shape) > 1
    if gain is None or not last or rows.is_graph_output() or is_used(*node.outputs[1:]):
        return None
    shift = np.zeros_like(gain) if optional(node, 2) is None else constant(node.inputs[2])
    return (
        (gain, shift) if shift is not None and gain.shape == shift.shape == (shape[-1],) else None
    )


def _weight(product: ir.Node, norm: ir.Node, width: int) -> Array | None:
    if kind(product) != "MatMul" or product.graph is not norm.graph:
        return None
    # Weights that another node reads would be stored twice.
    weight = constant(product.inputs[1]) if len(operand(product, 1).uses()) == 1 else None
    return weight if weight is not None and weight.shape[:-1] == (width,) else None


def _bias(product: ir.Node) -> tuple[ir.Node, Array] | None:
    add = only_reader(product.outputs[0])
    if add is None or kind(add) != "Add":
        return None
    bias = constant(add.inputs[add.inputs[0] is product.outputs[0]])
    fits = bias is not None and list(bias.shape) == (sizes(product.outputs[0]) or [None])[-1:]
    return (add, bias) if fits and bias is not None else None


def _folded(weight: Array, gain: Array, shift: Array, bias: Array | float) -> Array:
    exact = weight.astype(np.float64)
    with np.errstate(all="ignore"):
        scaled = gain[:, None] * exact
        folded = scaled - scaled.mean(axis=0) + (shift @ exact + bias) / gain.size
        return np.asarray(folded, np.float32)
