"""Seven ways to rank alternatives that were each timed on the same several cases."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from statistics import fmean, median

from autotune.errors import InputError, unknown_name


@dataclass(frozen=True)
class Scores:
    """One row's figures. All are None if it lacks a case; speed-ups, if the baseline does."""

    missing: int
    average: float | None = None
    sum: float | None = None
    median: float | None = None
    max_latency: float | None = None
    average_speedup: float | None = None
    median_speedup: float | None = None
    max_speedup: float | None = None

    def figure(self, criterion: str) -> float | None:
        """Return the figure that a criterion ranks by."""
        figure: float | None = getattr(self, criterion.replace("-", "_"))
        return figure


CRITERIA = tuple(field.name.replace("_", "-") for field in fields(Scores)[1:])


@dataclass(frozen=True)
class Analysis:
    """The figures of every row, and the index of the best, if any can be judged."""

    criterion: str
    selected_index: int | None
    values: tuple[Scores, ...]


def check_criterion(criterion: str) -> str:
    """Return a criterion under its proper name."""
    name = criterion.strip().lower().replace("_", "-")
    if name not in CRITERIA:
        raise unknown_name("criterion", criterion, CRITERIA)
    return name


def analyze_latencies(latencies: Sequence[Sequence[float | None]], criterion: str) -> Analysis:
    """Rank the rows of a table of latencies, whose columns are cases.

    The first row is the baseline of the speed-ups, and wins a tie. None is a missing
    measurement, such as a time-out.

    >>> analyze_latencies([[2, 8], [1, 10], [4, 4]], "sum").selected_index
    2
    """
    criterion = check_criterion(criterion)
    widths = {len(row) for row in latencies}
    if len(widths) != 1 or widths == {0}:
        raise InputError("A table of latencies needs rows of one length, with at least one case.")
    for value in (value for row in latencies for value in row):
        if value is not None and not (math.isfinite(value) and value > 0):
            raise InputError(f"A latency is a positive number or None, not {value}.")
    values = tuple(_scores(row, latencies[0]) for row in latencies)
    sign = -1 if criterion.endswith("speedup") else 1
    figures = (scores.figure(criterion) for scores in values)
    ranked = [(sign * figure, index) for index, figure in enumerate(figures) if figure is not None]
    return Analysis(criterion, min(ranked)[1] if ranked else None, values)


def _scores(row: Sequence[float | None], baseline: Sequence[float | None]) -> Scores:
    times, before = ([float(t) for t in each if t is not None] for each in (row, baseline))
    if len(times) < len(row):
        return Scores(len(row) - len(times))
    figures = [fmean(times), sum(times), median(times), max(times)]
    if len(before) == len(row):
        speedups = [old / new for old, new in zip(before, times, strict=True)]
        figures += [fmean(speedups), median(speedups), max(speedups)]
    return Scores(0, *figures)
