"""Comparing a candidate's outputs with the reference's, feed by feed."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean, median, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError
from autotune.model.feeds import Arrays, Feed
from autotune.objective.agreement import (
    Floats,
    changed_tokens,
    cosine_loss,
    same_labels,
    swapped_pairs,
    top_misses,
)
from autotune.objective.rules import Rule, Rules

# A channel whose peak is below this share of its output's peak carries only rounding.
_CHANNEL_FLOOR = 1e-4
# Of a normal distribution, one value in 2,000 is this many standard deviations above the mean.
_DEVIATIONS = 3.3
_FEEDS_FOR_SPREAD = 8
# From this `tail_ratio`, errors have a long tail, as a classifier's do.
LONG_TAIL = 1.45
# With this, about one new feed in 2,000 is beyond the estimate of a long tail from 24 feeds.
_MAX_TAIL_FACTOR = 2.5


@dataclass(frozen=True)
class Errors:
    """The worst of each measure over some feeds, and where it was.

    `fault` is a difference that no limit allows, such as another shape. `values` counts the
    values that were compared: with none, as when a detector finds nothing, nothing is proved.
    `losses` are under the user's own measures, by label, and `score` is the evaluator's.
    `reach` is the error that the spread between feeds makes likely on one of many more.
    `labels` counts, for each output of classes, the labels that are the same and all of them.
    """

    feeds: int = 0
    values: int = 0
    fault: str = ""
    error: float = 0.0
    error_at: str = ""
    mismatches: float = 0.0
    mismatches_at: str = ""
    channel_error: float = 0.0
    channel_at: str = ""
    losses: dict[str, float] = field(default_factory=dict)
    score: float | None = None
    reach: float = 0.0
    labels: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def tail_ratio(self) -> float:
        """How far the tail reaches beyond the worst feed: the further, the less is known of it."""
        return max(self.reach / self.error, 1) if self.error else 1

    @property
    def far_reach(self) -> float:
        """The `reach`, and further for a long tail, which a few feeds understate."""
        return self.reach * min(max(self.tail_ratio / LONG_TAIL, 1) ** 2, _MAX_TAIL_FACTOR)


class _Channels:
    """Sums along one axis of one output, pooled over feeds."""

    def __init__(self, count: int) -> None:
        self.difference, self.reference, self.peak = np.zeros((3, count))

    def add(self, reference: NDArray[Any], difference: NDArray[Any], axis: int) -> None:
        others = tuple(i for i in range(reference.ndim) if i != axis)
        self.difference += np.square(difference).sum(others)
        self.reference += np.square(reference).sum(others)
        self.peak = np.maximum(self.peak, np.abs(reference).max(others))

    def worst(self) -> tuple[float, int]:
        counted = (self.peak >= _CHANNEL_FLOOR * self.peak.max()) & (self.reference > 0)
        squares = np.where(counted, self.difference, 0) / np.where(counted, self.reference, 1)
        errors = np.sqrt(squares)
        return float(errors.max()), int(errors.argmax())


class ErrorTracker:
    """Accumulates errors, so that no feed's outputs have to be kept."""

    def __init__(self, rules: Rules | None = None) -> None:
        self.rules = rules or Rules()
        self._declared = {port.name: port.shape for port in self.rules.outputs}
        self._cosine: dict[str, float] = defaultdict(float)
        self._feeds = 0
        self._values = 0
        self._fault = ""
        self._rms: dict[str, list[tuple[str, float, float]]] = defaultdict(list)
        self._differing: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._channels: dict[tuple[str, int, int], _Channels] = {}
        self._typical: dict[str, float] = {}
        self._labels: dict[str, tuple[int, int]] = {}

    @property
    def fault(self) -> str:
        """The first difference that no limit allows, such as another shape."""
        return self._fault

    def with_same_scale(self) -> ErrorTracker:
        """Start a tracker with this one's channels and scale, which one row cannot show."""
        other = ErrorTracker(self.rules)
        other._channels = copy.deepcopy(self._channels)
        other._typical = {name: _median_size(rows) for name, rows in self._rms.items()}
        return other

    def add(self, feed: Feed, reference: Arrays, actual: Arrays) -> None:
        """Compare the outputs for one feed."""
        self._feeds += 1
        if odd := reference.keys() ^ actual.keys():
            fault = f"the output '{min(odd)}' is on one side only on {feed.name}"
            self._fault = self._fault or fault
            return
        for name, expected in reference.items():
            if self.rules.skips(name):
                continue
            if fault := self._add(feed, name, expected, actual[name]):
                self._fault = self._fault or f"'{name}' on {feed.name} {fault}"

    def errors(self) -> Errors:
        """Return the worst figures so far."""
        fault, error, mismatches, channel = self._fault, (0.0, ""), (0.0, ""), (0.0, "")
        own, reach = self.rules.own, 0.0
        losses = {own[name].label(name): loss for name, loss in self._cosine.items()}
        for name, rows in self._rms.items():
            # The median keeps a nearly silent feed from turning rounding into a huge ratio.
            typical, ratios = self._typical.get(name) or _median_size(rows), []
            for feed, difference, size in rows:
                scale = max(size, typical)
                if not scale:
                    fault = fault or f"'{name}' on {feed} should be all zeros" * bool(difference)
                elif name in own and own[name].kind == "error":
                    label = own[name].label(name)
                    losses[label] = max(losses.get(label, 0), difference / scale)
                else:
                    error = max(error, (difference / scale, f"'{name}' on {feed}"))
                    ratios.append(difference / scale)
            if len(ratios) >= _FEEDS_FOR_SPREAD and all(map(math.isfinite, ratios)):
                reach = max(reach, _reach(ratios))
        for name, counts in self._differing.items():
            differing, total = map(sum, zip(*counts, strict=True))
            if name in own:
                losses[own[name].label(name)] = differing / max(total, 1)
            else:
                mismatches = max(mismatches, (differing / total, f"'{name}'"))
        for (name, axis, _), sums in self._channels.items():
            worst, index = sums.worst()
            channel = max(channel, (worst, f"channel {index} on axis {axis} of '{name}'"))
        found = Errors(self._feeds, self._values, fault, *error, *mismatches, *channel, losses)
        return replace(found, reach=reach, labels=dict(self._labels))

    def _add(self, feed: Feed, name: str, expected: NDArray[Any], actual: NDArray[Any]) -> str:
        if expected.shape != actual.shape:
            return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        if expected.dtype != actual.dtype and expected.dtype.kind != "U":
            return f"is {actual.dtype}, not {expected.dtype}"
        expected, actual = (self.rules.unpadded(name, feed, a) for a in (expected, actual))
        if not expected.size:
            return ""
        if counts := same_labels(name, expected, actual, self._fixed_rows(name)):
            same, total = self._labels.get(name, (0, 0))
            self._labels[name] = same + counts[0], total + counts[1]
        if expected.dtype.kind != "f":
            self._values += expected.size
            self._differing[name].append((int(np.sum(expected != actual)), expected.size))
            return ""
        finite = np.isfinite(expected)
        same_gaps = np.array_equal(expected[~finite], actual[~finite], equal_nan=True)
        if not same_gaps or not np.array_equal(finite, np.isfinite(actual)):
            return "has NaN or infinity in other places than the reference"
        self._values += int(finite.sum())
        reference = np.where(finite, expected, 0).astype(np.float64)
        self._add_floats(feed, name, reference, np.where(finite, actual, 0).astype(np.float64))
        return ""

    def _add_floats(self, feed: Feed, name: str, reference: Floats, actual: Floats) -> None:
        rule = self.rules.own.get(name)
        by_rows = rule and rule.kind != "error" and self._add_rows(name, rule, reference, actual)
        if not rule or not by_rows or rule.added:
            difference = actual - reference
            self._rms[name].append((feed.name, _rms(difference), _rms(reference)))
            for axis in self._channel_axes(name, reference.ndim):
                key = name, axis, reference.shape[axis]
                self._channels.setdefault(key, _Channels(key[2])).add(reference, difference, axis)

    def _add_rows(self, name: str, rule: Rule, reference: Floats, actual: Floats) -> bool:
        """Apply a rule, and tell whether the rows were long enough for it to judge them."""
        reference, actual = np.atleast_1d(reference, actual)
        axis, rank = rule.axis, reference.ndim
        if axis is None:  # A reranker gives its scores as [batch, 1].
            axis = -2 if rule.kind == "order" and rank > 1 and reference.shape[-1] == 1 else -1
        if not -rank <= axis < rank:
            raise InputError(f"'{name}' has {rank} axes, so its measure cannot take axis {axis}.")
        if (length := reference.shape[axis]) <= rule.k and self._fixed_rows(name, axis):
            raise InputError(
                f"The rows of '{name}' have {length} value{'s' * (length > 1)}, so its "
                f"{rule.label(name).rsplit(' of ', 1)[0]} is always zero. Measure it by error, or "
                "along another axis, as in top3@0."
            )
        rows = np.moveaxis(reference, axis, -1), np.moveaxis(actual, axis, -1)
        if rule.kind == "cosine":
            self._cosine[name] = max(self._cosine[name], cosine_loss(*rows))
        elif rule.kind == "top":
            self._differing[name].append(top_misses(*rows, rule.k))
        else:
            count = swapped_pairs if rule.kind == "order" else changed_tokens
            self._differing[name].append(count(*rows))
        return rule.kind != "order" or length > 1

    def _fixed_rows(self, name: str, axis: int = -1) -> bool:
        """Rows along a free axis may be short on one feed and long on the next."""
        declared = self._declared.get(name)
        return declared is not None and (not declared or isinstance(declared[axis], int))

    def _channel_axes(self, name: str, rank: int) -> list[int]:
        """Channels come second or last. A free axis is time or space, unless all are free."""
        axes = sorted({1, rank - 1}) if rank > 1 else []
        declared = self._declared.get(name) or ()
        if len(declared) == rank and any(isinstance(size, int) for size in declared[1:]):
            return [axis for axis in axes if isinstance(declared[axis], int)]
        return axes


def all_finite(outputs: Arrays) -> bool:
    """Tell whether no output holds NaN or infinity."""
    return all(np.isfinite(array).all() for array in outputs.values() if array.dtype.kind == "f")


def _median_size(rows: list[tuple[str, float, float]]) -> float:
    return median(size for _, _, size in rows)


def _reach(errors: list[float]) -> float:
    """Fit a log-normal by its moments: a classifier's errors are long-tailed near its boundary."""
    mean = fmean(errors)
    variance = math.log1p((stdev(errors) / mean) ** 2) if mean else 0.0
    return mean * math.exp(_DEVIATIONS * math.sqrt(variance) - variance / 2)


def _rms(values: Floats) -> float:
    # Scaled first, because the square of a large float64 overflows.
    peak = float(np.abs(values).max())
    return peak * math.sqrt(float(np.mean(np.square(values / peak)))) if peak else 0.0
