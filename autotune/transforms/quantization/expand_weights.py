"""Expanding stored integer weights once, where the arithmetic on them is in float anyway.

    Conv(x, DequantizeLinear(q, scale, zero))  =  Conv(x, (q - zero) * scale)

The runtime keeps every DequantizeLinear for its integer fusions, so a weight that none of them
takes is expanded on each run, and cannot be packed. Products differ: the runtime multiplies by
their stored weights directly, which wins on few rows and can lose on many.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.nodes import (
    RUNTIME_DOMAIN,
    constant,
    is_weight,
    made_by,
    operand,
    optional,
)
from autotune.transforms.graph.sweep import substitute, sweep
from autotune.transforms.quantization.shared import store_once
from autotune.transforms.quantization.sites import PRODUCTS

# The runtime moves quantization across these.
_MOVES = ("Flatten", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
# 2 GB in float. A model with more was quantized to fit into memory.
_MOST_WEIGHTS = 1 << 29
# This opset's operators take every attribute and type of the earlier ones.
_OPSET = 23


def expand_weights(model: ir.Model, settings: Settings, /) -> Outcome:
    """Expand the weights that the runtime would expand on each run."""
    nodes = [n for n in model.graph.all_nodes() if _feeds_floats(n) and not _feeds_product(n)]
    return _expand(model, nodes, "no float layer reads a weight through DequantizeLinear")


def float_products(model: ir.Model, settings: Settings, /) -> Outcome:
    """Expand the weights of products too: those of MatMulNBits, and those that would become it."""
    nodes = [
        node
        for node in model.graph.all_nodes()
        if _is_packed_product(node) or (_feeds_floats(node) and _feeds_product(node))
    ]
    return _expand(model, nodes, "no product multiplies floats by stored integers")


def _expand(model: ir.Model, nodes: list[ir.Node], declined: str) -> Outcome:
    if sum(map(_count, nodes)) > _MOST_WEIGHTS:
        return Outcome(declined="its weights would take over 2 GB in float")
    chosen = set(nodes)

    def step(node: ir.Node, emit: Emitter) -> bool:
        if node not in chosen:
            return False
        if node.op_type == "MatMulNBits":
            y = emit.op("MatMul", node.inputs[0], emit.const(_unpacked(node)))
            y = emit.plus(y, optional(node, 5))
        else:
            weight = _evaluated(node)
            y = emit.const(weight, weight.dtype)
        substitute(node.outputs[0], y)
        return True

    outcome = sweep(model, "expanded", step, declined)
    if outcome.sites:
        store_once(model)
    return outcome


def _count(node: ir.Node) -> int:
    if node.op_type == "MatMulNBits":
        return node.attributes["K"].as_int() * node.attributes["N"].as_int()
    source = made_by(operand(node), "QuantizeLinear") or node
    tensor = operand(source).const_value
    return tensor.size if tensor is not None else 0


def _is_stored_weight(node: ir.Node | None) -> bool:
    """Training with fake quantization leaves a float weight behind a QuantizeLinear too."""
    if node is None or node.op_type != "DequantizeLinear" or node.domain:
        return False
    rounding = made_by(operand(node), "QuantizeLinear")
    inputs = [*(rounding.inputs if rounding else node.inputs[:1]), *node.inputs[1:]]
    return all(x is None or is_weight(x) for x in inputs)


def _feeds_floats(node: ir.Node) -> bool:
    """Tell whether a node expands a weight, and no reader's other input is an integer as well."""
    if not _is_stored_weight(node):
        return False
    inputs = (x for reader in _readers(node) for x in reader.inputs if x is not None)
    return not any(map(_is_integer_activation, inputs))


def _feeds_product(node: ir.Node) -> bool:
    """Tell whether the runtime makes a MatMulNBits of a weight and its reader."""
    return any(
        _feeds_product(reader)
        if reader.op_type == "Transpose"
        else reader.op_type in PRODUCTS and index == 1 and not reader.attributes.get_int("transB")
        for reader, index in node.outputs[0].uses()
    )


def _readers(node: ir.Node) -> Iterator[ir.Node]:
    for reader in node.outputs[0].consumers():
        yield from _readers(reader) if reader.op_type in _MOVES else (reader,)


def _is_integer_activation(value: ir.Value) -> bool:
    while move := made_by(value, *_MOVES):
        value = operand(move)
    source = value.producer()
    return bool(source and source.op_type == "DequantizeLinear" and not _is_stored_weight(source))


def _evaluated(node: ir.Node) -> Array:
    inputs = {
        str(x.name): _evaluated(source) if (source := x.producer()) else array(x)
        for x in node.inputs
        if x is not None
    }
    evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": _OPSET})
    (result,) = evaluator.run(None, inputs)
    return np.asarray(result)


def _is_packed_product(node: ir.Node) -> bool:
    """At accuracy level 4 the original rounds its activations, so float would not match it."""
    if (node.domain, node.op_type) != (RUNTIME_DOMAIN, "MatMulNBits"):
        return False
    return (
        all(x is None or is_weight(x) for x in node.inputs[1:4])
        and optional(node, 4) is None
        and operand(node, 2).dtype == ir.DataType.FLOAT
        and node.attributes.get_int("bits", 4) in (2, 4, 8)
        and node.attributes.get_int("accuracy_level", 0) != 4
        and not node.attributes.get_int("weight_prepacked", 0)
    )


def _unpacked(node: ir.Node) -> Array:
    """Give the weights of a MatMulNBits as a float matrix of inputs by outputs."""
    inputs, outputs = node.attributes["K"].as_int(), node.attributes["N"].as_int()
    bits = node.attributes.get_int("bits", 4)

    def fields(packed: Array) -> Array:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        parts = packed.reshape(outputs, -1, 1) >> shifts & np.uint8((1 << bits) - 1)
        return np.asarray(parts.reshape(outputs, -1), np.float32)

    scales = array(node.inputs[2]).reshape(outputs, -1, 1)
    blocks = fields(array(node.inputs[1])).reshape(outputs, scales.shape[1], -1)
    if (zero := constant(optional(node, 3))) is None:
        blocks -= 1 << (bits - 1)
    else:
        zero = fields(zero) if zero.dtype == np.uint8 else zero.reshape(outputs, -1)
        blocks -= zero[:, : scales.shape[1], None]
    return np.asarray((blocks * scales).reshape(outputs, -1)[:, :inputs].T)
