"""Statistics over recorded times. Pure functions: none of them reads a clock."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.measure.paired import Pair


@dataclass(frozen=True)
class Interval:
    """A ratio with its 95% confidence interval."""

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        if f"{self.low:.3f}" == f"{self.high:.3f}":
            return f"{self.estimate:.2f}x"
        return f"{self.estimate:.2f}x (95% interval {self.low:.2f}x to {self.high:.2f}x)"


NO_CHANGE = Interval(1.0, 1.0, 1.0)


def pair_ratio(pair: Pair) -> float:
    """Return how many times faster the candidate's block was."""
    return statistics.median(pair.baseline) / statistics.median(pair.candidate)


def typical_ratio(ratios: Sequence[float]) -> float:
    """Return the geometric mean of the middle half, which ignores pairs that load split."""
    cut = (len(ratios) + 1) // 4
    return statistics.geometric_mean(sorted(ratios)[cut : len(ratios) - cut])


def jackknife(estimate: float, without_each: Sequence[float], tail: float = 0.025) -> Interval:
    """Bound a ratio, given what it comes to with each independent observation left out.

    For a geometric mean this is the t-interval on the logs, with the chance `tail` beyond each end.
    """
    from scipy.special import stdtrit  # A fraction of the import time of scipy.stats.

    count = len(without_each)
    error = statistics.pstdev(map(math.log, without_each)) * math.sqrt(count - 1)
    margin = math.exp(stdtrit(count - 1, 1 - tail) * error)
    return Interval(estimate, estimate / margin, estimate * margin)
