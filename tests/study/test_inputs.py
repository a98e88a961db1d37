"""The inputs of a study that is resumed."""

from dataclasses import replace

import numpy as np

from autotune.builder.processes import open_processes
from autotune.model.gather import load_feeds
from autotune.spec import Spec
from autotune.study.prepare.baseline import read_inputs
from autotune.targets.target import Target
from tests.support import one_hot_model, save


def test_a_study_that_took_its_feeds_at_a_fixed_stride_keeps_them(tmp_path):
    np.save(tmp_path / "d.npy", np.random.default_rng(0).integers(0, 99, (600, 64)))
    spec = Spec.parse({"model": save(one_hot_model(99), tmp_path), "dataset": tmp_path / "d.npy"})
    with open_processes(Target.named("cpu", {}, 1)) as processes:
        builds, new = read_inputs(processes, spec, None)
        old = replace(new, feeds=load_feeds(spec, builds.model, strided=True).sha256)
        assert old != new
        assert [read_inputs(processes, spec, each)[1] for each in (old, new)] == [old, new]
