"""Keeping the first part of a graph as it is, by hiding its operators from every transform."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

import onnx_ir as ir

DOMAIN = "autotune.kept"
_SEPARATOR = "::"


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the values that a node reads from its own graph, through its subgraphs too."""
    for inner in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
        yield from (x for x in inner.inputs if x is not None and x.graph is node.graph)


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
        node.op_type, node.domain = f"{node.domain}{_SEPARATOR}{node.op_type}", DOMAIN
    model.opset_imports[DOMAIN] = 1


def reveal(model: ir.Model) -> list[str]:
    """Undo `hide`, and name the nodes."""
    kept = [node for node in model.graph.all_nodes() if node.domain == DOMAIN]
    for node in kept:
        node.domain, _, node.op_type = node.op_type.partition(_SEPARATOR)
        model.opset_imports.setdefault(node.domain, 1)
    model.opset_imports.pop(DOMAIN, None)
    return [str(node.name) for node in kept]
