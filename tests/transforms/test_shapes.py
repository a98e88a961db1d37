"""Only the inputs' ranks and fixed sizes are believed; all else is inferred."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from autotune.transforms.graph.normalize import refresh
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.shapes import KEPT_DOMAIN
from autotune.transforms.registry import STAGED
from tests.nets import FLOAT, INT64, Net, tensor
from tests.transforms.graph_checks import assert_normal_form, assert_same_outputs, normalized, run
from tests.transforms.test_fuse import EVERY_FUSION, bert_layer

BELIEVERS = pytest.mark.parametrize("name", ["simplify", "onnxscript"])
MS = "com.microsoft"


def side(net: Net, x: str, axis: int) -> str:
    return net.op("Slice", net.op("Shape", x), net.ints(axis), net.ints(axis + 1))


def needless(net: Net, x: str, out: str = "y") -> str:
    """Give every optimizer a site, so that its result is kept."""
    return net.op("Neg", net.op("Cast", net.op("Abs", x), to=FLOAT), out=out)


def check(name: str, original: onnx.ModelProto, *feeds: dict[str, Any]) -> None:
    model = normalized(original)
    assert STAGED[name](model, {}).sites
    assert_normal_form(original, model)
    assert_same_outputs(original, model, feeds)


@BELIEVERS
@pytest.mark.parametrize("opset", [11, 18])
def test_two_axes_of_one_name_may_differ(name: str, opset: int) -> None:
    net = Net()
    turned = net.op("Concat", side(net, "x", 1), side(net, "x", 0), axis=0)
    needless(
        net,
        net.op("Mul", net.op("Reshape", "x", turned), net.op("Cast", side(net, "x", 1), to=FLOAT)),
    )
    original = net.model([tensor("x", ["size", "size"])], [tensor("y", ["size", "size"])], opset)
    check(name, original, {"x": net.normal(2, 6)})


@BELIEVERS
def test_an_input_may_broadcast_against_another_of_its_name(name: str) -> None:
    net = Net()
    needless(net, net.op("Expand", "x", net.op("Shape", net.op("Add", "x", "other"))))
    original = net.model([tensor("x", ["n"]), tensor("other", ["n"])], [tensor("y", ["n"])])
    check(name, original, {"x": net.normal(1), "other": net.normal(3)})


@BELIEVERS
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("declared", [[4], ["n"]])
@pytest.mark.parametrize("where", ["output", "value_info"])
def test_a_declared_shape_may_be_stale(name: str, opset: int, declared: Any, where: str) -> None:
    net = Net()
    twice = net.op("Concat", "x", "x", axis=0)
    needless(net, net.op("Expand", net.const([2]), net.op("Shape", twice)))
    original = net.model([tensor("x", ["n"])], [tensor("y", [None])], opset)
    getattr(original.graph, where).append(tensor(twice, declared))
    check(name, original, {"x": net.normal(2)}, {"x": net.normal(3)})


def test_what_an_unknown_operator_declares_is_kept_but_not_believed() -> None:
    net = Net()
    found = net.op("Unique", "x", domain=MS)
    net.nodes[-1].output.extend(["places", "counts"])
    needless(net, net.op("Expand", net.const([2]), net.op("Shape", found)))
    original = net.model([tensor("x", ["n"])], [tensor("y", [None])], 18, [MS])
    original.graph.value_info.append(tensor(found, ["n"]))
    value = normalized(original).graph[0].outputs[0]
    assert (value.shape, sizes(value)) == (ir.Shape(["n"]), None)
    model = normalized(original)
    assert STAGED["freeze_shapes"](model, {"x": [3]}).sites
    assert_same_outputs(original, model, [{"x": np.float32([1, 1, 2])}])


def test_a_loop_may_change_the_shape_that_its_body_declares() -> None:
    net, body = Net(), Net("body_")
    more = body.op("Expand", body.const([1]), body.op("Shape", "state"))
    ends = body.op("Identity", "go"), body.op("Concat", "state", more, axis=0)
    flags = [tensor(name, [], onnx.TensorProto.BOOL) for name in ("go", ends[0])]
    inputs = [tensor("i", [], INT64), flags[0], tensor("state", [2])]
    graph = body.graph(inputs, [flags[1], tensor(ends[1], [None])])
    needless(net, net.op("Loop", net.const(3, np.int64), net.const(True, bool), "x", body=graph))
    original = net.model([tensor("x", ["n"])], [tensor("y", [None])], 18)
    check("simplify", original, {"x": net.normal(2)})


def test_equalities_that_the_graph_forces_are_found() -> None:
    net = Net()
    rows = net.op("Shape", "mask")
    x = "x"
    for _ in range(2):
        heads = net.op("Reshape", x, net.op("Concat", rows, net.ints(-1, 4), axis=0))
        merged = net.op("Reshape", heads, net.op("Concat", rows, net.ints(-1), axis=0))
        x = net.op("Add", x, net.op("MatMul", merged, net.matrix(12, 12)))
    net.op("Relu", x, out="y")
    inputs = [tensor("x", ["n", "m", 12]), tensor("mask", ["n", "m"])]
    model = normalized(net.model(inputs, [tensor("y", None)], 18))
    found = {value.name: sizes(value) for node in model.graph for value in node.outputs}
    assert found[heads] == ["n", "m", 3, 4]
    assert found["y"] == ["n", "m", 12]
    assert sizes(model.graph.inputs[1]) == ["n", "m"]


def test_an_equality_holds_only_in_the_branch_that_forces_it() -> None:
    net, then, other = Net(), Net("then_"), Net("else_")
    ends = then.op("MatMul", "x", "x"), other.op("Neg", "x")
    a, b = (n.graph([], [tensor(end, None)]) for n, end in zip((then, other), ends, strict=True))
    net.op("If", "square", out="y", then_branch=a, else_branch=b)
    inputs = [tensor("x", ["n", "n"]), tensor("square", [], onnx.TensorProto.BOOL)]
    model = normalized(net.model(inputs, [tensor("y", None)], 18))
    for value in (model.graph.inputs[0], model.graph.outputs[0]):
        assert len(set(sizes(value))) == 2


@pytest.mark.parametrize("returned", [False, True])
def test_a_hidden_node_keeps_its_inferred_shape(returned: bool) -> None:
    net = Net()
    product = net.op("MatMul", "x", net.matrix(4, 6))
    needless(net, product)
    original = net.model([tensor("x", ["n", 4])], [tensor("y", None)], 18)
    (original.graph.output if returned else original.graph.value_info).append(
        tensor(product, [9, 6])
    )
    model = normalized(original)
    model.graph[0].domain, model.graph[0].op_type = KEPT_DOMAIN, "Kept"
    model.opset_imports[KEPT_DOMAIN] = 1
    refresh(model)
    assert sizes(model.graph.outputs[0]) == ["n", 6]
    for transform in STAGED.values():
        transform(model, {})
        assert sizes(model.graph.outputs[0]) == ["n", 6]


@pytest.mark.parametrize(
    ("op_type", "weights", "attributes"),
    [
        ("Attention", [(8, 24), (24,)], {"num_heads": 2}),
        ("Attention", [(8, 20), (20,)], {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 12]}),
        ("MultiHeadAttention", [(2, 5, 8), (2, 5, 6)], {"num_heads": 2}),
        ("FusedMatMul", [(8, 5)], {"alpha": 0.5}),
        ("FusedConv", [(4, 3, 3)], {"activation": "Relu", "strides": [2]}),
    ],
)
def test_shapes_of_the_runtimes_operators(op_type: str, weights: Any, attributes: Any) -> None:
    net = Net()
    net.op(
        op_type,
        "x",
        *(net.const(net.normal(*w)) for w in weights),
        out="y",
        domain=MS,
        **attributes,
    )
    original = net.model([tensor("x", [2, 3, 8])], [tensor("y", None)], 18, [MS])
    ((y,),) = run(original.SerializeToString(), [{"x": net.normal(2, 3, 8)}])
    assert sizes(normalized(original).graph.outputs[0]) == list(y.shape)


def test_a_hidden_node_keeps_its_shape_through_the_runtimes_fusions() -> None:
    model = normalized(bert_layer())
    first = next(node for node in model.graph if node.op_type == "Relu")
    before = first.outputs[0].name, sizes(first.outputs[0])
    first.domain, first.op_type = KEPT_DOMAIN, "Kept"
    model.opset_imports[KEPT_DOMAIN] = 1
    assert STAGED["transformer"](model, EVERY_FUSION).sites
    (kept,) = (node.outputs[0] for node in model.graph if node.domain == KEPT_DOMAIN)
    assert (kept.name, sizes(kept)) == before
