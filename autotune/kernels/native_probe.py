"""Measuring the error of a recipe while native layers are tuned."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

from autotune.evaluate.evaluator import TargetEvaluator
from autotune.measure.child import ChildError, RequestFailed
from autotune.measure.client import WorkerClient
from autotune.model.feeds import Arrays, Feed
from autotune.model.stress import Stress, input_bounds, stress_inputs, within_bounds
from autotune.native.settings import NATIVE
from autotune.objective.errors import ErrorTracker, all_finite
from autotune.space.recipe import Recipe

# An error counts as no more than this many limits, and a fault as that many.
_FAULT = 1000.0
_TYPICAL_SECONDS, _WORST_SECONDS = 0.4, 4.0
# Large values and the errors' estimated tail need less of a margin than feeds and smaller inputs
# do, which stand for others.
_KNOWN_WEIGHT = 0.7
# One on which float already takes this much of the limit says nothing about rounding.
_UNSTABLE = 0.25
# So many are watched, of those on which the fastest schedules take this much of the limit.
_WATCHED, _HARMFUL = 2, 0.4
_SMALLER_SECONDS = 1.5
# What testing an input against its bound takes, and the share of a run that this may be.
_GUARD_SECONDS, _GUARD_SECONDS_A_VALUE, _GUARD_SHARE = 4e-6, 3e-10, 0.02


@dataclass(frozen=True)
class _Watched:
    """An input of `large` values or else of a smaller size, and the reference's outputs on it."""

    feed: Feed
    expected: Arrays
    large: bool


