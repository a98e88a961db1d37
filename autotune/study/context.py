"""What the stages of a running study share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.kernels.seeding import Seeds
from autotune.objective.metrics import Reading
from autotune.objective.objective import Objective
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.store.crew import Crew
from autotune.store.store import Store
from autotune.study.budget import Budget
from autotune.study.narrator import Narrator
from autotune.trial.bench import Bench
from autotune.trial.lab import Candidate


@dataclass(frozen=True)
class Context:
    """A study that is ready to run trials."""

    spec: Spec
    store: Store
    crew: Crew
    bench: Bench
    objectives: tuple[Objective, ...]
    space: Space
    seeds: Seeds
    budget: Budget
    narrator: Narrator

    def build(self, recipe: Recipe) -> Candidate:
        """Build a recipe of this study's model."""
        return self.bench.lab.build(self.bench.model, recipe)

    def gains(self, readings: Sequence[Reading]) -> tuple[float, ...]:
        """Give the gain on each objective."""
        return tuple(objective.gain(readings) for objective in self.objectives)
