"""Measuring the error of a recipe while native layers are tuned."""

from __future__ import annotations

import math
from contextlib import suppress
from statistics import fmean

from autotune.evaluate.evaluator import TargetEvaluator
from autotune.measure.child import RequestFailed
from autotune.measure.client import WorkerClient
from autotune.model.feeds import Arrays, Feed
from autotune.model.stress import stress_inputs
from autotune.objective.errors import ErrorTracker, all_finite
from autotune.space.recipe import Recipe

# An error counts as no more than this many limits, and a fault as that many.
_FAULT = 1000.0
_TYPICAL_SECONDS, _WORST_SECONDS = 0.4, 4.0
# Stress inputs and the errors' estimated tail need less of a margin than the feeds do, which stand
# for others.
_KNOWN_WEIGHT = 0.7
# One on which float already takes this much of the limit says nothing about rounding.
_UNSTABLE = 0.25
# So many are watched, of those on which the fastest schedules take this much of the limit.
_WATCHED, _HARMFUL = 2, 0.4


class ErrorProbe:
    """Gives errors as shares of the limits, on search feeds and on the inputs that it watches.

    `spread` is the estimated tail of the errors over their mean, in the last call of `worst`.
    """

    def __init__(self, evaluator: TargetEvaluator, worker: WorkerClient) -> None:
        self._evaluator = evaluator
        self._reference = evaluator.checker.reference
        self._worker = worker
        self._scale = self._reference.scale(evaluator.checker.rules)
        self._feeds = list(zip(self._reference.feeds.search, self._reference.outputs, strict=True))
        self._watched: list[tuple[Feed, Arrays]] = []
        self.spread = 1.0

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
        known = (reach * math.sqrt(self.spread), *(self._on(*each) for each in self._watched))
        return max(self._used(tracker), min(_KNOWN_WEIGHT * max(known), _FAULT))

    def typical(self, recipe: Recipe) -> float:
        """Give the root mean square over a few inputs, which chance moves less than the worst."""
        self._open(recipe)
        feeds = [self._on(*each) ** 2 for each in self._feeds[: self._count(_TYPICAL_SECONDS)]]
        watched = [(_KNOWN_WEIGHT * self._on(*each)) ** 2 for each in self._watched]
        return math.sqrt(max([fmean(feeds), *watched]))

    def choose_inputs(self, in_float: Recipe, fastest: Recipe) -> float:
        """Find the feeds, and the inputs of large values, on which rounding does most harm.

        An exact finalist has to pass on those, and they often single out one or two layers.
        The result is the `worst` error of the fastest recipe on the feeds.
        """
        reference, pending = self._reference, list[tuple[Feed, Arrays]]()
        every = stress_inputs(reference.feeds, self._evaluator.builds.model.inputs)
        if not (large := [each.make() for each in every if each.kind == "large values"]):
            return self.worst(fastest)
        with reference.opened() as worker:
            for feed in large:
                with suppress(RequestFailed):
                    pending.append((feed, worker.run(feed)))
        self._open(in_float)
        pending = [each for each in pending if all_finite(each[1]) and self._on(*each) < _UNSTABLE]
        error = self.worst(fastest)
        harm = [_KNOWN_WEIGHT * self._on(*each) for each in pending]
        worst = sorted(range(len(harm)), key=harm.__getitem__)[-_WATCHED:]
        self._watched = [pending[index] for index in worst if harm[index] > _HARMFUL]
        return error

    def _open(self, recipe: Recipe) -> None:
        candidate = self._evaluator.build(recipe)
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
