"""Replace a region by the call of a function whose body is the region's own operators.

With the library registered, the runtime runs the kernel of that name. Without it, it runs the body,
and cancels the Transposes of neighbouring layers.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

import onnx_ir as ir

from autotune.native.compiler import sources_digest
from autotune.native.layer import DOMAIN, function_name
from autotune.native.machine import Machine
from autotune.native.steps import CENTERING, SCHEDULE
from autotune.transforms.graph.emit import array
from autotune.transforms.graph.proved import copy_type
from autotune.transforms.kernels.relayout import to_first, to_last
from autotune.transforms.native.regions import Region


def call_function(model: ir.Model, region: Region, machine: Machine) -> ir.Node:
    """Put the call in the region's place."""
    body = _body(model, region)
    name = function_name(region.layer.kind, digest(body, region.layer, region.formula, machine))
    declared = [ir.Attr(SCHEDULE, ir.AttributeType.INTS, None)]
    declared += [ir.Attr(CENTERING, ir.AttributeType.FLOATS, None)] * region.layer.can_center
    function = ir.Function(DOMAIN, name, graph=body, attributes=declared)
    outputs = region.nodes[-1].outputs
    return replace_by_call(model, function, region.nodes, region.inputs, outputs, region.site.name)


def replace_by_call(
    model: ir.Model,
    function: ir.Function,
    nodes: Sequence[ir.Node],
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    name: str | None,
) -> ir.Node:
    """Add a function, and call it where the last of the nodes was. The outputs keep their names."""
    model.functions.setdefault(function.identifier(), function)
    model.opset_imports[DOMAIN] = 1
    graph, results = nodes[-1].graph, [ir.Value(name=y.name) for y in outputs]
    assert graph is not None
    call = ir.node(function.name, inputs, domain=DOMAIN, outputs=results, name=name)
    graph.insert_after(nodes[-1], call)
    for old, new in zip(outputs, results, strict=True):
        copy_type(old, new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.remove(nodes, safe=True)
    return call


def digest(body: ir.Graph, *parts: object) -> str:
    """Hash all that a kernel is made from, so that no other library has one of its name."""
    text = repr([ir.to_proto(body).SerializeToString(deterministic=True), *parts, sources_digest()])
    return hashlib.sha256(text.encode()).hexdigest()


def _body(model: ir.Model, region: Region) -> ir.Graph:
    inputs = [ir.Value(name=f"x{index}") for index in range(len(region.inputs))]
    values: dict[ir.Value, ir.Value] = dict(zip(region.inputs, inputs, strict=True))
    nodes: list[ir.Node] = []

    def add(
        op_type: str, given: Sequence[ir.Value | None], domain: str = "", /, **attributes: object
    ) -> ir.Value:
        y = ir.Value(name=f"y{len(nodes)}")
        name = f"{op_type}{len(nodes)}"
        nodes.append(ir.node(op_type, given, attributes, domain=domain, outputs=[y], name=name))  # type: ignore[arg-type]
        return y

    for node in region.nodes:
        for x in node.inputs:
            if x is not None and x not in values:
                values[x] = add("Constant", [], value=ir.tensor(array(x)))
        given = [None if x is None else values[x] for x in node.inputs]
        rank = len(region.layer.windows) + 2
        transposed = node is region.site and region.layer.windows
        if transposed:
            given[0] = add("Transpose", given[:1], perm=to_first(rank))
        if node.op_type == "MatMul" and region.layer.transposed:
            given[1] = add("Transpose", given[1:], perm=[1, 0])
        if node.op_type == "SimplifiedLayerNormalization":
            y = _rms_norm(add, given, region.layer.constant)
        else:
            y = add(node.op_type, given, node.domain, **node.attributes)
        values[node.outputs[0]] = add("Transpose", [y], perm=to_last(rank)) if transposed else y
    domains = sorted({"", *(node.domain for node in nodes)})
    imports = {domain: model.opset_imports[domain] for domain in domains}
    return ir.Graph(inputs, nodes[-1].outputs, nodes=nodes, opset_imports=imports, name="body")


def _rms_norm(
    add: Callable[..., ir.Value], given: Sequence[ir.Value | None], epsilon: float
) -> ir.Value:
    """Spell the operator out: inside a function, it crashes the runtime as the model loads."""
    x, scale = given
    square = add("Mul", [x, x])
    mean = add("ReduceMean", [square, add("Constant", [], value_ints=[-1])])
    root = add("Sqrt", [add("Add", [mean, add("Constant", [], value_float=epsilon)])])
    return add("Mul", [add("Div", [x, root]), scale])
