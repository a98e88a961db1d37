"""The profiler cannot time a layer of a few microseconds."""

import math

import pytest

from autotune.builder.processes import open_processes
from autotune.kernels import study_calibration
from autotune.kernels.timer import KernelTimer
from autotune.space.catalog import read_catalog
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.study.prepare.probes import probe
from autotune.targets.target import Target
from tests.nets import wide_cnn
from tests.support import evaluator_of, save


@pytest.mark.slow
@pytest.mark.parametrize("too_short", [0, math.inf])
def test_only_short_layers_take_the_time_that_they_have_alone(too_short, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(study_calibration, "_TOO_SHORT", too_short)
    time, alone = KernelTimer.time, {}

    def recorded(timer, case, kernel, variant):
        timing = alone[case.label, f"{kernel} {variant}"] = time(timer, case, kernel, variant)
        return timing

    monkeypatch.setattr(KernelTimer, "time", recorded)
    spec = Spec.parse({"model": save(wide_cnn(), tmp_path), "threads": 1, "space": "kernels"})
    with open_processes(Target.of(spec)) as processes:
        evaluator = evaluator_of(processes, spec)
        probed = probe(evaluator.builds, spec, read_catalog("cpu", spec.space), ())
        known = evaluator, probed.space, probed.shares, Recipe()
        layers = study_calibration.KernelCalibrator(*known).run().layers
    assert layers
    assert bool(alone) == bool(too_short)
    for (label, choice), timing in alone.items():
        assert timing.failure or layers[label][choice] == timing.speedup
