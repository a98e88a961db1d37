"""Keeping the first part of a graph as it is, by hiding its operators from every transform."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx_ir as ir

from autotune.transforms.graph.emit import names_in
from autotune.transforms.graph.nodes import reads
from autotune.transforms.graph.normalize import prune
from autotune.transforms.graph.shapes import KEPT_DOMAIN

_SEPARATOR = "::"


def ancestors(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """Give these nodes and all that they depend on."""
    found, pending = set[ir.Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [source for x in reads(node) if (source := x.producer()) is not None]
    return found


def hide(model: ir.Model, last: Collection[str]) -> None:
    """Give the nodes up to the `last` ones an operator that no pattern matches."""
    kept = ancestors(node for node in model.graph if node.name in last)
    for node in ir.traversal.RecursiveGraphIterator(list(kept)):  # type: ignore[arg-type]
        node.op_type, node.domain = f"{node.domain}{_SEPARATOR}{node.op_type}", KEPT_DOMAIN
    model.opset_imports[KEPT_DOMAIN] = 1


def reveal(model: ir.Model) -> list[str]:
    """Undo `hide`, and name the nodes."""
    kept = [node for node in model.graph.all_nodes() if node.domain == KEPT_DOMAIN]
    for node in kept:
        node.domain, _, node.op_type = node.op_type.partition(_SEPARATOR)
        model.opset_imports.setdefault(node.domain, 1)
    model.opset_imports.pop(KEPT_DOMAIN, None)
    return [str(node.name) for node in kept]


def restore(model: ir.Model, original: ir.Model, values: Collection[str]) -> None:
    """Compute these values by the original's own nodes, which this takes out of `original`.

    Folded constants and known shapes let the runtime fuse more, and so round differently.
    """
    graph = model.graph
    own = {y.name: y for node in graph for y in node.outputs if y.name in values}
    originals = {y.name: y for node in original.graph for y in node.outputs if y.name in own}
    moved = ancestors(source for y in originals.values() if (source := y.producer()) is not None)
    nodes = [node for node in original.graph if node in moved]
    sources = dict.fromkeys(x for node in nodes for x in reads(node) if x.producer() is None)
    original.graph.outputs.clear()
    original.graph.remove(nodes)
    for name, new in originals.items():
        old = own[name]
        if old.is_graph_output():
            new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    inputs = {x.name: x for x in graph.inputs}
    weights = [x for x in sources if x.name not in inputs]
    for x in sources.keys() - set(weights):
        x.replace_all_uses_with(inputs[x.name])
    prune(model)
    taken = names_in(graph) | set(graph.initializers)
    for weight in weights:
        del original.graph.initializers[str(weight.name)]
        existing = graph.initializers.get(str(weight.name))
        if existing is not None and _same(existing.const_value, weight.const_value):
            weight.replace_all_uses_with(existing)
        else:
            weight.name = f"{weight.name}/kept" if weight.name in taken else weight.name
            graph.register_initializer(weight)
    named: list[ir.Node | ir.Value] = [*nodes, *(y for node in nodes for y in node.outputs)]
    for item in named:
        if item.name and item.name in taken:
            item.name = f"{item.name}/kept"
    graph.extend(nodes)
    graph.sort()


def _same(first: ir.TensorProtocol | None, second: ir.TensorProtocol | None) -> bool:
    if first is None or second is None or first.dtype == ir.DataType.STRING:
        return False
    alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return alike and first.tobytes() == second.tobytes()
