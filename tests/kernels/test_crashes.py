"""A worker that crashes says nothing about a kernel."""

import psutil
import pytest

from autotune.builder.processes import open_processes
from autotune.kernels.cache import Cache, Host, Profile
from autotune.kernels.ladders import measure_crossover
from autotune.kernels.study_calibration import KernelCalibrator
from autotune.kernels.timer import KernelTimer
from autotune.measure.client import WorkerClient
from autotune.space.catalog import read_catalog
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.study.prepare.probes import probe
from autotune.targets.target import Target
from tests.nets import wide_cnn
from tests.support import evaluator_of, save

KERNEL = "toom_cook"


@pytest.mark.slow
def test_a_crash_is_not_cached_and_a_stored_zero_is_measured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
    spec = Spec.parse({"model": save(wide_cnn(), tmp_path), "threads": 1, "space": "kernels"})
    block = WorkerClient.block

    def killed(worker, *arguments):
        if worker.alive:
            psutil.Process(worker._child._process.pid).kill()
        return block(worker, *arguments)

    with open_processes(Target.of(spec)) as processes:
        host, evaluator = (
            Host.here(processes.target, processes.runtime),
            evaluator_of(processes, spec),
        )
        probed = probe(evaluator.builds, spec, read_catalog("cpu", spec.space), ())

        def stored_after_a_study():
            KernelCalibrator(evaluator, probed.space, probed.shares, Recipe()).run()
            return Cache().read().profile(KERNEL, host).sites

        with monkeypatch.context() as patch:
            patch.setattr(WorkerClient, "block", killed)
            assert stored_after_a_study() == {}
            with KernelTimer(processes, 1) as timer:
                assert not measure_crossover(timer, "pointwise_matmul", host).calibrated
        site = probed.space.sites[KERNEL][0]
        label, variant = site.case.label, site.variants[0]
        Cache().update([Profile(KERNEL, host, sites={label: {variant: 0}})])
        assert stored_after_a_study()[label][variant] > 0
