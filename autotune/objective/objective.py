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

    def interval(self, readings: Sequence[Reading]) -> Interval:
        """Bound the gain, taking each pair of processes as one observation."""
        rest = ([*readings[:i], *readings[i + 1 :]] for i in range(len(readings)))
        return jackknife(self.gain(readings), [*map(self.gain, rest)])

    def amounts(self, readings: Sequence[Reading]) -> tuple[Amounts, ...]:
        """Give both sides' amounts, from which the gain follows."""
        strata = pooled(self.metric, readings)
        return merged(strata) if self.criterion in BY_TOTAL else tuple(strata)

    def won(self, readings: Sequence[Reading]) -> bool:
        """Tell whether a confirmation proves a gain."""
        return self.interval(readings).low > MIN_GAIN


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


def slower_feeds(amounts: Sequence[Amounts]) -> str:
    """Say in a sentence which feeds take longer with the candidate, if only some of them do."""
    lost = [each for each in amounts if each.candidate > each.baseline * MIN_GAIN]
    if not lost or len(lost) == len(amounts):
        return ""
    mean, total = overall(lost), overall(amounts).feeds
    ratio = mean.baseline / mean.candidate
    return f" It is slower on {mean.feeds} of the {total} feeds ({ratio:.2f}x on those)."
