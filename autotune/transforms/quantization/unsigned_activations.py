"""Signed 8-bit activations as unsigned ones, with the same steps and the same limits.

    Dequantize(Quantize(x, s, z), s, z)  =  Dequantize(Quantize(x, s, z + 128), s, z + 128)

On x86 the runtime has fast kernels only for unsigned activations. It converts those that have
one reader, so every layer around a residual connection is left in float.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter, array
from autotune.transforms.graph.nodes import is_weight, kind, optional
from autotune.transforms.graph.sweep import sweeping


@sweeping("unsigned", "no signed 8-bit activation has several readers")
def unsigned_activations(node: ir.Node, emit: Emitter) -> bool:
    """Shift the zero points of a QuantizeLinear and of all that read it."""
    if not _is_signed(node, "QuantizeLinear") or is_weight(node.inputs[0]):
        return False
    stored = node.outputs[0]
    readers = stored.consumers()
    if stored.is_graph_output() or not all(_is_signed(n, "DequantizeLinear") for n in readers):
        return False
    if any(index for _, index in stored.uses()) or sum(map(_reads, readers)) < 2:
        return False
    for each in (node, *readers):
        zero = array(each.inputs[2]).astype(np.int16) + 128
        each.replace_input_with(2, emit.const(zero, np.uint8))
    node.attributes.pop("output_dtype", None)
    stored.dtype = ir.DataType.UINT8
    return True


def _is_signed(node: ir.Node, op_type: str) -> bool:
    zero = optional(node, 2) if kind(node) == op_type else None
    return is_weight(zero) and array(zero).dtype == np.int8


def _reads(node: ir.Node) -> int:
    return len(node.outputs[0].uses()) + node.outputs[0].is_graph_output()
