"""Run these with the package installed: `make test-example` in autotune's checkout."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import autotune
from autotune.plugins.contracts import RewriteContract

RNG = np.random.default_rng(0)


def example(matrix, rows=("n",)):
    """Give a model of `x @ matrix`, and feeds of three sizes."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [*rows, matrix.shape[-2]])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    weight = numpy_helper.from_array(matrix.astype(np.float32), "w")
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "scale", [x], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    shapes = [
        (*(n if isinstance(r, str) else r for r in rows), matrix.shape[-2]) for n in (1, 2, 5)
    ]
    return model, [{"x": RNG.standard_normal(shape, np.float32)} for shape in shapes]


@pytest.mark.parametrize("name", ["diagonal_matmul"])
class TestRewrite(RewriteContract):
    def matches(self, name):
        for diagonal in ([2.0], [1.0, 0.0, -3.0], RNG.normal(size=64)):
            for rows in ((), ("n",), ("n", "m")):
                yield example(np.diag(diagonal), rows)

    def near_misses(self, name):
        yield example(np.eye(4) + 1e-9 * np.eye(4, k=1))
        yield example(np.eye(4)[::-1])
        yield example(np.eye(4, 6))
        yield example(np.stack([np.eye(4)] * 4))


def test_a_study_finds_the_gain_and_its_bundle_replays(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    model, out = tmp_path / "model.onnx", tmp_path / "study"
    onnx.save(example(np.diag(RNG.normal(size=1024)), rows=(64,))[0], model)

    report = autotune.tune(model, out=out, space="diagonal", threads=1, trials=1)

    assert report.verdict == "improved"
    assert any("diagonal matrix" in caveat for caveat in report.quality.caveats)
    lock = json.loads((out / "bundle" / "repro.lock.json").read_text())
    assert lock["toolchain"]["plugin autotune-diagonal"] == "0.1.0"
    assert autotune.replay(out).same_bytes
