"""What the stages of a running study share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.builder.processes import Candidate
from autotune.evaluate.evaluator import Bench
from autotune.kernels.study_calibration import KernelCalibration
from autotune.objective.metrics import Reading
from autotune.objective.objective import Objective
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.store.membership import Membership
from autotune.store.store import Store
from autotune.study.announcer import Announcer
from autotune.study.budget import Budget


@dataclass(frozen=True)
class Context:
    """A study that is ready to run trials."""

    spec: Spec
    store: Store
    membership: Membership
    bench: Bench
    objectives: tuple[Objective, ...]
    space: Space
    seeds: KernelCalibration
    budget: Budget
    announcer: Announcer

    def build(self, recipe: Recipe) -> Candidate:
        """Build a recipe of this study's model."""
        return self.bench.processes.build(self.bench.model, recipe)

    def gains(self, readings: Sequence[Reading]) -> tuple[float, ...]:
        """Give the gain on each objective."""
        return tuple(objective.gain(readings) for objective in self.objectives)
