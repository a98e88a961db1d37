"""Each group of nodes' sensitivity to quantization, and the error of several groups together."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from autotune.builder.child.observer import Observer
from autotune.model.calibration import Ranges
from autotune.model.feeds import Arrays, Feed
from autotune.objective.errors import LONG_TAIL, Errors, ErrorTracker
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.space.precision import Group, costliest_first
from autotune.transforms.quantization import gates
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.sites import select, size_of, weight_of

# Each group costs a run on every ranking feed, so beyond this many, neighbours are merged.
_MAX_GROUPS = 64
_RANKING_FEEDS = 3
# Outputs of a few values, such as two logits, show little of a group's error on any one feed.
_LONG_TAIL_FEEDS = 6
# At this many times the limit, most groups will stay in float in any order.
_FAR_OFF = 5
# Shares of the time: for all groups together, then for each alone. The rest is for mixtures.
_TOGETHER_SHARE = 0.3
_ALONE_SHARE = 0.6
# The share of the limits that a fault, such as another shape, counts as.
_FAULT = 100.0
# Bisection ends when no more than this share of the gain is in question.
_NEAR_ENOUGH = 0.05
# A node that could not be timed is assumed to gain about a third of a nanosecond a weight.
_ASSUMED_SECONDS = 3e-10


class SensitivityProbe:
    """One session that can quantize any of a graph's groups.

    Nodes that gain nothing stay in float and are not measured, unless the mode is `forced`.
    """

    def __init__(
        self,
        model: ir.Model,
        scheme: Scheme,
        kept: Mapping[str, str],
        ranges: Ranges,
        saved: Mapping[str, float] | None,
        threads: int | None,
        *,
        forced: bool = False,
    ) -> None:
        nodes = [n for n in select(model, scheme, kept)[0] if gates.measurable(n, scheme, ranges)]
        gains = {node: _gain(node, scheme, saved) for node in nodes}
        members = _grouped(gains)
        self._groups = [
            Group(tuple(str(node.name) for node in group), sum(gains[node] for node in group))
            for group in members
        ]
        self._useless = tuple(g for g in self._groups if g.gain <= 0 and not forced)
        del self._groups[: len(self._useless)], members[: len(self._useless)]
        gates.gate(model, members, scheme, ranges)
        self._observer = Observer(model, [str(y.name) for y in model.graph.outputs], threads)
        self._exact: dict[str, Arrays] = {}

    def rank(
        self, arrays: Sequence[Arrays], rules: Rules, limits: Limits, end: float
    ) -> tuple[tuple[Group, ...], int, int]:
        """Return the ranking, how many groups must stay in float, and the feeds it rests on."""
        if not self._groups:
            return self._useless, len(self._useless), 0
        # Range calibration did not see the last feeds, so they come first.
        feeds = [Feed(str(index), each) for index, each in enumerate(arrays)][::-1]
        start = time.perf_counter()
        together, hardest = self._together(feeds, rules, limits, _part(end, _TOGETHER_SHARE))
        run_seconds = (time.perf_counter() - start) / (2 * len(hardest))
        errors = together.errors()
        fits = not _breach(errors, limits)
        # Where all groups fit, the ranking only offers safer steps, and one feed will do.
        wanted = 1 if fits else _RANKING_FEEDS
        if errors.tail_ratio > LONG_TAIL and _strain(errors, limits) < _FAR_OFF:
            wanted = _LONG_TAIL_FEEDS
        runs = max(int((_part(end, _ALONE_SHARE) - time.monotonic()) / run_seconds), 1)
        count = min(max(runs // len(self._groups), 1), wanted)
        used = hardest[:count]
        ranking = costliest_first(self._alone(used, together, limits, runs // count))
        ordered = [*hardest, *feeds[len(hardest) :]]
        needed = 0 if fits else self._needed(ranking, ordered, together, limits, end)
        return self._useless + ranking, len(self._useless) + needed, len(used)

    def _together(
        self, feeds: Sequence[Feed], rules: Rules, limits: Limits, end: float
    ) -> tuple[ErrorTracker, list[Feed]]:
        """Quantize all groups. Give the feeds that there was time for, the worst first."""
        on = [group.nodes for group in self._groups]
        tracker = ErrorTracker(rules)
        outputs: list[tuple[Feed, Arrays]] = []
        for feed in feeds:
            if outputs and time.monotonic() > end:
                break
            self._exact[feed.name] = self._run(feed, ())
            outputs.append((feed, self._run(feed, on)))
            tracker.add(feed, self._exact[feed.name], outputs[-1][1])

        def strain(feed: Feed, actual: Arrays) -> float:
            single = tracker.with_same_scale()
            single.add(feed, self._exact[feed.name], actual)
            return _strain(single.errors(), limits)

        return tracker, [feed for feed, _ in sorted(outputs, key=lambda pair: -strain(*pair))]

    def _alone(
        self, feeds: Sequence[Feed], scale: ErrorTracker, limits: Limits, runs: int
    ) -> Iterator[Group]:
        """Measure each group. With fewer runs than groups, neighbours share one and its error."""
        step = math.ceil(len(self._groups) / runs)
        for start in range(0, len(self._groups), step):
            groups, tracker = self._groups[start : start + step], scale.with_same_scale()
            for feed in feeds:
                self._add(feed, [group.nodes for group in groups], tracker)
            errors, part = tracker.errors(), len(groups) ** -0.5
            error, strain = part * errors.error, part * _strain(errors, limits)
            fault = bool(errors.fault)
            yield from (replace(g, error=error, strain=strain, fault=fault) for g in groups)

    def _needed(
        self,
        ranking: Sequence[Group],
        feeds: Sequence[Feed],
        scale: ErrorTracker,
        limits: Limits,
        end: float,
    ) -> int:
        """Bisect on measured mixtures, from where the single errors add up to the limit."""
        low, high = 1, len(ranking)
        shares = [group.strain for group in ranking]
        count = next(k for k in range(high + 1) if math.hypot(*shares[k:]) <= 1)
        gains = [max(group.gain, 0) for group in ranking]
        # Each step costs a run on every feed, so it has to be able to gain something.
        while sum(gains[low:high]) > _NEAR_ENOUGH * sum(gains):
            count = min(max(count, low), high - 1)
            on = [group.nodes for group in ranking[count:]]
            tracker, first = ErrorTracker(scale.rules), scale.with_same_scale()
            for index, feed in enumerate(feeds):
                if time.monotonic() > end:
                    return count if high == len(ranking) else high
                # The hardest feeds may be the quietest, so they are judged on the scale of all.
                self._add(feed, on, tracker, *[first] * (index < _RANKING_FEEDS))
                if over := first.errors().error > limits.error:
                    break
            over = over or _breach(tracker.errors(), limits)
            low, high = (count + 1, high) if over else (low, count)
            count = min((low + high) // 2, 2 * low + 1)
        return high

    def _add(self, feed: Feed, on: Collection[tuple[str, ...]], *trackers: ErrorTracker) -> None:
        if feed.name not in self._exact:
            self._exact[feed.name] = self._run(feed, ())
        actual = self._run(feed, on)
        for tracker in trackers:
            tracker.add(feed, self._exact[feed.name], actual)

    def _run(self, feed: Feed, on: Collection[tuple[str, ...]]) -> Arrays:
        switches = np.array([group.nodes in on for group in self._groups], bool)
        outputs = self._observer.run(feed.arrays | {gates.GATES: switches})
        return {name: y for name, y in outputs.items() if y.dtype != object}


def _part(end: float, share: float) -> float:
    """Give the moment at which a share of the time until `end` has passed."""
    now = time.monotonic()
    return now + share * (end - now)


def _strain(errors: Errors, limits: Limits) -> float:
    return _FAULT if errors.fault else min(limits.used(errors), _FAULT)


def _breach(errors: Errors, limits: Limits) -> bool:
    return bool(limits.violation(replace(errors, reach=errors.tail_ratio * errors.reach)))


def _gain(node: ir.Node, scheme: Scheme, saved: Mapping[str, float] | None) -> float:
    if saved is not None:
        return saved.get(str(node.name), _ASSUMED_SECONDS * size_of(node))
    bits = {"weight_only": scheme.bits, "float16": 16}.get(scheme.mode, 8)
    return size_of(node) * (4 - bits / 8) / len(weight_of(node).uses())


def _grouped(gains: Mapping[ir.Node, float]) -> list[list[ir.Node]]:
    """Nodes that share a weight go together, or it would be stored in both forms."""
    sharing: dict[ir.Value, list[ir.Node]] = {}
    for node in gains:
        sharing.setdefault(weight_of(node), []).append(node)
    groups = [group for group in sharing.values() if sum(gains[node] for node in group) > 0]
    useless = [node for group in sharing.values() if group not in groups for node in group]
    step = math.ceil(len(groups) / _MAX_GROUPS) or 1
    merged = [[n for g in groups[i : i + step] for n in g] for i in range(0, len(groups), step)]
    return [useless, *merged] if useless else merged
