"""Gains: how many times better than the baseline a candidate is, from raw measurements."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median, quantiles
from typing import TypeVar

from autotune.measure.criteria import analyze_latencies
from autotune.measure.paired import Pair
from autotune.measure.stats import pair_ratio, typical_ratio
from autotune.model.feeds import FIRST_STEP
from autotune.objective.from_plugins import plugin_figure

OFFLOAD_FLOOR = 0.01
# Strata whose times are within this factor are shown as one.
_ALIKE = 1.35
Stratified = TypeVar("Stratified", Pair, "Amounts")


@dataclass(frozen=True)
class Footprint:
    """What one side took apart from its runs.

    That is bytes on disk and in memory, seconds to start and to compile, and the share of its
    arithmetic that was on the target. `in_flight` feeds are served at once, by batch and streams.
    """

    size: int = 1
    memory: int = 1
    startup: float = 1.0
    compile: float = 1.0
    offload: float = 1.0
    in_flight: int = 1


@dataclass(frozen=True)
class Reading:
    """What one pair of processes measured. `bursts` hold seconds a feed under full load."""

    pairs: tuple[Pair, ...]
    baseline: Footprint = Footprint()
    candidate: Footprint = Footprint()
    bursts: tuple[Pair, ...] = ()

    def scaled(self, gain: float) -> Reading:
        """Restate a reading against a model with this gain as one against the baseline."""
        times = (tuple(round(gain * t, 9) for t in pair.baseline) for pair in self.pairs)
        pairs = (replace(pair, baseline=own) for pair, own in zip(self.pairs, times, strict=True))
        return replace(self, pairs=tuple(pairs))


@dataclass(frozen=True)
class Amounts:
    """A metric of both sides, in bytes or seconds.

    A time is the mean over a `stratum` of some `feeds`, whose typical shape is `shape`.
    """

    shape: str
    baseline: float
    candidate: float
    feeds: int = 1
    stratum: int = 0

    @property
    def first_step(self) -> bool:
        """Whether its feeds begin a sequence."""
        return self.shape.startswith(FIRST_STEP)


def _by_stratum(items: Iterable[Stratified]) -> list[list[Stratified]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.stratum, item.shape].append(item)
    return list(groups.values())


def _amounts(like: Pair | Amounts, baseline: float, candidate: float) -> Amounts:
    return Amounts(like.shape, baseline, candidate, like.feeds, like.stratum)


def _medians(pairs: Sequence[Pair]) -> list[Amounts]:
    """The candidate's time follows from the paired ratio, in which load has cancelled."""
    amounts = []
    for own in _by_stratum(pairs):
        seconds = median(median(pair.baseline) for pair in own)
        amounts.append(_amounts(own[0], seconds, seconds / typical_ratio([*map(pair_ratio, own)])))
    return amounts


def _tails(pairs: Sequence[Pair]) -> list[Amounts]:
    def p95(blocks: Sequence[Sequence[float]]) -> float:
        return quantiles([t for block in blocks for t in block], n=20, method="inclusive")[-1]

    return [
        _amounts(own[0], p95([p.baseline for p in own]), p95([p.candidate for p in own]))
        for own in _by_stratum(pairs)
    ]


def _of_plugin(metric: str, reading: Reading) -> list[Amounts]:
    return [
        _amounts(
            own[0],
            plugin_figure(metric, (pair.baseline for pair in own), reading.baseline),
            plugin_figure(metric, (pair.candidate for pair in own), reading.candidate),
        )
        for own in _by_stratum(reading.pairs)
    ]


def left_over(offload: float) -> float:
    """Give the share left on the CPU, with a floor that keeps a full offload's gain finite."""
    return 1 - offload + OFFLOAD_FLOOR


# Less is better in every one of them.
METRICS: dict[str, Callable[[Reading], list[Amounts]]] = {
    "latency": lambda r: _medians(r.pairs),
    "tail": lambda r: _tails(r.pairs),
    "throughput": lambda r: _medians(r.bursts),
    "size": lambda r: [Amounts("", r.baseline.size, r.candidate.size)],
    "memory": lambda r: [Amounts("", r.baseline.memory, r.candidate.memory)],
    "startup": lambda r: [Amounts("", r.baseline.startup, r.candidate.startup)],
    "compile": lambda r: [Amounts("", r.baseline.compile, r.candidate.compile)],
    "offload": lambda r: [
        Amounts("", left_over(r.baseline.offload), left_over(r.candidate.offload))
    ],
}
# These do not depend on how the target's hardware runs, so they hold on an emulator too.
HOLD_WHEN_EMULATED = ("size", "compile", "offload")
# These are counted, not measured, so a second reading adds nothing.
EXACT = ("size", "offload")
# The criteria under which a gain is total time over total time.
BY_TOTAL = ("sum", "average")


def combined_gain(amounts: Sequence[Amounts], criterion: str) -> float:
    """Combine the strata of a workload into one gain. Each counts as often as it has feeds."""
    if not amounts:  # Nothing is timed on an emulator.
        return 1.0
    if criterion in BY_TOTAL:
        mean = overall(amounts)
        return mean.baseline / mean.candidate
    cases = [each for each in amounts for _ in range(each.feeds)]
    rows = [[each.baseline for each in cases], [each.candidate for each in cases]]
    before, after = (s.figure(criterion) or 0 for s in analyze_latencies(rows, criterion).values)
    return after if criterion.endswith("speedup") else before / after


def overall(amounts: Sequence[Amounts]) -> Amounts:
    """Give the mean over all feeds, whose ratio is total time over total time."""
    feeds = [each.feeds for each in amounts]
    before = fmean([each.baseline for each in amounts], feeds)
    return Amounts("", before, fmean([each.candidate for each in amounts], feeds), sum(feeds))


def merged(strata: Sequence[Amounts]) -> tuple[Amounts, ...]:
    """Join the strata that turned out to cost the same, which leaves the totals as they are."""
    groups: list[list[Amounts]] = []
    for each in sorted(strata, key=lambda each: -each.feeds):
        own = next((group for group in groups if _alike(group[0], each)), None)
        if own is None:
            groups.append(own := [])
        own.append(each)
    joined = (replace(overall(g), shape=g[0].shape, stratum=g[0].stratum) for g in groups)
    return tuple(sorted(joined, key=lambda each: each.stratum))


def _alike(first: Amounts, second: Amounts) -> bool:
    ratios = first.baseline / second.baseline, first.candidate / second.candidate
    return first.first_step == second.first_step and all(1 / _ALIKE < r < _ALIKE for r in ratios)


def by_step(strata: Sequence[Amounts]) -> dict[str, Amounts]:
    """Give a decoder's first step and its later steps, if the feeds had both."""
    first, later = ([s for s in strata if s.first_step is kind] for kind in (True, False))
    return {"first step": overall(first), "later steps": overall(later)} if first and later else {}


def pooled(metric: str, readings: Sequence[Reading]) -> list[Amounts]:
    """Give each stratum's mean over several pairs of processes. Every gain is made of these."""
    amounts = METRICS.get(metric, partial(_of_plugin, metric))
    result = []
    for own in _by_stratum(each for reading in readings for each in amounts(reading)):
        before = fmean(each.baseline for each in own)
        # Load slows both sides of a reading alike, so it cancels in their ratio.
        result.append(
            _amounts(own[0], before, before * fmean(a.candidate / a.baseline for a in own))
        )
    return result
