"""Storing a weight once, where several branches have each made a copy of it."""

from __future__ import annotations

import hashlib

import onnx_ir as ir

from autotune.transforms.graph.nodes import is_weight

# The runtime's fusions look for scales and zero points in the graph of their node.
_SMALLEST = 1024


def store_once(model: ir.Model) -> None:
    """Move equal matrices of different graphs to the main one, which every branch can read.

    onnx-ir's passes merge only within a graph, or lift every initializer.
    """
    graphs = list(model.graphs())
    copies: dict[object, list[ir.Value]] = {}
    for graph in graphs if len(graphs) > 1 else ():
        for value in graph.initializers.values():
            tensor = value.const_value if is_weight(value) and not value.is_graph_output() else None
            if tensor is None or tensor.dtype == ir.DataType.STRING:
                continue
            if tensor.size >= _SMALLEST and len(tensor.shape) > 1:
                key = tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest()
                copies.setdefault(key, []).append(value)
    for first, *others in copies.values():
        if all(value.graph is first.graph for value in others):
            continue
        for value in (first, *others):
            assert isinstance(value.graph, ir.Graph)
            del value.graph.initializers[str(value.name)]
        for value in others:
            value.replace_all_uses_with(first)
        model.graph.register_initializer(first)
