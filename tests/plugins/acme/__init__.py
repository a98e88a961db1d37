"""A plugin with a part of every kind. The tests install a copy of this package."""

import statistics
from pathlib import Path

import optuna

from autotune.plugins import Kernel, Objective, Plugin, Rewrite, Sampler, Target

HERE = Path(__file__).parent


def slow_runs(side):
    return 1e6 * (statistics.fmean(side.seconds) + statistics.pstdev(side.seconds))


class LastChoice(optuna.samplers.RandomSampler):
    """Gives every knob its last value."""

    def sample_independent(self, study, trial, name, distribution):
        return distribution.choices[-1] if hasattr(distribution, "choices") else distribution.high


plugin = Plugin(
    parts=(
        Rewrite("unroll", "acme.graph:unroll", assumes="The Acme rewrite assumes fair weather."),
        Kernel("halves", "acme.graph"),
        Target("acme_cpu", HERE / "target.toml"),
        Objective("steady", slow_runs, "the mean time plus its deviation", "steadier", unit="us"),
        Sampler("last", LastChoice),
    ),
    knobs=HERE / "knobs.toml",
)
