"""Stratified sampling: a few feeds that together stand for the total time of many."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Single runs on a loaded machine differ by less than this, so no stratum is split for less.
_DISTINCT = 1.5
# A stratum is left whole if any one of its feeds gives the total to within this share.
_PRECISE = 0.02
_GOLDEN = (5**0.5 - 1) / 2


def stratify(
    groups: Sequence[Sequence[int]], costs: Floats, weights: Floats, most: int
) -> list[list[int]]:
    """Split groups of feeds where their costs differ, the largest sampling error first.

    `costs` has a row for each feed, and a column for each side or other measure of work.
    `weights` count how often each feed occurs. Each stratum is sorted by cost.
    """
    shares = costs / np.maximum(weights @ costs, np.finfo(float).tiny)
    strata = [list(group) for group in groups]
    while len(strata) < most:
        splits = [(_best_split(each, shares, weights), i) for i, each in enumerate(strata)]
        (saving, *parts), index = max(splits)
        if saving <= 0:
            break
        strata[index : index + 1] = parts
    return [sorted(stratum, key=lambda feed: shares[feed].sum()) for stratum in strata]


def draw(stratum: Sequence[int], weights: Floats, count: int) -> list[int]:
    """Pick feeds at even steps through a sorted stratum, so that their mean is close to its own.

    They come in the order of the golden ratio's multiples, so that holds for the first few too.
    """
    ends = np.cumsum(weights[list(stratum)])
    steps = ((0.5 + _GOLDEN * np.arange(count)) % 1).argsort().argsort()
    return [stratum[place] for place in np.searchsorted(ends, (steps + 0.5) * ends[-1] / count)]


def apportion(total: int, parts: int) -> list[int]:
    """Divide a count into whole numbers that are as equal as can be."""
    return [total // parts + (index < total % parts) for index in range(parts)]


def _best_split(
    stratum: list[int], shares: Floats, weights: Floats
) -> tuple[float, list[int], list[int]]:
    """Give the variance that the best cut saves, and its two parts."""
    best: tuple[float, list[int], list[int]] = 0.0, [], []
    whole = _variance(stratum, shares, weights)
    for column in shares.T if whole > _PRECISE**2 else ():
        ordered = sorted(stratum, key=column.__getitem__)
        for cut in range(1, len(ordered)):
            low, high = ordered[:cut], ordered[cut:]
            if column[high].mean() > _DISTINCT * column[low].mean():
                saving = whole - _variance(low, shares, weights) - _variance(high, shares, weights)
                best = max(best, (saving, low, high))
    return best


def _variance(stratum: list[int], shares: Floats, weights: Floats) -> float:
    """Give the variance of the totals, if one random feed stands for the whole stratum."""
    own, weight = shares[stratum], weights[stratum]
    spread = own - weight @ own / weight.sum()
    return float(weight.sum() * (weight @ spread**2).sum())
