"""Beyond its inputs' bounds a model rounds nothing, and within them it rounds as usual."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from autotune.builder.processes import open_processes
from autotune.model.stress import input_bounds, stress_inputs
from autotune.native.compiler import write_library
from autotune.native.source import only_for
from autotune.spec import Spec
from autotune.targets.target import Target
from autotune.transforms.native.centering import set_centering
from autotune.transforms.native.stage import join, schedules_of
from tests.native import layers
from tests.native.layers import (
    HERE,
    MACHINE,
    error,
    lowered,
    random_centering,
    random_net,
    random_schedule,
    session,
)
from tests.native.sequences import separable
from tests.support import evaluator_of, save, save_feeds

pytestmark = layers.needs_kernels
BOUND = 50.0


@pytest.mark.parametrize("joins", [False, True])
def test_one_large_input_puts_every_layer_in_float_for_that_run(joins, tmp_path):
    net = random_net([separable, layers.matmul, layers.toom_cook, layers.attention], 3, seed=0)
    found, formats = lowered(net.proto())[1].layers, ["int16", "w16", "int8"]
    sites = {s: str(random_schedule(net, x, MACHINE.isa.widest, formats)) for s, x in found.items()}
    # The guarded input has an output of its own, so the others' values can stay the same.
    net.outputs.append(net.op("Neg", switch := net.input(net.axis(), 3)))

    def built(bounds):
        model, outcome = lowered(net.proto(), sites=sites, minimum_elements=1)
        rng = np.random.default_rng(0)
        set_centering(model, found, {s: random_centering(rng, each) for s, each in found.items()})
        outcome = join(model, outcome, HERE | {"join": joins, "bounds": bounds})
        source = only_for(outcome.source, schedules_of(model))
        return model, session(model, write_library(source, outcome.machine, tmp_path), 2)

    (model, guarded), (_, plain) = built({switch: BOUND}), built({})
    feed = net.feed()
    exact = session(net.proto(), optimize=False).run(None, feed)[:-1]
    rounded = plain.run(None, feed)[:-1]
    assert max(map(error, rounded, exact)) > 1e-3
    assert max(map(error, session(model).run(None, feed), exact)) < 2e-5

    def outputs(values):
        given = np.array(values, np.float32).reshape(-1, 3)
        return guarded.run(None, feed | {switch: given})[:-1]

    within, beyond = [[0, BOUND, -BOUND], []], [[0, 1, -1.01 * BOUND], [np.inf, 0, 0]]
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(outputs, (beyond + within) * 3)]
    for values, got in zip((beyond + within) * 3, results, strict=True):
        wanted, limit = (rounded, 1e-9) if values in within else (exact, 2e-5)
        assert max(map(error, got, wanted)) < limit, values


def test_stress_inputs_of_any_contrast_lie_just_within_the_bounds(tmp_path):
    net = layers.Net(np.random.default_rng(0))
    names = [net.input(2, 16) for _ in range(3)]
    net.outputs.append(net.op("Sum", *names))
    ramp, masked = (
        np.linspace(-1, 0.5, 32, dtype="f").reshape(2, 16),
        np.full((2, 16), -np.inf, "f"),
    )
    given = [dict(zip(names, (k * ramp, 0 * ramp, masked), strict=True)) for k in range(1, 9)]
    spec = Spec(model=save(net.proto(), tmp_path), inputs=save_feeds(given, tmp_path / "in"))
    with open_processes(Target.named("cpu", {}, 1)) as processes:
        builds = evaluator_of(processes, spec).builds
        feeds, ports = builds.feeds, builds.model.inputs
        bound = -2 * min(feed.arrays[names[0]].min() for feed in feeds.search)
        assert input_bounds(feeds, ports) == {names[0]: bound}
        every = (each.make().arrays for each in stress_inputs(feeds, ports, {names[0]: bound}))
        near = [x for each in every if 0.99 < np.abs(x := each[names[0]]).max() / bound < 1]
    contrasts = sorted(np.ptp(x) / bound for x in near)
    assert contrasts[0] < 1e-3 < contrasts[1] < 0.1 < contrasts[2] < 1 < contrasts[3]


def test_a_bound_for_an_input_that_the_model_lacks_is_refused():
    model, outcome = lowered(random_net([layers.matmul], 1, seed=0).proto())
    with pytest.raises(ValueError, match="bound for 'gone'"):
        join(model, outcome, HERE | {"bounds": {"gone": 1}})
