"""Graphs for measuring what quantizing each node does. No candidate is ever one of these.

A gated model holds both forms of each node behind an If, so that one session can run any
mixture of them: a mixture then costs one run, not a build and a load.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autotune.model.calibration import Ranges
from autotune.transforms.graph.emit import Emitter, array
from autotune.transforms.graph.nodes import (
    RUNTIME_DOMAIN,
    attributes_of,
    is_weight,
    operand,
    optional,
)
from autotune.transforms.graph.normalize import prune
from autotune.transforms.quantization import grids
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.sites import PRODUCTS, has_ranges, matrix_of, weight_of
from autotune.transforms.quantization.stage import write

GATES = "autotune.gates"
OPERATORS = (*PRODUCTS, "Conv", "ConvTranspose", "Gather")


def measurable(node: ir.Node, scheme: Scheme, ranges: Ranges) -> bool:
    """Tell whether a node can be quantized apart from its graph."""
    return has_ranges(node, ranges) if scheme.static else node.op_type in OPERATORS


def gate(
    model: ir.Model, groups: Sequence[Sequence[ir.Node]], scheme: Scheme, ranges: Ranges
) -> None:
    """Add the boolean input `GATES`, whose i-th value quantizes the i-th group."""
    gates = ir.val(GATES, ir.DataType.BOOL, [len(groups)])
    model.graph.inputs.append(gates)
    model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    for index, group in enumerate(groups):
        for node in group:
            exact, rounded = _branch(node, "exact"), _branch(node, "rounded")
            _quantize(model, rounded, node, scheme, ranges)
            emit = Emitter(node, "gate")
            flag = emit.op("Gather", gates, emit.const(index, np.int64))
            emit.replace(emit.op("If", flag, then_branch=rounded, else_branch=exact))
    prune(model)


def alone(model: ir.Model, node: ir.Node, scheme: Scheme | None, ranges: Ranges) -> ir.Model:
    """Make a model of one node, quantized if there is a scheme. Its inputs keep their names."""
    graph = _branch(node, "alone")
    inputs = {x: ir.Value(name=x.name, type=x.type) for x in node.inputs if x and not is_weight(x)}
    for index, value in enumerate(graph[0].inputs):
        if value in inputs:
            graph[0].replace_input_with(index, inputs[value])
    graph.inputs.extend(inputs.values())
    graph.opset_imports.update({RUNTIME_DOMAIN: 1, **model.opset_imports})
    single = ir.Model(graph, ir_version=model.ir_version)
    if scheme:
        _quantize(single, graph, node, scheme, ranges)
    prune(single)
    return single


def _branch(node: ir.Node, tag: str) -> ir.Graph:
    """Copy a node into a graph with constants of its own, as the runtime's fusions want them."""
    stem = f"{node.outputs[0].name}/{tag}"
    own = {
        x: ir.Value(name=f"{stem}.{i}", type=x.type, shape=x.shape, const_value=x.const_value)
        for i, x in enumerate(node.inputs)
        if x is not None and is_weight(x)
    }
    y = ir.val(stem, ir.DataType.FLOAT)
    inputs = [x and own.get(x, x) for x in node.inputs]
    copy = ir.Node("", node.op_type, inputs, list(node.attributes.values()), outputs=[y], name=stem)
    return ir.Graph([], [y], nodes=[copy], initializers=list(own.values()), name=stem)


def _quantize(
    model: ir.Model, graph: ir.Graph, original: ir.Node, scheme: Scheme, ranges: Ranges
) -> None:
    if scheme.static and original.op_type != "Gather":
        _fix_ranges(graph[0], original, scheme, ranges)
    else:
        write(model, [graph[0]], scheme, ranges)


def _fix_ranges(node: ir.Node, original: ir.Node, scheme: Scheme, ranges: Ranges) -> None:
    """Stand in for the runtime's static quantizer, which cannot work inside a branch."""
    emit, weight = Emitter(node, "static"), array(weight_of(node))
    x, first, last = node.inputs[0], str(operand(original).name), str(original.outputs[0].name)
    limits, rows = ranges.tensors[first], node.op_type in PRODUCTS
    if rows and scheme.smoothing and (channels := ranges.channels.get(first)):
        factors = grids.smoothing(channels, [matrix_of(node)], scheme.smoothing)
        x = emit.op("Mul", x, emit.const(1 / factors))
        limits = min(0, *(channels.low / factors)), max(0, *(channels.high / factors))
        weight = weight * (factors if node.attributes.get_int("transB", 0) else factors[:, None])
    axis = int(node.op_type != "Conv" and not node.attributes.get_int("transB", 0))
    moved = np.moveaxis(weight, axis, -1)
    grid = grids.by_column(moved.reshape(-1, moved.shape[-1]), scheme.unpaired())
    values, kind = np.moveaxis(grid.values.reshape(moved.shape), -1, axis), grid.values.dtype
    stored = emit.const(values, kind), emit.const(grid.scale), emit.const(grid.zero, kind)
    x = _quantize_dequantize(emit, x, *limits)
    inputs = [x, emit.op("DequantizeLinear", *stored, axis=axis)]
    bias = optional(node, 2)
    if bias is not None and is_weight(bias) and bias.shape == (moved.shape[-1],):
        scale = _step(*limits) * grid.scale
        whole = np.clip(np.rint(array(bias) / scale.astype(np.float64)), -(2**30), 2**30)
        bias = emit.op("DequantizeLinear", emit.const(whole, np.int32), emit.const(scale), axis=0)
    y = emit.op(node.op_type, *inputs, *([] if bias is None else [bias]), **attributes_of(node))
    low, high = ranges.tensors[last]
    readers = original.outputs[0].consumers()
    if [reader.op_type for reader in readers] == ["Relu"]:
        low = 0
    emit.replace(_quantize_dequantize(emit, y, low, high))


def _step(low: float, high: float) -> float:
    return (high - low) / 255 or 1.0


def _quantize_dequantize(emit: Emitter, x: ir.Value | None, low: float, high: float) -> ir.Value:
    step = _step(low, high)
    grid = emit.const(step), emit.const(round(-low / step), np.uint8)
    return emit.op("DequantizeLinear", emit.op("QuantizeLinear", x, *grid), *grid)
