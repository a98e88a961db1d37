"""Which nodes a scheme can quantize, and why it leaves the others."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from autotune.model.calibration import Ranges
from autotune.transforms.graph.emit import Array, array
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, is_weight, operand
from autotune.transforms.quantization.scheme import Scheme

PRODUCTS = ("MatMul", "Gemm")
_FAMILIES = {
    "MatMul": "matmul",
    "Gemm": "matmul",
    "Attention": "matmul",
    "Conv": "conv",
    "ConvTranspose": "conv",
    "LSTM": "recurrent",
    "GRU": "recurrent",
    "Gather": "table",
}
_INTEGER_FORMS = {
    "dynamic": (*PRODUCTS, "Conv", "Gather", "Attention", "LSTM"),
    "static_qdq": (*PRODUCTS, "Conv", "ConvTranspose", "Gather"),
    "static_operators": (*PRODUCTS, "Conv", "Gather"),
}
_QUANTIZED = ("QLinear", "Integer", "NBits", "QGemm", "QAttention", "uantize")
_HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def weight_index(node: ir.Node) -> int:
    """Give the position of a site's main weight among its inputs."""
    return 0 if node.op_type == "Gather" else 1


def weight_of(node: ir.Node) -> ir.Value:
    """Return a site's main weight."""
    return operand(node, weight_index(node))


def size_of(node: ir.Node) -> int:
    """Count the values in a site's main weight."""
    tensor = weight_of(node).const_value
    return tensor.size if tensor is not None else 0


def matrix_of(node: ir.Node) -> Array:
    """Return the weights of a MatMul or Gemm as inputs by outputs."""
    matrix = array(weight_of(node))
    return matrix.T if node.attributes.get_int("transB", 0) else matrix


def weighted(model: ir.Model) -> list[ir.Node]:
    """List the nodes, in all subgraphs, whose weights are a constant float matrix or more."""
    return [node for node in model.graph.all_nodes() if _stored_as(node) == ir.DataType.FLOAT]


def refusal(model: ir.Model) -> str:
    """Say why no scheme applies to a model, or return "" if one may."""
    nodes = list(model.graph.all_nodes())
    if any(_stored_as(node) in _HALF for node in nodes):
        return "the model's weights are 16-bit floats"
    if weighted(model):
        return ""
    quantized = any(mark in node.op_type for node in nodes for mark in _QUANTIZED)
    return "the model is already quantized" if quantized else "no node has constant float weights"


def select(
    model: ir.Model, scheme: Scheme, kept: Mapping[str, str]
) -> tuple[list[ir.Node], dict[str, str]]:
    """Return the nodes to quantize, and the reason for each that stays in float."""
    reasons = {n: kept.get(str(n.name)) or _why_float(n, model, scheme) for n in weighted(model)}
    chosen = [node for node, reason in reasons.items() if not reason]
    return chosen, {str(node.name): reason for node, reason in reasons.items() if reason}


def _stored_as(node: ir.Node) -> ir.DataType | None:
    domain = RUNTIME_DOMAIN if node.op_type == "Attention" else ""
    if node.op_type not in _FAMILIES or node.domain != domain:
        return None
    weight = node.inputs[weight_index(node)]
    tensor = weight.const_value if weight is not None and is_weight(weight) else None
    return tensor.dtype if tensor is not None and len(tensor.shape) > 1 and tensor.size else None


def _why_float(node: ir.Node, model: ir.Model, scheme: Scheme) -> str:
    family, weight = _FAMILIES[node.op_type], array(weight_of(node))
    if family == "table":
        if not scheme.embeddings:
            return "quantize.embeddings is off"
    elif scheme.operators != "all" and family not in scheme.operators.split("+"):
        return "quantize.operators leaves out its type"
    if weight.size < scheme.min_size:
        return "its weights are fewer than quantize.min_size"
    if not np.isfinite(weight).all():
        return "its weights are not all finite"
    if scheme.mode not in _INTEGER_FORMS or family == "table":
        return ""
    if scheme.static and node.graph is not model.graph:
        return "ranges cannot be collected inside a subgraph"
    plain = node.op_type not in PRODUCTS or plain_product(node)
    return "" if plain and node.op_type in _INTEGER_FORMS[scheme.mode] else "it has no integer form"


def sharing(nodes: Iterable[ir.Node], value: Callable[[ir.Node], ir.Value]) -> list[list[ir.Node]]:
    """Group the nodes of each graph that share a value, such as their weight."""
    groups: dict[tuple[int, ir.Value], list[ir.Node]] = {}
    for node in nodes:
        groups.setdefault((id(node.graph), value(node)), []).append(node)
    return list(groups.values())


def plain_product(node: ir.Node) -> bool:
    """Tell whether a node is `x @ matrix`, with at most a bias added."""
    attributes = node.attributes
    return (
        node.op_type in PRODUCTS
        and array(weight_of(node)).ndim == 2
        and not attributes.get_int("transA", 0)
        and attributes.get_float("alpha", 1.0) == attributes.get_float("beta", 1.0) == 1
    )


def has_ranges(node: ir.Node, ranges: Ranges) -> bool:
    """Tell whether static quantization has the ranges that a site needs. A table needs none."""
    ends = operand(node).name, node.outputs[0].name
    return node.op_type == "Gather" or all(name in ranges.tensors for name in ends)
