"""Each group of nodes' sensitivity to quantization, and the error of several groups together."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from autotune.builder.child.observer import Observer
from autotune.model.calibration import Ranges
from autotune.model.feeds import Arrays, Feed
from autotune.objective.errors import Errors, ErrorTracker
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.space.precision import Group, costliest_first
from autotune.transforms.quantization import gates
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.sites import select, size_of, weight_of

# Each group costs a run on every ranking feed, so beyond this many, neighbours are merged.
_MAX_GROUPS = 64
_RANKING_FEEDS = 6
# The rest of the time goes to measuring mixtures.
_RANKING_SHARE = 0.55
# The share of the limits that a fault, such as another shape, counts as.
_FAULT = 100.0
# Later feeds can move the median that errors are scaled by, but hardly this far.
_CLEARLY_OVER = 1.1
# A node that could not be timed is assumed to gain about a third of a nanosecond a weight.
_ASSUMED_SECONDS = 3e-10


class SensitivityProbe:
    """One session that can quantize any of a graph's groups."""

    def __init__(
        self,
        model: ir.Model,
        scheme: Scheme,
        kept: Mapping[str, str],
        ranges: Ranges,
        saved: Mapping[str, float] | None,
        threads: int | None,
    ) -> None:
        nodes = [n for n in select(model, scheme, kept)[0] if gates.measurable(n, scheme, ranges)]
        gains = {node: _gain(node, scheme, saved) for node in nodes}
        members = _grouped(gains)
        self._groups = [
            Group(tuple(str(node.name) for node in group), sum(gains[node] for node in group))
            for group in members
        ]
        gates.gate(model, members, scheme, ranges)
        self._observer = Observer(model, [str(y.name) for y in model.graph.outputs], threads)
        self._exact: dict[str, Arrays] = {}

    def rank(
        self, arrays: Sequence[Arrays], rules: Rules, limits: Limits, end: float
    ) -> tuple[tuple[Group, ...], int, int]:
        """Return the ranking, how many groups must stay in float, and the feeds it rests on."""
        feeds = [Feed(str(index), each) for index, each in enumerate(arrays)]
        trackers = {group: ErrorTracker(rules) for group in self._groups}
        start, used = time.monotonic(), 0
        # Range calibration did not see the last feeds, so they come first.
        for feed in feeds[::-1][:_RANKING_FEEDS]:
            spent = time.monotonic() - start
            if used and spent * (used + 1) / used > _RANKING_SHARE * (end - start):
                break
            for group, tracker in trackers.items():
                # A partial ranking is still useful, and early layers tend to matter most.
                if time.monotonic() < end:
                    self._add(tracker, feed, [group.nodes])
            used += 1
        ranking = costliest_first(_with_errors(g, t.errors(), limits) for g, t in trackers.items())
        return ranking, self._needed(ranking, feeds[::-1], rules, limits, end), used

    def _needed(
        self,
        ranking: Sequence[Group],
        feeds: Sequence[Feed],
        rules: Rules,
        limits: Limits,
        end: float,
    ) -> int:
        """Bisect on measured mixtures, from where the single errors add up to the limit."""
        low, high = 0, len(ranking)
        shares = [group.strain for group in ranking]
        count = next(k for k in range(high + 1) if math.hypot(*shares[k:]) <= 1)
        while low < high:
            count = min(count, high - 1)
            tracker, on = ErrorTracker(rules), [group.nodes for group in ranking[count:]]
            for feed in feeds:
                if time.monotonic() > end:
                    return count if high == len(ranking) else high
                self._add(tracker, feed, on)
                if tracker.errors().error > _CLEARLY_OVER * limits.error:
                    break
            low, high = (count + 1, high) if limits.violation(tracker.errors()) else (low, count)
            count = min((low + high) // 2, 2 * low + 1)
        return high

    def _add(self, tracker: ErrorTracker, feed: Feed, on: Collection[tuple[str, ...]]) -> None:
        if feed.name not in self._exact:
            self._exact[feed.name] = self._run(feed, ())
        tracker.add(feed, self._exact[feed.name], self._run(feed, on))

    def _run(self, feed: Feed, on: Collection[tuple[str, ...]]) -> Arrays:
        switches = np.array([group.nodes in on for group in self._groups], bool)
        outputs = self._observer.run(feed.arrays | {gates.GATES: switches})
        return {name: y for name, y in outputs.items() if y.dtype != object}


def _with_errors(group: Group, errors: Errors, limits: Limits) -> Group:
    share = _FAULT if errors.fault else min(limits.used(errors), _FAULT)
    return replace(group, error=errors.error, strain=share, fault=bool(errors.fault))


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
