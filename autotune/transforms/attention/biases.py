"""Save the passes that add the biases of keys and values.

softmax(Q (K + b)^T)  =  softmax(Q K^T)      since Q b^T is the same for every key
(P (V + b)) W + c     =  (P V) W + (b W + c)    since each row of P sums to 1
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.attention.heads import Heads, transposed
from autotune.transforms.attention.match import Attention, Filled
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.nodes import constant, kind, made_by, only_reader, operand
from autotune.transforms.graph.proved import sizes


def drop_biases(emit: Emitter, found: Attention) -> None:
    """Take the biases off the keys and values, where nothing but this attention reads them."""
    fills = any(isinstance(term, Filled) for term in found.terms)
    if not fills and (keys := _biased(found.keys)):
        keys[0].replace_input_with(0, keys[1])
    # Weights do not sum to 1 where NaN was zeroed, or where there are queries but no keys.
    has_keys = found.values.fixed("l") or found.values.size("l") == found.result.size("l")
    if found.zeroes_nan or not has_keys or found.group > 1:
        return
    if (values := _biased(found.values)) and (after := _output_layer(found)):
        (split, x, bias), (weight, add, side) = values, after
        shift = bias.astype(np.float64) @ weight + array(add.inputs[side])
        if np.isfinite(shift).all():
            split.replace_input_with(0, x)
            add.replace_input_with(side, emit.const(shift))


def _biased(heads: Heads) -> tuple[ir.Node, ir.Value, Array] | None:
    """Find the Reshape that splits `x + bias` into these heads, x and the bias."""
    split = made_by(heads.value, "Reshape")
    if not split or heads.layout != "blhd" or not _is_private(operand(split)):
        return None
    add, width = made_by(operand(split), "Add"), heads.fixed("h") * heads.fixed("d")
    for side in (0, 1) if add else ():
        assert add is not None
        x, bias = operand(add, 1 - side), constant(add.inputs[side])
        if bias is not None and bias.shape == (width,) and (sizes(x) or [0])[-1] == width:
            return (split, x, bias) if np.isfinite(bias).all() else None
    return None


def _is_private(value: ir.Value) -> bool:
    """Tell whether a value leads to one operand of a product and nowhere else."""
    while (node := only_reader(value)) and len(value.uses()) == 1:
        if kind(node) in ("MatMul", "Einsum"):
            return True
        value = node.outputs[0]
    return False


def _output_layer(found: Attention) -> tuple[Array, ir.Node, int] | None:
    """Find the weights that alone read the merged heads, the Add of their bias, and its side."""
    value, layout = found.result.value, found.result.layout
    while (node := only_reader(value)) and kind(node) == "Transpose":
        value, layout = node.outputs[0], transposed(layout, node)
    if node is None or kind(node) != "Reshape" or layout != "blhd":
        return None
    width, merged = found.heads * found.values.fixed("d"), node.outputs[0]
    product = only_reader(merged)
    if product is None or kind(product) != "MatMul":
        return None
    weight, add = constant(product.inputs[1]), only_reader(product.outputs[0])
    if weight is None or weight.shape[:-1] != (width,) or add is None or kind(add) != "Add":
        return None
    side = int(add.inputs[0] is product.outputs[0])
    bias = constant(add.inputs[side])
    return (weight, add, side) if bias is not None and bias.ndim == 1 else None
