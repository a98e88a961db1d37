"""Which feeds are timed, and how many of the user's feeds each stands for.

A gain is total time over total time. Time can depend on a feed's values as well as on its shape,
so feeds are grouped into strata that cost about the same, and each stratum is sampled and weighted.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.measure.paired import Slot
from autotune.measure.strata import apportion, draw, stratify
from autotune.model.feeds import Feed, Feeds

_MIN_SLOTS = 4
_MAX_SHAPES = 8
_MAX_STRATA = 10
# Slow feeds get fewer strata, so that one run of each takes about this long in all.
_STRATA_SECONDS = 0.8
# With more shapes than can be timed, the ranges of sizes below the largest to start from.
_SIZE_RANGES = 3


@dataclass(frozen=True)
class Workload:
    """Feeds with their weights, in `strata` that hold their indices."""

    feeds: tuple[Feed, ...]
    weights: tuple[float, ...]
    strata: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, weights: Mapping[Feed, float], costs: Sequence[Sequence[float]] = ()) -> Workload:
        """Group feeds by shape, and then by their `costs`: a row for each, with seconds first."""
        feeds = tuple(weights)
        table = np.array(costs or [[feed.size] for feed in feeds], float)
        affordable = _STRATA_SECONDS / max(table[:, 0].mean(), 1e-9) if costs else _MAX_STRATA
        most = int(np.clip(affordable, _MIN_SLOTS, _MAX_STRATA))
        strata = stratify(_by_shape(feeds), table, np.array([*weights.values()]), most)
        return cls(feeds, tuple(weights.values()), tuple(map(tuple, strata)))

    @classmethod
    def for_search(cls, feeds: Feeds, seconds: Mapping[Feed, float]) -> Workload:
        """Let the search feeds stand for all. `seconds` are the reference's.

        Candidates are not known yet, but those that skip work mostly skip zeros, as of padding.
        """
        sizes = {feed.shape: feed.size for feed in feeds.search}
        counts: Counter[str] = Counter()
        for feed, weight in feeds.weights.items():
            nearest = min(sizes, key=lambda shape: abs(sizes[shape] - feed.size))
            counts[feed.shape if feed.shape in sizes else nearest] += weight
        own: Counter[str] = Counter()
        for feed in feeds.search:
            own[feed.shape] += feeds.weights[feed]
        weights = {f: counts[f.shape] * feeds.weights[f] / own[f.shape] for f in feeds.search}
        costs = [[seconds[f], sum(map(np.count_nonzero, f.arrays.values()))] for f in feeds.search]
        return cls.of(weights, costs)

    def draws(self, count: int) -> list[tuple[Feed, ...]]:
        """Give the feed of each slot, for each of `count` readings."""
        weights, columns = np.array(self.weights), []
        for stratum, slots in zip(self.strata, self._shares(), strict=True):
            picked = [self.feeds[i] for i in draw(stratum, weights, count * slots)]
            columns += [picked[start::slots] for start in range(slots)]
        return list(zip(*columns, strict=True))

    def slots(self, seconds: Sequence[float]) -> list[Slot]:
        """Size a slot for each feed of a draw, given the baseline's seconds on them."""
        owners = [index for index, slots in enumerate(self._shares()) for _ in range(slots)]
        return [
            replace(Slot.sized(self._typical(i).shape, own), feeds=self._count(i), stratum=i)
            for i, own in zip(owners, seconds, strict=True)
        ]

    def representatives(self) -> list[Feed]:
        """Give the middle feed of each stratum."""
        return [self._typical(index) for index in range(len(self.strata))]

    def reweighted(self, kept: Collection[Feed]) -> dict[Feed, int]:
        """Let some feeds, which include the representatives, stand for all of their strata."""
        weights: dict[Feed, int] = {}
        for index, stratum in enumerate(self.strata):
            own = {self.feeds[i]: round(self.weights[i]) for i in stratum if self.feeds[i] in kept}
            extra = apportion(self._count(index) - sum(own.values()), len(own))
            weights |= {feed: own[feed] + more for feed, more in zip(own, extra, strict=True)}
        return weights

    def _typical(self, index: int) -> Feed:
        stratum = self.strata[index]
        return self.feeds[stratum[len(stratum) // 2]]

    def _count(self, index: int) -> int:
        return max(1, round(sum(self.weights[feed] for feed in self.strata[index])))

    def _shares(self) -> list[int]:
        """Count each stratum's slots: one, and more for the large ones while there are few."""
        slots = [1] * len(self.strata)
        while sum(slots) < min(_MIN_SLOTS, len(self.feeds)):
            slots[max(range(len(slots)), key=lambda i: len(self.strata[i]) / slots[i])] += 1
        return slots


def _by_shape(feeds: Sequence[Feed]) -> list[list[int]]:
    """Group by shape, the smallest first. Among many, only the largest is sure to be timed."""
    groups = defaultdict(list)
    for index in sorted(range(len(feeds)), key=lambda i: feeds[i].size):
        groups[feeds[index].shape].append(index)
    if len(groups) <= _MAX_SHAPES:
        return list(groups.values())
    if 0 < len(first := [i for i, feed in enumerate(feeds) if feed.first_step]) < len(feeds):
        later = [index for group in groups.values() for index in group if index not in first]
        ranges = np.array_split(later, min(_SIZE_RANGES, len(later)))
        return [sorted(first, key=lambda i: feeds[i].size), *(each.tolist() for each in ranges)]
    *smaller, largest = groups.values()
    ranges = np.array_split(np.concatenate(smaller), _SIZE_RANGES)
    return [*(each.tolist() for each in ranges), largest]