class ErrorProbe:
    """Gives errors as shares of the limits, on search feeds and on the inputs that it watches.

    `spread` is the estimated tail of the errors over their mean, in the last call of `worst`.
    Every recipe is measured with the `bounds` on its inputs that `choose_inputs` found it to need.
    """

    def __init__(self, evaluator: TargetEvaluator, worker: WorkerClient) -> None:
        self._evaluator = evaluator
        self._reference = evaluator.checker.reference
        self._worker = worker
        self._scale = self._reference.scale(evaluator.checker.rules)
        self._feeds = list(zip(self._reference.feeds.search, self._reference.outputs, strict=True))
        self._watched: list[_Watched] = []
        self.spread = 1.0
        self.bounds: dict[str, float] = {}

    def worst(self, recipe: Recipe) -> float:
        """Measure a recipe as a trial is checked, and put the feeds that it does worst on first."""
        self._open(recipe)
        tracker, own = ErrorTracker(self._evaluator.checker.rules), {}
        for feed, expected in self._feeds[: self._count(_WORST_SECONDS)]:
            tracker.add(feed, expected, outputs := self._worker.run(feed))
            own[feed] = self._of(feed, expected, outputs)
        self._feeds.sort(key=lambda each: -own.get(each[0], 0))
        reach = tracker.errors().reach / self._evaluator.conditions.limits.error
        self.spread = max(1, reach / (fmean(own.values()) or 1))
        # A few feeds understate a long tail, which the held-out feeds would then show.
        tail = min(_KNOWN_WEIGHT * reach * math.sqrt(self.spread), _FAULT)
        return max(self._used(tracker), tail, *map(self._harm, self._watched))

    def typical(self, recipe: Recipe) -> float:
        """Give the root mean square over a few inputs, which chance moves less than the worst."""
        self._open(recipe)
        feeds = [self._on(*each) ** 2 for each in self._feeds[: self._count(_TYPICAL_SECONDS)]]
        watched = [self._harm(each) ** 2 for each in self._watched]
        return math.sqrt(max([fmean(feeds), *watched]))

    def choose_inputs(self, in_float: Recipe, fastest: Recipe, *, lossy: bool) -> float:
        """Find the feeds and the stress inputs on which rounding does most harm.

        A finalist has to pass on those, and they often single out one or two layers. A smaller
        input counts only if it is over the limit, and worse than the feeds. Where large values do
        harm, a guard keeps those beyond the inputs' bounds from being rounded.
        The result is the `worst` error of the fastest recipe on the feeds.
        """
        self._watched, self.bounds = [], {}
        feeds = self._reference.feeds
        every = stress_inputs(feeds, self._evaluator.builds.model.inputs)
        # A lossy finalist only gets a caveat on large values, so those do not count for it.
        large = [each for each in every if each.kind == "large values" and not lossy]
        smaller = [each for each in every if 0 < each.size < feeds.typical.size]
        stable = self._stable(in_float, large, smaller)
        error = self.worst(fastest)
        harmful = self._harmful(stable, error)
        if any(each.large for each in harmful) and (bounds := self._cheap_bounds()):
            self.bounds = bounds
            within = self._stable(in_float, [*within_bounds(feeds.typical, bounds)])
            self._open(fastest)
            harmful = self._harmful([*harmful, *within], error)
        self._watched = harmful[:_WATCHED]
        return error

    def _harmful(self, inputs: Sequence[_Watched], error: float) -> list[_Watched]:
        """Rank those on which the open recipe does harm, given its `error` on the feeds."""
        ranked = sorted(((self._harm(each), each) for each in inputs), key=lambda each: -each[0])
        return [s for harm, s in ranked if harm > (_HARMFUL if s.large else max(1, error))]

    def _cheap_bounds(self) -> dict[str, float]:
        """Give the inputs' bounds, unless testing them would take too much of a run."""
        feeds = self._reference.feeds
        bounds = input_bounds(feeds, self._evaluator.builds.model.inputs)
        values = sum(math.prod(feeds.typical.shapes[name]) for name in bounds)
        seconds = len(bounds) * _GUARD_SECONDS + values * _GUARD_SECONDS_A_VALUE
        return bounds if seconds < _GUARD_SHARE * self._reference.seconds_a_feed else {}

    def _stable(
        self, in_float: Recipe, large: Sequence[Stress], smaller: Sequence[Stress] = ()
    ) -> list[_Watched]:
        """Give those of the stress inputs on which float has a small error."""
        stable = list[_Watched]()
        if pending := [*self._accepted([each.make() for each in large], smaller)]:
            self._open(in_float)
        for each in pending:
            with suppress(RequestFailed):  # The final check deals with that.
                stable += [each] * (self._on(each.feed, each.expected) < _UNSTABLE)
        return stable

    def _accepted(self, large: Sequence[Feed], smaller: Sequence[Stress]) -> Iterator[_Watched]:
        """Give the stress inputs that the reference runs, and whose masks fit their outputs."""
        if not (large or smaller):
            return
        with self._reference.opened() as worker:
            for feed in chain(large, _smallest_first(smaller)):
                with suppress(ChildError):
                    finite = worker.alive and all_finite(expected := worker.run(feed))
                    if finite and not self._scale.rules.unmarked(feed, expected):
                        yield _Watched(feed, expected, feed in large)

    def _harm(self, stress: _Watched) -> float:
        return (_KNOWN_WEIGHT if stress.large else 1) * self._on(stress.feed, stress.expected)

    def _open(self, recipe: Recipe) -> None:
        guarded = {NATIVE: recipe.transforms[NATIVE] | {"bounds": self.bounds}}
        candidate = self._evaluator.build(replace(recipe, transforms=recipe.transforms | guarded))
        self._worker.open(self._reference.comparable(candidate), candidate.plan.data())

    def _on(self, feed: Feed, expected: Arrays) -> float:
        return self._of(feed, expected, self._worker.run(feed))

    def _of(self, feed: Feed, expected: Arrays, outputs: Arrays) -> float:
        (tracker := self._scale.with_same_scale()).add(feed, expected, outputs)
        return self._used(tracker)

    def _count(self, seconds: float) -> int:
        return max(1, int(seconds / self._reference.seconds_a_feed))

    def _used(self, tracker: ErrorTracker) -> float:
        errors = tracker.errors()
        used = self._evaluator.conditions.limits.used(errors)
        return _FAULT if errors.fault else min(used, _FAULT)


def _smallest_first(inputs: Sequence[Stress]) -> Iterator[Feed]:
    """Make the inputs for as long as the time for them lasts."""
    end = time.monotonic() + _SMALLER_SECONDS
    for each in sorted(inputs, key=lambda each: each.size):
        yield each.make()
        if time.monotonic() > end:
            return
