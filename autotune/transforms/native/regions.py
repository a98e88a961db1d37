"""Group nodes into regions, each of which one kernel computes.

A region has one result. It is a layer's operator, some elementwise operators, or the first followed
by the second. It grows backwards from its result, and takes in a node that nothing else reads.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from autotune.native.expressions import Term, expression
from autotune.native.layer import MAX_OPERANDS, Formula, Layer
from autotune.transforms.graph.nodes import (
    RUNTIME_DOMAIN,
    attributes_of,
    operand,
    rank,
    scalar,
)
from autotune.transforms.graph.proved import sizes
from autotune.transforms.native.layers import Described, is_float

_MAX_NODES = 32
# What a layer's own step may add to the operands.
_OWN_OPERANDS = 2


@dataclass(frozen=True)
class Region:
    """The `nodes` are in order. `site` is the layer's operator, or else the last of them.

    `inputs` are the kernel's. Any other value from outside is a constant in the formula.
    """

    nodes: tuple[ir.Node, ...]
    site: ir.Node
    layer: Layer
    formula: Formula
    inputs: tuple[ir.Value, ...]


def find_regions(
    graph: ir.Graph, described: Mapping[ir.Node, Described], skipped: Collection[ir.Node]
) -> Iterator[Region]:
    """Yield every layer's region, the runs of two or more elementwise operators, and gates."""
    places = {node: place for place, node in enumerate(graph)}
    free = {n for n in graph if n in described or (n not in skipped and _is_elementwise(n))}
    for root in reversed(places):
        if root not in free:
            continue
        nodes = [root] if root in described else _grown(root, free, described, places)
        free.difference_update(nodes)
        site = next((node for node in nodes if node in described), root)
        if len(nodes) > 1 or site in described or _scales_channels(root, described):
            yield _region(sorted(nodes, key=places.__getitem__), site, described.get(site))


def lone_region(node: ir.Node) -> Region | None:
    """Make a region of one elementwise operator, which alone would stay with the runtime."""
    return _region([node], node, None) if _is_elementwise(node) else None


def _scales_channels(node: ir.Node, described: Mapping[ir.Node, Described]) -> bool:
    """Find a gate before a native convolution. The runtime takes its short rows one at a time."""
    y = node.outputs[0]
    if not any(n in described and described[n].layer.windows for n in y.consumers()):
        return False
    return any(x is not None and scalar(x) is None and _is_broadcast(x, y) for x in node.inputs)


def _is_elementwise(node: ir.Node) -> bool:
    if node.domain not in ("", RUNTIME_DOMAIN) or len(node.outputs) != 1:
        return False
    terms = [None if x is None else _constant(node, x) for x in node.inputs]
    if not terms or expression(node.op_type, terms, attributes_of(node)) is None:
        return False
    values = [x for x in (*node.inputs, *node.outputs) if x is not None]
    return len(values) <= MAX_OPERANDS and all(map(is_float, values))


def _constant(node: ir.Node, value: ir.Value) -> Term:
    """Give the number of a constant that adds no axis to the node's result, and else ""."""
    others = (rank(x) for x in node.inputs if x is not None and scalar(x) is None)
    number = scalar(value)
    return "" if number is None or rank(value) > max(others, default=-1) else number


def _grown(
    root: ir.Node,
    free: Collection[ir.Node],
    described: Mapping[ir.Node, Described],
    places: Mapping[ir.Node, int],
) -> list[ir.Node]:
    nodes, pending, has_layer = [root], set(root.predecessors()), False
    while (pending := {node for node in pending if node in free}) and len(nodes) < _MAX_NODES:
        # The latest goes first, so each node is seen after all that read it.
        pending.remove(node := max(pending, key=places.__getitem__))
        y = node.outputs[0]
        if y.is_graph_output() or not set(y.consumers()) <= {
            n for n in nodes if n not in described
        }:
            continue
        if (has_layer and node in described) or _is_broadcast(y, root.outputs[0]):
            continue
        formula = [each for each in (*nodes, node) if each not in described]
        if len(_operands(formula, {*nodes, node})) + _OWN_OPERANDS <= MAX_OPERANDS:
            nodes.append(node)
            has_layer |= node in described
            pending.update(() if node in described else node.predecessors())
    return nodes


def _is_broadcast(value: ir.Value, result: ir.Value) -> bool:
    """Tell whether a value is smaller than the result, so that fusing it would repeat its work."""
    own, whole = sizes(value) or [], sizes(result) or []
    own = [1] * (len(whole) - len(own)) + own
    return any(a == 1 and b != 1 for a, b in zip(own, whole, strict=False))


def _operands(nodes: Sequence[ir.Node], region: Collection[ir.Node]) -> list[ir.Value]:
    read = (x for n in nodes for x in n.inputs if x is not None and _constant(n, x) == "")
    return [x for x in dict.fromkeys(read) if x.producer() not in region]


def _region(nodes: Sequence[ir.Node], site: ir.Node, described: Described | None) -> Region:
    rest = [node for node in nodes if not (described and node is site)]
    own = [operand(site, place) for place in described.operands] if described else []
    operands = list(dict.fromkeys([*own, *_operands(rest, nodes)]))
    names = {value: f"in[{index}]" for index, value in enumerate(operands)}
    steps: list[str] = []
    if described:
        if described.step:
            steps.append(described.step.format(*(x and names.get(x) for x in site.inputs)))
        names[site.outputs[0]] = "v0" if steps else "x"
    for node in rest:
        terms = [_term(node, x, names) for x in node.inputs]
        names[node.outputs[0]] = f"v{len(steps)}"
        steps.append(str(expression(node.op_type, terms, attributes_of(node))))
    formula = Formula(tuple(steps), tuple((sizes(x) or [1])[-1] == 1 for x in operands))
    inputs = [operand(site, place) for place in described.inputs] if described else []
    layer = described.layer if described else Layer("elementwise", 0)
    return Region(tuple(nodes), site, layer, formula, (*inputs, *operands))


def _term(node: ir.Node, value: ir.Value | None, names: Mapping[ir.Value, str]) -> Term:
    if value is None:
        return None
    number = _constant(node, value)
    return names[value] if number == "" else number
