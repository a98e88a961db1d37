"""A worker that crashes says nothing about a kernel."""

import psutil
import pytest

from autotune.kernels.cache import Cache, Host, Profile
from autotune.kernels.ladders import climb, ladder
from autotune.kernels.seeding import Seeder
from autotune.kernels.stopwatch import Stopwatch
from autotune.space.catalog import read_catalog
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.targets.target import Target
from autotune.trial.lab import temporary_lab

KERNEL = "pointwise_matmul"


@pytest.mark.slow
def test_a_crash_is_not_cached_and_a_stored_zero_is_measured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
    ready = Stopwatch.ready

    def ready_then_killed(stopwatch):
        ready(stopwatch)
        psutil.Process(stopwatch._workers[1]._child._process.pid).kill()

    with temporary_lab(Target.of(Spec(model="m.onnx", threads=1))) as lab:
        host, site = Host.here(lab.target, lab.runtime), ladder(lab, KERNEL)[0]
        knobs = tuple(knob for knob in read_catalog("cpu").knobs if knob.name == KERNEL)
        space = Space(knobs, {}, {}, {KERNEL: (site,)})
        Cache().update([Profile(KERNEL, host, {"min_size": 1})])

        def stored_after_a_study():
            Seeder(lab, space, {site.id: 1.0}, host).run()
            return Cache().read().profile(KERNEL, host).sites

        with monkeypatch.context() as patch:
            patch.setattr(Stopwatch, "ready", ready_then_killed)
            assert stored_after_a_study() == {}
            with Stopwatch(lab, 1) as stopwatch:
                assert not climb(stopwatch, KERNEL, host).calibrated
        label, variant = site.case.label, site.variants[0]
        Cache().update([Profile(KERNEL, host, sites={label: {variant: 0}})])
        assert stored_after_a_study()[label][variant] > 0
