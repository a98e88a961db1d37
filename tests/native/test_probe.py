"""The errors by which layers are tuned include those on which a finalist would fail."""

import numpy as np
import pytest

from autotune.builder.child.native_jobs import native_layers
from autotune.builder.processes import open_processes
from autotune.kernels.native_probe import ErrorProbe
from autotune.kernels.native_times import with_choices
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.targets.target import Target
from tests import nets
from tests.later_cases import masked, text_inputs
from tests.native import layers
from tests.native.layers import HERE, Net
from tests.support import evaluator_of, save, save_feeds

pytestmark = layers.needs_kernels


def fragile_when_short():
    """The difference of two products counts for less with the cube of the length."""
    net = Net(np.random.default_rng(0))
    x, w = net.input(net.axis(), 64), net.rng.standard_normal((64, 64)) / 8
    near = w + net.rng.standard_normal(w.shape) / 1e4
    gap = net.op("Sub", *(net.op("MatMul", x, net.const(each)) for each in (w, near)))
    length = net.op("Cast", net.op("Shape", x, end=1), to=1)
    weight = net.op("Div", net.const(100), net.op("Pow", length, net.const(3)))
    net.outputs.append(net.op("Add", x, net.op("Mul", gap, weight)))
    return net


@pytest.mark.parametrize("lossy", [False, True])
def test_a_small_input_that_breaks_the_limit_counts_though_the_feeds_pass(lossy, tmp_path):
    net = fragile_when_short()
    (name,) = net.feed()
    feeds = [{name: net.rng.standard_normal((32, 64), "f")} for _ in range(8)]
    spec = Spec(model=save(net.proto(), tmp_path), inputs=save_feeds(feeds, tmp_path / "in"))
    with open_processes(Target.named("cpu", {}, 1)) as processes, processes.worker() as worker:
        evaluator, base = evaluator_of(processes, spec), Recipe(transforms={"native": HERE})
        found = processes.run(native_layers, evaluator.builds.model.file, base.transforms).layers
        exact, rounded = (
            with_choices(base, found, dict.fromkeys(found, each)) for each in ("float", "int16")
        )
        probe = ErrorProbe(evaluator, worker)
        assert probe.choose_inputs(exact, rounded, lossy=lossy) < 0.1
        assert probe.worst(rounded) > 1 > probe.worst(exact)


def blind_to_offsets(normalizes=False):
    """Each filter sums to 0, so an offset changes nothing but the rounding."""
    net = Net(np.random.default_rng(0))
    w = net.rng.standard_normal((64, 512)) / 8
    x = net.op("MatMul", net.input(256, 64), net.const(w - w.mean(0)))
    if normalizes:
        x = net.op("LayerNormalization", x, net.const(np.ones(512)), epsilon=1e-12)
    net.outputs.append(net.op("MatMul", x, net.const(net.rng.standard_normal((512, 512)) / 23)))
    return net


@pytest.mark.parametrize(("lossy", "normalizes"), [(False, False), (False, True), (True, False)])
def test_large_values_get_a_guard_but_a_faint_signal_still_counts(lossy, normalizes, tmp_path):
    net = blind_to_offsets(normalizes)
    (name,) = net.feed()
    feeds = [{name: net.rng.uniform(-3, 3, (256, 64)).astype("f")} for _ in range(8)]
    spec = Spec(model=save(net.proto(), tmp_path), inputs=save_feeds(feeds, tmp_path / "in"))
    with open_processes(Target.named("cpu", {}, 1)) as processes, processes.worker() as worker:
        evaluator, base = evaluator_of(processes, spec), Recipe(transforms={"native": HERE})
        evaluator.checker.reference.seconds_a_feed = 1e-3
        found = processes.run(native_layers, evaluator.builds.model.file, base.transforms).layers
        exact, rounded = (
            with_choices(base, found, dict.fromkeys(found, each)) for each in ("float", "int16")
        )
        probe = ErrorProbe(evaluator, worker)
        probe.choose_inputs(exact, rounded, lossy=lossy)
        assert probe.bounds == ({} if lossy else {name: pytest.approx(6, rel=1e-3)})
        assert (probe.worst(rounded) > 1) if normalizes else (probe.worst(rounded) < 0.6)

        evaluator.checker.reference.seconds_a_feed = 1e-5
        probe.choose_inputs(exact, rounded, lossy=lossy)
        assert not probe.bounds
        assert (probe.worst(rounded) > 1) != lossy


def test_an_input_that_is_resized_apart_from_its_mask_is_passed_over(tmp_path):
    net = nets.Net()
    rows, _ = masked(net, net.op("Gather", net.const(net.normal(1000, 64)), "ids"), "mask")
    net.op("MatMul", rows, net.matrix(64, 64), out="y")
    model = net.model(text_inputs(""), [nets.tensor("y", ["batch", "length", 64])])
    ones = np.ones((4, 12), np.int64)
    inputs = save_feeds([{"ids": ones * n, "mask": ones} for n in range(8)], tmp_path / "in")
    spec = Spec.parse({"model": save(model, tmp_path), "inputs": inputs, "mask": ["y=mask"]})
    with open_processes(Target.named("cpu", {}, 1)) as processes, processes.worker() as worker:
        evaluator, base = evaluator_of(processes, spec), Recipe(transforms={"native": HERE})
        found = processes.run(native_layers, evaluator.builds.model.file, base.transforms).layers
        exact, rounded = (
            with_choices(base, found, dict.fromkeys(found, each)) for each in ("float", "int16")
        )
        assert 0 < ErrorProbe(evaluator, worker).choose_inputs(exact, rounded, lossy=False) < 1
