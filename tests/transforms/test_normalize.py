from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from autotune.transforms.graph.normalize import OPSET, NormalizeError, normalize
from autotune.transforms.graph.proved import sizes
from tests.cases import CASES, write
from tests.nets import Net, tensor
from tests.transforms.graph_checks import (
    assert_normal_form,
    assert_same_outputs,
    normalized,
    operators,
)

# These do not load as they are, or disagree with themselves.
NO_REFERENCE = ("duplicate_node_names", "opset_too_new", "random_noise")


# onnx-ir cannot load a model with a map type.
@pytest.mark.parametrize("name", [name for name in CASES if name != "zipmap_classifier"])
def test_cases_keep_their_outputs(name: str, capfd: pytest.CaptureFixture[str]) -> None:
    case = CASES[name]()
    model = normalized(case.model)
    assert capfd.readouterr() == ("", "")
    assert model.opset_imports[""] >= OPSET
    assert not model.functions
    assert_normal_form(case.model, model)
    rng, feeds = np.random.default_rng(0), list(case.feeds)
    if name == "sequence_io":
        feeds = [{"parts": [rng.standard_normal((8, 128), np.float32)] * 2}]
    elif not feeds:
        x = model.graph.inputs[0]
        feeds = [{"x": rng.standard_normal(x.shape.numpy()).astype(x.dtype.numpy())}]
    if name not in NO_REFERENCE:
        assert_same_outputs(case.model, model, feeds, limit=1e-6)


def test_external_weights_stay_on_disk(tmp_path: Path) -> None:
    write(CASES["external_data"](), tmp_path)
    model = ir.load(tmp_path / "model.onnx")
    normalize(model)
    large = [v.const_value for v in model.graph.initializers.values() if v.const_value.size > 1000]
    assert large and all(isinstance(weight, ir.ExternalTensor) for weight in large)


def test_free_axes_survive_a_computed_reshape() -> None:
    net = Net()
    batch = net.op("Slice", net.op("Cast", net.op("Shape", "x"), to=6), net.ints(0), net.ints(1))
    target = net.op("Concat", batch, net.const([4, -1], np.int32), axis=0)
    net.op("Relu", net.op("Reshape", "x", net.op("Cast", target, to=7)), out="y")
    model = normalized(net.model([tensor("x", ["n", 24])], [tensor("y", [None, None, None])]))
    assert sizes(model.graph[-1].inputs[0]) == ["n", 4, 6]


def test_anonymous_axes_are_not_taken_for_equal() -> None:
    net = Net()
    net.op("Relu", net.op("Relu", "x"), out="y")
    model = normalized(net.model([tensor("x", ["?", "?"])], [tensor("y", ["?", "?"])]))
    assert len(set(sizes(model.graph[0].outputs[0]))) == 2


def test_computed_weights_become_constants() -> None:
    net = Net()
    weight = net.op("Transpose", net.op("Mul", net.matrix(4, 6), net.const(2)))
    net.op("MatMul", "x", weight, out="y")
    original = net.model([tensor("x", ["n", 6])], [tensor("y", ["n", 4])])
    model = normalized(original)
    assert operators(model) == ["MatMul"]
    assert_same_outputs(original, model, [{"x": net.normal(3, 6)}])


def test_an_opset_that_cannot_be_converted_is_reported() -> None:
    net = Net()
    net.op("MeanVarianceNormalization", "x", out="y")
    model: onnx.ModelProto = net.model([tensor("x", [1])], [tensor("y", [1])], opset=8)
    with pytest.raises(NormalizeError, match="attributes that later ones lack"):
        normalized(model)
