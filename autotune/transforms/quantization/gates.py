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
    is_used,
    is_weight,
    operand,
    optional,
)
from autotune.transforms.graph.normalize import prune
from autotune.transforms.quantization import grids
from autotune.transforms.quantization.bias_correction import correct_bias, means_of
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.sites import PRODUCTS, has_ranges, matrix_of, weight_of
from autotune.transforms.quantization.stage import write

GATES = "autotune.gates"


def measurable(node: ir.Node, scheme: Scheme, ranges: Ranges) -> bool:
    """Tell whether a node can be quantized apart from its graph."""
    return not scheme.static or has_ranges(node, ranges)


def gate(
    model: ir.Model, groups: Sequence[Sequence[ir.Node]], scheme: Scheme, ranges: Ranges
) -> None:
    """Add the boolean input `GATES`, whose i-th value quantizes the i-th group."""
    gates = ir.val(GATES, ir.DataType.BOOL, [len(groups)])
    model.graph.inputs.append(gates)
    model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
    for index, group in enumerate(groups):
        for node in group:
            rounded, exact = (_branch(node, alone(model, node, s, ranges)) for s in (scheme, None))
            emit = Emitter(node, "gate")
            flag = emit.op("Gather", gates, emit.const(index, np.int64))
            count = len(_results(node))
            results = iter(emit.multi("If", count, flag, then_branch=rounded, else_branch=exact))
            # An output that nothing reads may be left out, and any value can stand for it.
            emit.replace(*(next(results) if is_used(y) else flag for y in node.outputs))
    prune(model)


def alone(model: ir.Model, node: ir.Node, scheme: Scheme | None, ranges: Ranges) -> ir.Model:
    """Make a model of one node, quantized if there is a scheme. Its inputs keep their names."""
    stem = f"{_results(node)[0].name}/{'rounded' if scheme else 'exact'}"
    # The runtime's fusions want constants in the graph of their node.
    own = {
        x: ir.Value(name=f"{stem}.{i}", type=x.type, shape=x.shape, const_value=x.const_value)
        if is_weight(x)
        else ir.Value(name=x.name, type=x.type or ir.TensorType(ir.DataType.FLOAT))
        for i, x in enumerate(node.inputs)
        if x is not None
    }
    outputs = [ir.val(f"{stem}:{i}", ir.DataType.FLOAT) for i in range(len(node.outputs))]
    inputs, attributes = [x and own[x] for x in node.inputs], list(node.attributes.values())
    copy = ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=stem)
    graph = ir.Graph(
        [x for x in own.values() if x.const_value is None],
        [y for y, old in zip(outputs, node.outputs, strict=True) if is_used(old)],
        nodes=[copy],
        initializers=[x for x in own.values() if x.const_value is not None],
        opset_imports={RUNTIME_DOMAIN: 1, **model.opset_imports},
        name=stem,
    )
    single = ir.Model(graph, ir_version=model.ir_version)
    if scheme and scheme.static and node.op_type != "Gather":
        _fix_ranges(copy, node, scheme, ranges)
    elif scheme:
        write(single, [copy], scheme, ranges)
    prune(single)
    return single


def _results(node: ir.Node) -> list[ir.Value]:
    return [y for y in node.outputs if is_used(y)]


def _branch(node: ir.Node, single: ir.Model) -> ir.Graph:
    """Turn a model of one node into a branch that reads what the node reads."""
    outer = {x.name: x for x in node.inputs if x is not None}
    for x in single.graph.inputs:
        x.replace_all_uses_with(outer[x.name])
    single.graph.inputs.clear()
    return single.graph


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
    if scheme.corrects_biases and (means := means_of(original, ranges)) is not None:
        correct_bias(node, values * grid.scale.reshape(-1, *[1] * (weight.ndim - 1)), means)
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
