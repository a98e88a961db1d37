"""Scoring candidates with the user's evaluator, which runs in a worker of its own."""

from __future__ import annotations

import time
from pathlib import Path

from autotune.builder.cache import Candidate
from autotune.builder.processes import Processes
from autotune.errors import InputError
from autotune.measure.child import ChildError
from autotune.objective.task import Task

_LIMIT_FACTOR = 10


class Scorer:
    """Holds the baseline's score, which must exist before any trial runs."""

    def __init__(self, processes: Processes, task: Task, baseline: Candidate, folder: Path) -> None:
        self._processes = processes
        self._task = task
        self._folder = folder
        self.seconds = 0.0
        start = time.monotonic()
        try:
            self.baseline = self._score(baseline)
        except ChildError as error:
            raise InputError(
                f"The evaluator {task.file.name}:{task.function} fails on the baseline: {error}"
            ) from None
        self.seconds = time.monotonic() - start
        self.allowed = task.allowed(self.baseline)

    def score(self, candidate: Candidate) -> tuple[float, float]:
        """Return a candidate's score, and its drop from the baseline's."""
        score = self._score(candidate)
        return score, self._task.drop(self.baseline, score)

    def _score(self, candidate: Candidate) -> float:
        # Apart from the timed process, where the evaluator's imports and threads would count.
        with self._processes.worker(
            self._processes.clock.timeout + _LIMIT_FACTOR * self.seconds
        ) as worker:
            worker.open(candidate.file, candidate.plan.data())
            return worker.evaluate(self._task.file, self._task.function, self._folder)
