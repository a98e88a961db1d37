"""What the search and the final stages share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from autotune.evaluate.protocol import Evaluator
from autotune.evaluate.records import Conditions
from autotune.kernels.study_calibration import KernelCalibration
from autotune.measure.clock import Clock
from autotune.objective.metrics import Reading
from autotune.objective.objective import Objective
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.study.progress import Progress

E_co = TypeVar("E_co", bound=Evaluator, covariant=True)


@dataclass(frozen=True)
class Study(Generic[E_co]):
    """A study that is ready to run trials."""

    spec: Spec
    objectives: tuple[Objective, ...]
    space: Space
    kernels: KernelCalibration
    conditions: Conditions
    evaluator: E_co
    clock: Clock
    progress: Progress

    def gains(self, readings: Sequence[Reading]) -> tuple[float, ...]:
        """Give the gain on each objective."""
        return tuple(objective.gain(readings) for objective in self.objectives)
