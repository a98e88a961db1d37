"""What a study optimizes, and when a gain counts as a win."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.documents import shipped
from autotune.errors import unknown_name
from autotune.measure.criteria import check_criterion
from autotune.measure.stats import Interval, jackknife
from autotune.objective.from_plugins import plugin_presets
from autotune.objective.metrics import (
    BY_TOTAL,
    Amounts,
    Reading,
    combined_gain,
    merged,
    overall,
    pooled,
)
from autotune.spec import Spec

# The low end of the confirmed interval must be above this. Two figures closer than this tie.
MIN_GAIN = 1.02
# A confirmation is looked at after each pair of processes. Each look may err by this chance on
# either side, so that the intervals of all looks hold at once, 95 times in 100.
_TAILS = {3: 0.001, 4: 0.003, 5: 0.003, 6: 0.006} | dict.fromkeys(range(7, 12), 0.004) | {12: 0.008}
MIN_PROCESS_PAIRS, MAX_PROCESS_PAIRS = min(_TAILS), max(_TAILS)
USUAL_PROCESS_PAIRS = 6
# Before the usual number of pairs, a win is settled only if its interval is as narrow as this.
_PRECISE = 1.07


@dataclass(frozen=True)
class Objective:
    """A preset from objectives/ or a plugin, and the criterion that combines the feeds' times."""

    name: str
    criterion: str
    metric: str
    about: str
    better: str
    min_runs: int = 0
    fresh_pairs: int = 0

    @classmethod
    def named(cls, name: str, criterion: str = "sum") -> Objective:
        """Look up a preset."""
        documents = shipped("objectives")
        presets = {key: d["objective"] for key, d in documents.items() if "objective" in d}
        presets |= plugin_presets()
        if name not in presets:
            raise unknown_name("objective", name, presets)
        return cls(name, check_criterion(criterion), **presets[name])

    def gain(self, readings: Sequence[Reading]) -> float:
        """Estimate the gain; above 1 is better."""
        return combined_gain(pooled(self.metric, readings), self.criterion)

    def interval(self, readings: Sequence[Reading], tail: float = 0.025) -> Interval:
        """Bound the gain after a number of pairs of processes that was fixed beforehand."""
        return jackknife(self.gain(readings), self._without_each(readings), tail)

    def confirmed(self, readings: Sequence[Reading]) -> Interval:
        """Bound the gain in a confirmation, which may have stopped at any look."""
        return jackknife(self.gain(readings), self._without_each(readings), _TAILS[len(readings)])

    def _without_each(self, readings: Sequence[Reading]) -> list[float]:
        return [self.gain([*readings[:i], *readings[i + 1 :]]) for i in range(len(readings))]

    def amounts(self, readings: Sequence[Reading]) -> tuple[Amounts, ...]:
        """Give both sides' amounts, from which the gain follows."""
        strata = pooled(self.metric, readings)
        return merged(strata) if self.criterion in BY_TOTAL else tuple(strata)

    def won(self, readings: Sequence[Reading]) -> bool:
        """Tell whether a confirmation proves a gain."""
        return self.confirmed(readings).low > MIN_GAIN


def objectives_of(spec: Spec) -> tuple[Objective, ...]:
    """Return a study's objectives, in the order in which they count."""
    return tuple(Objective.named(name, spec.criterion) for name in spec.objective)


def first_won(objectives: Sequence[Objective], readings: Sequence[Reading]) -> Objective | None:
    """Return the objective that a confirmation wins on, if it gives up none before that one."""
    for objective in objectives:
        if objective.won(readings):
            return objective
        if objective.gain(readings) < 1 / MIN_GAIN:
            break
    return None


def settled(
    objectives: Sequence[Objective], readings: Sequence[Reading], *, quick: bool = False
) -> bool:
    """Tell whether a confirmation can stop: it has won, or more readings would hardly help.

    A `quick` one does not go on to narrow the interval of a win.
    """
    if not MIN_PROCESS_PAIRS < len(readings) < MAX_PROCESS_PAIRS:
        return len(readings) >= MAX_PROCESS_PAIRS
    usual = len(readings) >= USUAL_PROCESS_PAIRS
    if won := first_won(objectives, readings):
        return usual or quick or won.gain(readings) < _PRECISE * won.confirmed(readings).low
    bounds = (objective.interval(readings) for objective in objectives)
    return all((each.estimate if usual else each.high) <= MIN_GAIN for each in bounds)


def slower_feeds(amounts: Sequence[Amounts]) -> str:
    """Say in a sentence which feeds take longer with the candidate, if only some of them do."""
    lost = [each for each in amounts if each.candidate > each.baseline * MIN_GAIN]
    if not lost or len(lost) == len(amounts):
        return ""
    mean, total = overall(lost), overall(amounts).feeds
    ratio = mean.baseline / mean.candidate
    return f" It is slower on {mean.feeds} of the {total} feeds ({ratio:.2f}x on those)."
