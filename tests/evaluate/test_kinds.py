"""Whatever a model's form, it can be rebuilt and quantized, and a wrong build is seen."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from autotune.builder.cache import Candidate
from autotune.builder.child.build_jobs import Built, build_recipe
from autotune.builder.processes import open_processes
from autotune.model.facts import ModelFile
from autotune.space.recipe import Recipe
from autotune.study.study_file import make_spec
from autotune.targets.target import Target
from autotune.transforms.graph.noise import hold_noise
from tests.kinds import KINDS
from tests.nets import Net, rows, tensor
from tests.support import evaluator_of, save

EXACT = Recipe(transforms={name: {} for name in ("onnxscript", "simplify", "fold_affine")})
LOSSY = Recipe(transforms={"quantize": {"mode": "weight_only", "min_size": 0}}, lossy=True)


@pytest.fixture(scope="module")
def processes():
    with open_processes(Target.named("cpu", {}, 1)) as shared:
        yield shared


def evaluating(processes, path):
    return evaluator_of(processes, make_spec(path, {"quality": "close"}), path.parent)


def checked(evaluator, recipe, built):
    return evaluator.check(Candidate(recipe, built, evaluator.builds.original().plan))


@pytest.mark.parametrize("name", KINDS)
def test_kind(processes, tmp_path, name):
    evaluator = evaluating(processes, KINDS[name](tmp_path))
    assert (evaluator.conditions.baseline.fault, evaluator.conditions.random_outputs) == ("", ())
    exact = checked(
        evaluator,
        EXACT,
        processes.run(build_recipe, evaluator.builds.model, EXACT, tmp_path / "exact.onnx"),
    )
    assert exact.status == "measured" and exact.errors.error < 1e-5 and exact.errors.values

    ranges = evaluator.builds.ranges_of(LOSSY)
    built = processes.run(
        build_recipe, evaluator.builds.model, LOSSY, tmp_path / "lossy.onnx", ranges
    )
    assert built.changes["quantize"] and not built.file.weights
    assert 0 < checked(evaluator, LOSSY, built).errors.error < 0.05


def noisy(folder, gain=1.0, draws=2):
    net = Net()
    noises = [net.op("RandomNormalLike", "x") for _ in range(draws)]
    net.op("Sum", net.op("Mul", net.mlp("x"), net.const(gain)), noises[0], noises[-1], out="y")
    return save(net.model([rows("x")], [rows("y")]), folder)


@pytest.mark.parametrize(
    ("change", "reason"), [({"gain": 1.5}, "is over"), ({"draws": 1}, "1 random nodes")]
)
def test_noise_hides_no_error(processes, tmp_path, change, reason):
    evaluator = evaluating(processes, noisy(tmp_path / "original"))
    result = checked(evaluator, EXACT, Built(ModelFile.read(noisy(tmp_path / "other", **change))))
    assert result.status == "rejected" and reason in result.reason


def test_noise_that_seldom_shows_is_held_too(processes, tmp_path):
    net = Net()
    seldom = net.op("Less", net.op("RandomUniform", shape=[1]), net.const(0.01))
    net.op("Where", seldom, "x", net.mlp("x"), out="y")
    assert evaluating(
        processes, save(net.model([rows("x")], [rows("y")]), tmp_path)
    ).conditions.noise_held


def test_noise_that_cannot_be_held_is_named(processes, tmp_path):
    net = Net()
    net.op("Multinomial", net.mlp("x", out="logits"), out="token")
    outputs = [rows("logits"), tensor("token", [32, 1], onnx.TensorProto.INT32)]
    evaluator = evaluating(processes, save(net.model([rows("x")], outputs), tmp_path))
    assert evaluator.conditions.random_outputs == ("token",)
    assert evaluator.conditions.baseline.errors.values == 4 * np.prod([32, 128])


def test_noise_is_held_for_an_empty_input():
    net = Net()
    net.op("RandomNormalLike", "x", out="y")
    model = ir.from_proto(net.model([tensor("x", [1, "n"])], [tensor("y", [1, "n"])]))
    assert hold_noise(model) == 1
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    assert session.run(None, {"x": np.zeros((1, 0), np.float32)})[0].shape == (1, 0)
