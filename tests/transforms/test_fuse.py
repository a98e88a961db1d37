from __future__ import annotations

import numpy as np
import onnx
import pytest

from autotune.transforms.registry import TRANSFORMS
from tests.cases import CASES
from tests.nets import INT64, ROWS, WIDTH, Net, image, tensor
from tests.transforms.graph_checks import (
    assert_normal_form,
    assert_same_outputs,
    normalized,
    serialized,
)

EVERY_FUSION = dict.fromkeys(("attention", "embedding", "skip_layer_norm", "gelu"), True)
FEEDS = [{"x": Net(seed=1).normal(ROWS, WIDTH)}]


def bert_layer() -> onnx.ModelProto:
    net = Net()

    def norm(x: str, out: str = "") -> str:
        weights = net.const(net.normal(WIDTH)), net.const(net.normal(WIDTH))
        return net.op("LayerNormalization", x, *weights, out=out)

    def project(x: str, perm: list[int]) -> str:
        return net.op(
            "Transpose", net.op("Reshape", net.dense(x), net.ints(0, 0, 4, 32)), perm=perm
        )

    mask = net.op("Unsqueeze", net.op("Unsqueeze", "mask", net.ints(1)), net.ints(2))
    mask = net.op("Mul", net.op("Sub", net.const(1), net.op("Cast", mask, to=1)), net.const(-1e4))
    x = norm(net.op("Add", "x", net.op("Relu", "x")))
    scores = net.op("MatMul", project(x, [0, 2, 1, 3]), project(x, [0, 2, 3, 1]))
    scores = net.op("Add", net.op("Div", scores, net.const(32**0.5)), mask)
    mixed = net.op("MatMul", net.op("Softmax", scores, axis=3), project(x, [0, 2, 1, 3]))
    mixed = net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1, 3]), net.ints(0, 0, WIDTH))
    norm(net.op("Add", net.dense(mixed), x), out="y")
    shape = ["batch", "length", WIDTH]
    return net.model([tensor("x", shape), tensor("mask", shape[:2], INT64)], [tensor("y", shape)])


def test_attention_is_fused_and_right_for_any_mask() -> None:
    original = bert_layer()
    model = normalized(original)
    outcome = TRANSFORMS["transformer"](model, EVERY_FUSION)
    assert set(outcome.by_setting) == {"attention", "skip_layer_norm"}
    assert "com.microsoft" in model.opset_imports
    assert_normal_form(original, model)
    feed = {"x": Net().normal(2, 4, WIDTH), "mask": np.array([[1, 1, 1, 0], [0, 1, 0, 1]])}
    assert_same_outputs(original, model, [feed])


@pytest.mark.parametrize(
    ("name", "case", "settings", "reason"),
    [
        ("transformer", "unmatched_attention", {"attention": True}, "no pattern"),
        ("transformer", "unmatched_attention", {}, "none of the operators"),
        ("freeze_weights", "unnamed_nodes", {}, "no weight"),
        ("onnxscript", "depthwise_cnn", {}, "no node"),
    ],
)
def test_declining_leaves_the_model(name: str, case: str, settings: dict, reason: str) -> None:
    model = normalized(CASES[case]().model)
    before = serialized(model)
    outcome = TRANSFORMS[name](model, settings)
    assert reason in outcome.declined and not outcome.sites
    assert serialized(model) == before


def test_frozen_weights_leave_the_inputs() -> None:
    original = CASES["initializers_as_inputs"]().model
    model = normalized(original)
    assert TRANSFORMS["freeze_weights"](model, {}).sites
    assert [value.name for value in model.graph.inputs] == ["x"]
    assert_same_outputs(original, model, FEEDS)


def test_onnxscript_keeps_site_names_and_shared_tensors() -> None:
    net = Net()
    statistics = [net.const(net.rng.uniform(0.5, 2, 8)) for _ in range(4)]
    net.op("BatchNormalization", net.conv("x", 3, 8), *statistics, out="y")
    original = net.model([image("x")], [image("y", 8)])
    source = normalized(original)
    before, model = serialized(source), source.clone()
    assert TRANSFORMS["onnxscript"](model, {}).sites
    assert [node.name for node in model.graph] == ["Conv_0"]
    assert serialized(source) == before
    assert_normal_form(original, model)
    assert_same_outputs(original, model, [{"x": net.normal(1, 3, 32, 32)}])
