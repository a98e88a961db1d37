"""Sharing out a command's wall time, from measured durations."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.evaluate.protocol import Durations, Evaluator
from autotune.evaluate.records import MAX_GROWTH
from autotune.evaluate.timer import MAX_PROCESS_PAIRS, MIN_PROCESS_PAIRS
from autotune.measure.clock import Clock
from autotune.store.records import Trial

# Probes and kernel calibration together.
PREPARATION_SHARE = 0.25
# Without a ranking of its nodes, a study finds hardly any quantized recipe that is right.
QUANTIZING_PREPARATION_SHARE = 0.35
# A confirmation that is nearly done is worth more than ending on the second.
GRACE_SHARE = 0.05
# Timing the best trials again and ablation, which a result can do without.
_OPTIONAL_SHARE = 0.22
_MARGIN = 1.25
# The smallest confirmation can hardly miss a gain of this size.
_PLAIN_GAIN = 1.3
# Starting a builder for the replay, and writing the files.
_PUBLISH_SECONDS = 3.5


@dataclass(frozen=True)
class FinalTime:
    """The seconds that the stages after the search need for one trial."""

    steps: Durations
    trial: Trial | None

    @classmethod
    def of(cls, evaluator: Evaluator, trial: Trial | None) -> FinalTime:
        """Estimate from what the baseline and the trial took."""
        return cls(evaluator.durations(trial.result if trial else None), trial)

    @property
    def essential(self) -> float:
        """The least that a verdict needs."""
        steps = self.steps
        verdict = steps.build + steps.final_check + MIN_PROCESS_PAIRS * steps.reading
        return _MARGIN * verdict + self._publishing

    def reserve(self, clock: Clock, *, ablates: bool) -> float:
        """Return the seconds to keep back from the search. A larger file is always ablated."""
        assert self.trial is not None
        readings = self.trial.result.readings
        grows = any(each.candidate.size > MAX_GROWTH * each.baseline.size for each in readings)
        ablations = 3 + len(self.trial.recipe.knobs) if ablates else 2 * grows
        optional = ablations * (self.steps.build + 1.3 * self.steps.reading)
        return self.essential + min(optional, _OPTIONAL_SHARE * clock.budget)

    def process_pairs(self, clock: Clock) -> int:
        """Fix the size of a confirmation, before any of it is measured."""
        if self.trial and self.trial.gain > _PLAIN_GAIN:
            return MIN_PROCESS_PAIRS
        affordable = int((clock.left - self._publishing) / (_MARGIN * self.steps.reading))
        return max(MIN_PROCESS_PAIRS, min(MAX_PROCESS_PAIRS, affordable))

    @property
    def _publishing(self) -> float:
        """What the replay and the report's profiles take."""
        return _PUBLISH_SECONDS + self.steps.build + self.steps.reading
