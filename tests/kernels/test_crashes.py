"""A worker that crashes says nothing about a kernel."""

import psutil
import pytest

from autotune.builder.processes import open_processes
from autotune.kernels.cache import Cache, Host, Profile
from autotune.kernels.ladders import ladder, measure_crossover
from autotune.kernels.study_calibration import KernelCalibrator
from autotune.kernels.timer import KernelTimer
from autotune.space.catalog import read_catalog
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.targets.target import Target

KERNEL = "pointwise_matmul"


@pytest.mark.slow
def test_a_crash_is_not_cached_and_a_stored_zero_is_measured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
    ready = KernelTimer.ready

    def ready_then_killed(timer):
        ready(timer)
        psutil.Process(timer._workers[1]._child._process.pid).kill()

    with open_processes(Target.of(Spec(model="m.onnx", threads=1))) as processes:
        host, site = Host.here(processes.target, processes.runtime), ladder(processes, KERNEL)[0]
        knobs = tuple(knob for knob in read_catalog("cpu").knobs if knob.name == KERNEL)
        space = Space(knobs, {}, {}, {KERNEL: (site,)})
        Cache().update([Profile(KERNEL, host, {"min_size": 1})])

        def stored_after_a_study():
            KernelCalibrator(processes, space, {site.id: 1.0}, host).run()
            return Cache().read().profile(KERNEL, host).sites

        with monkeypatch.context() as patch:
            patch.setattr(KernelTimer, "ready", ready_then_killed)
            assert stored_after_a_study() == {}
            with KernelTimer(processes, 1) as timer:
                assert not measure_crossover(timer, KERNEL, host).calibrated
        label, variant = site.case.label, site.variants[0]
        Cache().update([Profile(KERNEL, host, sites={label: {variant: 0}})])
        assert stored_after_a_study()[label][variant] > 0
