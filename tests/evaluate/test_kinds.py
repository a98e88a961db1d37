"""Whatever a model's form, it can be rebuilt and quantized, and a wrong build is seen."""

import numpy as np
import onnx
import pytest

from autotune.builder.child.build_jobs import Built, build_recipe
from autotune.builder.child.model_jobs import read_facts
from autotune.builder.processes import Candidate, Processes
from autotune.builder.ranges import RangeStore
from autotune.evaluate.evaluator import Bench
from autotune.model.facts import ModelFile
from autotune.model.gather import gather_feeds
from autotune.space.recipe import Recipe
from autotune.study.study_file import make_spec
from autotune.targets.target import Target
from tests.kinds import KINDS
from tests.nets import Net, rows, tensor
from tests.support import save

EXACT = Recipe(transforms={name: {} for name in ("onnxscript", "simplify", "fold_affine")})
LOSSY = Recipe(transforms={"quantize": {"mode": "weight_only", "min_size": 0}}, lossy=True)


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with Processes(
        tmp_path_factory.mktemp("lab") / "scratch", Target.named("cpu", {}, 1)
    ) as shared:
        yield shared


def bench_of(processes, path):
    spec = make_spec(path, {"quality": "close"})
    model = processes.run(read_facts, spec.model)
    feeds = gather_feeds(spec, model)
    processes.ranges = RangeStore(path.parent / "ranges", processes.scratch, feeds.calibration)
    with processes.worker() as worker:
        return Bench(processes, worker, spec, model, feeds)


def checked(bench, recipe, built):
    with bench.processes.worker() as worker:
        return bench.check(Candidate(recipe, built, bench.default.plan), worker)


@pytest.mark.parametrize("name", KINDS)
def test_kind(processes, tmp_path, name):
    bench = bench_of(processes, KINDS[name](tmp_path))
    assert (bench.baseline.fault, bench.checker.random_outputs) == ("", ())
    exact = checked(
        bench, EXACT, processes.run(build_recipe, bench.model, EXACT, tmp_path / "exact.onnx")
    )
    assert exact.status == "measured" and exact.errors.error < 1e-5 and exact.errors.values

    ranges = processes.calibrate(bench.model, LOSSY)
    built = processes.run(build_recipe, bench.model, LOSSY, tmp_path / "lossy.onnx", ranges)
    assert built.changes["quantize"] and not built.file.weights
    assert 0 < checked(bench, LOSSY, built).errors.error < 0.05


def noisy(folder, gain=1.0, draws=2):
    net = Net()
    noises = [net.op("RandomNormalLike", "x") for _ in range(draws)]
    net.op("Sum", net.op("Mul", net.mlp("x"), net.const(gain)), noises[0], noises[-1], out="y")
    return save(net.model([rows("x")], [rows("y")]), folder)


@pytest.mark.parametrize(
    ("change", "reason"), [({"gain": 1.5}, "is over"), ({"draws": 1}, "1 random nodes")]
)
def test_noise_hides_no_error(processes, tmp_path, change, reason):
    bench = bench_of(processes, noisy(tmp_path / "original"))
    result = checked(bench, EXACT, Built(ModelFile.read(noisy(tmp_path / "other", **change))))
    assert result.status == "rejected" and reason in result.reason


def test_noise_that_seldom_shows_is_held_too(processes, tmp_path):
    net = Net()
    seldom = net.op("Less", net.op("RandomUniform", shape=[1]), net.const(0.01))
    net.op("Where", seldom, "x", net.mlp("x"), out="y")
    assert bench_of(
        processes, save(net.model([rows("x")], [rows("y")]), tmp_path)
    ).checker.noise_held


def test_noise_that_cannot_be_held_is_named(processes, tmp_path):
    net = Net()
    net.op("Multinomial", net.mlp("x", out="logits"), out="token")
    outputs = [rows("logits"), tensor("token", [32, 1], onnx.TensorProto.INT32)]
    bench = bench_of(processes, save(net.model([rows("x")], outputs), tmp_path))
    assert bench.checker.random_outputs == ("token",)
    assert bench.baseline.errors.values == 4 * np.prod([32, 128])
