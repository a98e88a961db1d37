"""Scoring candidates with the user's evaluator, which runs in a worker of its own."""

from __future__ import annotations

import time
from pathlib import Path

from autotune.builder.cache import Candidate
from autotune.builder.processes import Processes
from autotune.errors import InputError
from autotune.measure.child import ChildError
from autotune.objective.task import DROP, Task

_LIMIT_FACTOR = 10


class Scorer:
    """Holds the baseline's score, which must exist before any trial runs."""

    def __init__(
        self,
        processes: Processes,
        task: Task,
        baseline: Candidate,
        reference: Candidate,
        folder: Path,
    ) -> None:
        self._processes = processes
        self._task = task
        self._reference = reference
        self._folder = folder
        self._takes: list[str] = []
        self.seconds = 0.0
        start = time.monotonic()
        try:
            self.baseline = self._score(baseline)
            self.seconds = time.monotonic() - start
            holds_out = "held_out" in self._takes
            self._held_out = self._score(baseline, held_out=True) if holds_out else None
        except ChildError as error:
            raise InputError(
                f"The evaluator {task.file.name}:{task.function} fails on the baseline: {error}"
            ) from None
        self.allowed = task.allowed(self.baseline)

    def score(self, candidate: Candidate) -> tuple[float, float]:
        """Return a candidate's score, and its drop from the baseline's."""
        score = self._score(candidate)
        return score, self._task.drop(self.baseline, score)

    def held_out_failure(self, candidate: Candidate) -> str:
        """Say how a finalist fails on the data that the evaluator holds out, if it does."""
        if (before := self._held_out) is None:
            return ""
        score = self._score(candidate, held_out=True)
        if (drop := self._task.drop(before, score)) <= (allowed := self._task.allowed(before)):
            return ""
        return f"the {DROP} on its held-out data is {drop:.3g}, over {allowed:.3g}"

    def _score(self, candidate: Candidate, *, held_out: bool = False) -> float:
        task, limit = self._task, self._processes.clock.timeout + _LIMIT_FACTOR * self.seconds
        # Apart from the timed process, where the evaluator's imports and threads would count.
        with self._processes.worker(limit) as worker:
            if "reference" in self._takes:
                worker.open(self._reference.file, self._reference.plan.data())
                worker.set_aside()
            worker.open(candidate.file, candidate.plan.data())
            found = worker.evaluate(task.file, task.function, self._folder, held_out=held_out)
        score, self._takes = found
        return self._score(candidate, held_out=held_out) if score is None else score
