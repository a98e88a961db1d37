"""The stop rules of a search."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

from autotune.evaluate.protocol import Evaluator
from autotune.measure.child import ChildError
from autotune.report.schema import StopReason
from autotune.store.records import Trial
from autotune.study.context import Study

# A new best trial by less than this is no progress, as far as --patience goes.
_PROGRESS = 1.01
# Our sampler sweeps all combinations once it has nothing better to propose. A search with no other
# limit on its trials ends after so many of those without progress.
_SWEPT = 30
# After so many trials without progress, the best one will probably be the finalist.
_STALLED = 20


class StopRules:
    """Follows one command's trials."""

    def __init__(self, study: Study[Evaluator]) -> None:
        self._study = study
        self._metrics = [objective.metric for objective in study.objectives]
        self._idle = self._swept = 0
        self._durations: list[float] = []
        self._retimed: dict[int, float] = {}

    def took(self, seconds: float) -> None:
        """Note how long a proposal took, be it a trial or a repeat."""
        self._durations.append(seconds)

    def finished(self, trial: Trial, before: Trial | None, now: Trial | None) -> None:
        """Note a trial, with the best ones before and after it."""
        old_gains = before.gains if before else [0] * len(trial.gains)
        gained = any(a > b * _PROGRESS for a, b in zip(trial.gains, old_gains, strict=False))
        self._idle = 0 if gained and now and now.number == trial.number else self._idle + 1
        self._swept = self._swept + (trial.origin == "sweep") if self._idle else 0

    @property
    def stalled(self) -> bool:
        """Whether the best trial has stood for long."""
        return self._idle >= _STALLED

    def has_its_trials(self, trials: Sequence[Trial]) -> bool:
        """Tell whether the study has reached `--trials`."""
        limit = self._study.spec.trials
        return limit is not None and sum(trial.finished for trial in trials) >= limit

    def fired(self, trials: Sequence[Trial], best: Trial | None) -> list[StopReason]:
        """Name the rules that say to stop."""
        spec, conditions = self._study.spec, self._study.conditions
        # A trial that is cut short is time wasted.
        spent = self._study.clock.remaining() <= median(self._durations or [0])
        winnable = any(map(conditions.measures, self._metrics))
        converged = not spec.trials and len(self._metrics) == 1 and self._swept >= _SWEPT
        fired: dict[StopReason, object] = {
            "goal": not spent and self._reaches_goal(best),
            "trials": self.has_its_trials(trials),
            "patience": self._idle >= spec.patience if spec.patience else converged,
            "budget": spent,
            "untimed": not (winnable or spec.trials or conditions.baseline.unfit),
        }
        return [reason for reason, holds in fired.items() if holds]

    def _reaches_goal(self, best: Trial | None) -> bool:
        study, goal, baseline = self._study, self._study.spec.goal, self._study.conditions.baseline
        if self._metrics[0] == "offload" and (goal or len(self._metrics) == 1):
            placed = [best.result.placement] if best else []
            placed += [] if baseline.unfit else [baseline.placement]
            return any(each and each.offload >= (goal or 1) for each in placed)
        if self._metrics == ["compile"] and baseline.unfit:
            return best is not None  # A gain over a baseline that does not compile means nothing.
        if best is None or goal is None or best.gain < goal:
            return False
        if best.number not in self._retimed:
            try:
                readings = study.evaluator.time(best.recipe)
                self._retimed[best.number] = study.gains(readings)[0]
            except ChildError:
                self._retimed[best.number] = 0
        return self._retimed[best.number] >= goal
