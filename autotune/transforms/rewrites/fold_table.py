"""Elementwise work after a lookup is done once, on the table.

    f(T[i])  =  f(T)[i]

f may use constants that vary only within a row. Behind a Reshape or Transpose the rows are no
longer where they were, so there its constants must be scalars. The new table is computed by the
runtime's own kernels, so it holds the very values that the original would have produced.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.nodes import ELEMENTWISE, is_weight, kind, only_reader, operand, rank
from autotune.transforms.graph.sweep import substitute, sweep

_VIEWS = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MAX_NODES = 64
_MAX_ELEMENTS = 1 << 26


def fold_table(model: ir.Model, settings: Settings, /) -> Outcome:
    """Fold the elementwise nodes after every Gather from a constant table."""

    def step(node: ir.Node, emit: Emitter) -> bool:
        return _is_lookup(node) and _fold(model, node, emit)

    declined = "no lookup in a constant table is followed by elementwise work"
    return sweep(model, "table", step, declined)


def _is_lookup(node: ir.Node) -> bool:
    if kind(node) != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return False
    table = operand(node)
    # Folding into a table that other nodes read would store it twice.
    if not is_weight(table) or len(table.uses()) > 1 or table.const_value is None:
        return False
    return table.dtype == ir.DataType.FLOAT and table.const_value.size <= _MAX_ELEMENTS


def _fold(model: ir.Model, lookup: ir.Node, emit: Emitter) -> bool:
    source, changed = lookup.outputs[0], False
    table = array(lookup.inputs[0])
    row: tuple[int, ...] = table.shape[1:]
    while True:
        if region := _region(source, row):
            table = _run(model, region, source, table)
            substitute(region[-1].outputs[0], source)
            for node in reversed(region):
                emit.graph.remove(node, safe=True)
            changed = True
        view = only_reader(source)
        if view is None or kind(view) not in _VIEWS:
            break
        source, row = view.outputs[0], ()
    if changed:
        emit.anchor = lookup
        lookup.replace_input_with(0, emit.const(table))
    return changed


def _region(source: ir.Value, row: tuple[int, ...]) -> list[ir.Node]:
    """Find the most nodes that depend on `source` alone and show only one value to the rest."""
    values = [source]
    nodes: list[ir.Node] = []
    for value in values:
        for node in value.consumers():
            fresh = len(nodes) < _MAX_NODES and node not in nodes and node.graph is source.graph
            if fresh and _is_rowwise(node, values, row):
                nodes.append(node)
                values.append(node.outputs[0])
    while nodes:
        hidden = all(
            not value.is_graph_output() and all(reader in nodes for reader in value.consumers())
            for value in values[: len(nodes)]
        )
        if hidden and nodes[-1].outputs[0].dtype == source.dtype:
            break
        nodes.pop()
    return nodes


def _is_rowwise(node: ir.Node, inside: list[ir.Value], row: tuple[int, ...]) -> bool:
    if kind(node) == "LayerNormalization":
        if not row or node.attributes.get_int("axis", -1) != -1 or len(node.outputs) > 1:
            return False
    elif kind(node) not in ELEMENTWISE:
        return False
    for value in node.inputs:
        if value is None or value in inside:
            continue
        if not is_weight(value) or rank(value) > max(rank(inside[0]), 0):
            return False
        shape = array(value).shape[::-1]
        room = row[::-1] + (1,) * len(shape)
        if any(size not in (1, limit) for size, limit in zip(shape, room, strict=False)):
            return False
    return True


def _run(model: ir.Model, region: list[ir.Node], source: ir.Value, table: Array) -> Array:
    import onnxruntime

    copies = {source: ir.val("table", ir.DataType.FLOAT, table.shape)}
    nodes, constants = [], []
    for node in region:
        for value in filter(None, node.inputs):
            if value not in copies:
                copies[value] = ir.val(f"c{len(copies)}", const_value=ir.tensor(array(value)))
                constants.append(copies[value])
        inputs = [None if value is None else copies[value] for value in node.inputs]
        copies[node.outputs[0]] = result = ir.val(f"v{len(copies)}")
        nodes.append(
            ir.node(node.op_type, inputs, node.attributes, domain=node.domain, outputs=[result])
        )
    result.dtype = ir.DataType.FLOAT
    graph = ir.Graph(
        [copies[source]],
        [result],
        nodes=nodes,
        initializers=constants,
        opset_imports=dict(model.opset_imports),
        name="table",
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    data = ir.to_proto(ir.Model(graph, ir_version=model.ir_version)).SerializeToString()
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return np.reshape(session.run(None, {"table": table})[0], table.shape)
