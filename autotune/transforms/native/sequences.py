"""Join consecutive native layers, and the moves and elementwise operators between them, into one.

That saves the runtime's overhead for each node and the copies of most slices, and lets a pointwise
layer compute the depthwise one before it. The new node calls a function whose body is the old ones.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from autotune.native.layer import DOMAIN, Window, function_name
from autotune.native.machine import Machine
from autotune.native.source import Layers
from autotune.native.steps import CENTERING, SCHEDULE, Step, attribute_name
from autotune.transforms.graph.emit import array
from autotune.transforms.graph.nodes import operand, reads
from autotune.transforms.native.functions import call_function, digest, replace_by_call
from autotune.transforms.native.moves import data_inputs, move_steps, only_reshapes
from autotune.transforms.native.regions import lone_region


def join_sequences(
    model: ir.Model,
    layers: Layers,
    left: Collection[str],
    machine: Machine,
    usual: ir.Attr,
    guard: ir.Value | None,
) -> dict[str, tuple[Step, ...]]:
    """Join all but the nodes that are `left`, and give the steps of each new function.

    Elementwise operators become more `layers`, with the `usual` schedule. A `guard` is each new
    node's last input, which only the kernel reads.
    """
    found = {}
    for graph in list(model.graphs()):
        for nodes in list(_sequences(graph, left)):
            for index, node in enumerate(nodes):
                if node.domain != DOMAIN and not move_steps(node) and (region := lone_region(node)):
                    call = nodes[index] = call_function(model, region, machine)
                    call.attributes[SCHEDULE] = usual
                    layers[call.op_type] = region.layer, region.formula
            name, steps = _join(model, nodes, layers, machine, guard)
            found[name] = steps
    model.graph.sort()
    return found


def guard_single_layers(
    model: ir.Model, layers: Layers, machine: Machine, guard: ir.Value
) -> dict[str, tuple[Step, ...]]:
    """Make a sequence of each layer that could round and is in none, so that it has the guard."""
    nodes = (n for n in model.graph.all_nodes() if n.domain == DOMAIN and n.op_type in layers)
    single = [node for node in nodes if layers[node.op_type][0].multiplies]
    return dict(_join(model, [node], layers, machine, guard) for node in single)


def _sequences(graph: ir.Graph, left: Collection[str]) -> Iterator[list[ir.Node]]:
    """Collect nodes in order, until one that cannot join needs a result of theirs."""
    members: dict[ir.Node, None] = {}
    for node in graph:
        follows = any(x.producer() in members for x in reads(node))
        joins = node.domain == DOMAIN or move_steps(node) or (follows and lone_region(node))
        if joins and str(node.name) not in left:
            members[node] = None
        elif follows:
            yield from _trimmed([*members])
            members = {}
    yield from _trimmed([*members])


def _trimmed(nodes: Sequence[ir.Node]) -> Iterator[list[ir.Node]]:
    """Leave out a reshape for another node, which here would have to copy its input."""
    kept: dict[ir.Node, None] = {}
    for node in reversed(nodes):
        y = node.outputs[0]
        if not only_reshapes(node) or y.is_graph_output() or kept.keys() & y.consumers():
            kept[node] = None
    if len(kept) > 1 and any(node.domain == DOMAIN for node in kept):
        yield [*reversed(kept)]


def _join(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    layers: Layers,
    machine: Machine,
    guard: ir.Value | None,
) -> tuple[str, tuple[Step, ...]]:
    members, made = set(nodes), [y for node in nodes for y in node.outputs]
    inputs = [*dict.fromkeys(x for n in nodes for x in _read(n) if x.producer() not in members)]
    outputs = [y for y in made if y.is_graph_output() or not members.issuperset(y.consumers())]
    places = {x: ~place for place, x in enumerate(inputs)} | {y: i for i, y in enumerate(made)}
    steps, given, declared = list[Step](), list[ir.Attr](), list[ir.Attr]()
    for node, following in zip(nodes, [*nodes[1:], None], strict=True):
        own = move_steps(node)
        if node.domain == DOMAIN:
            own = [Step("compute", function=node.op_type, fused=_fuses(node, following, layers))]
            for name, attribute in model.functions[node.op_identifier()].attributes.items():
                numbered = attribute_name(name, len(steps))
                declared.append(ir.Attr(numbered, attribute.type, None))
                if name in node.attributes:
                    given.append(ir.Attr(numbered, attribute.type, node.attributes[name].value))
        read = tuple(places[x] for x in _read(node))
        for y, step in zip(node.outputs, own, strict=True):
            steps.append(replace(step, reads=read, output=outputs.index(y) if y in outputs else -1))

    inputs += [] if guard is None else [guard]
    body = _body(model, nodes, inputs, outputs)
    kind = "sequence" if nodes[1:] else layers[nodes[0].op_type][0].kind
    name = function_name(kind, digest(body, steps, machine))
    function = ir.Function(DOMAIN, name, graph=body, attributes=declared)
    first = next(node for node in nodes if node.domain == DOMAIN)
    call = replace_by_call(model, function, nodes, inputs, outputs, first.name)
    call.attributes.update({each.name: each for each in given})
    return name, tuple(steps)


def _read(node: ir.Node) -> list[ir.Value]:
    own = range(len(node.inputs))
    return [operand(node, place) for place in own] if node.domain == DOMAIN else data_inputs(node)


def _fuses(node: ir.Node, following: ir.Node | None, layers: Layers) -> bool:
    """Tell whether a depthwise layer is read by the next node alone, and that is pointwise."""
    y = node.outputs[0]
    if following is None or following.domain != DOMAIN or y.is_graph_output():
        return False
    first, second = (layers[each.op_type][0] for each in (node, following))
    pointwise = second.kind == "conv" and second.groups == 1 and {*second.windows} == {Window()}
    return first.kind == "depthwise" and pointwise and [*y.uses()] == [(following, 0)]


def _body(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
) -> ir.Graph:
    values = {x: ir.Value(name=f"x{index}") for index, x in enumerate(inputs)}
    copies: list[ir.Node] = []

    def add(
        domain: str,
        op_type: str,
        given: Sequence[ir.Value | None],
        attributes: Mapping[str, ir.Attr],
        results: Sequence[ir.Value],
    ) -> None:
        values.update({y: ir.Value(name=f"y{len(values) + i}") for i, y in enumerate(results)})
        own, name = [values[y] for y in results], f"node{len(copies)}"
        copies.append(ir.Node(domain, op_type, given, attributes, outputs=own, name=name))

    for node in nodes:
        for x in node.inputs:
            if x is not None and x not in values:
                add("", "Constant", [], {"value": ir.AttrTensor("value", ir.tensor(array(x)))}, [x])
        given = [None if x is None else values[x] for x in node.inputs]
        attributes = {k: v for k, v in node.attributes.items() if k not in (SCHEDULE, CENTERING)}
        add(node.domain, node.op_type, given, attributes, node.outputs)
    imports = {domain: model.opset_imports[domain] for domain in ("", DOMAIN)}
    ends = [values[x] for x in inputs], [values[y] for y in outputs]
    return ir.Graph(*ends, nodes=copies, opset_imports=imports, name="body")
