"""Measuring the error of a recipe while native layers are tuned."""

from __future__ import annotations

from contextlib import suppress

from autotune.evaluate.evaluator import TargetEvaluator
from autotune.measure.child import RequestFailed
from autotune.measure.client import WorkerClient
from autotune.model.feeds import Arrays, Feed
from autotune.model.stress import stress_inputs
from autotune.objective.errors import ErrorTracker, all_finite
from autotune.space.recipe import Recipe

# An error counts as no more than this many limits, and a fault as that many.
_FAULT = 1000.0
# A stress input is known, so it needs less of a margin than the feeds, which stand for others.
_STRESS_WEIGHT = 0.7
# One on which float already takes this much of the limit says nothing about rounding.
_UNSTABLE = 0.25
_WATCHED = 2


class ErrorProbe:
    """Gives errors as shares of the limits, on search feeds and on the inputs that it watches."""

    def __init__(self, evaluator: TargetEvaluator, worker: WorkerClient) -> None:
        self._evaluator = evaluator
        self._reference = evaluator.checker.reference
        self._worker = worker
        self._watched: list[tuple[Feed, Arrays]] = []

    def error(self, recipe: Recipe, seconds: float) -> float:
        """Measure a recipe on the feeds that fit some seconds."""
        self._open(recipe)
        reference, tracker = self._reference, ErrorTracker(self._evaluator.checker.rules)
        count = max(1, int(seconds / reference.seconds_a_feed))
        for feed, expected in zip(reference.feeds.search[:count], reference.outputs, strict=False):
            tracker.add(feed, expected, self._worker.run(feed))
        stressed = (_STRESS_WEIGHT * self._on(*each) for each in self._watched)
        return max([self._used(tracker), *stressed])

    def watch_large_values(self, in_float: Recipe, fastest: Recipe) -> None:
        """Watch the inputs of large values on which rounding does more harm than on the feeds.

        An exact finalist has to pass on them, and they often single out one or two layers.
        """
        reference, pending = self._reference, list[tuple[Feed, Arrays]]()
        every = stress_inputs(reference.feeds, self._evaluator.builds.model.inputs)
        if not (large := [each.make() for each in every if each.kind == "large values"]):
            return
        with reference.opened() as worker:
            for feed in large:
                with suppress(RequestFailed):
                    pending.append((feed, worker.run(feed)))
        self._open(in_float)
        pending = [each for each in pending if all_finite(each[1]) and self._on(*each) < _UNSTABLE]
        usual = self.error(fastest, 0)
        harm = [_STRESS_WEIGHT * self._on(*each) for each in pending]
        worst = sorted(range(len(harm)), key=harm.__getitem__)[-_WATCHED:]
        self._watched = [pending[index] for index in worst if harm[index] > usual]

    def unwatch(self) -> None:
        """Go by the feeds alone again."""
        self._watched = []

    def _open(self, recipe: Recipe) -> None:
        candidate = self._evaluator.build(recipe)
        self._worker.open(self._reference.comparable(candidate), candidate.plan.data())

    def _on(self, feed: Feed, expected: Arrays) -> float:
        tracker = self._reference.scale(self._evaluator.checker.rules).with_same_scale()
        tracker.add(feed, expected, self._worker.run(feed))
        return self._used(tracker)

    def _used(self, tracker: ErrorTracker) -> float:
        errors = tracker.errors()
        used = self._evaluator.conditions.limits.used(errors)
        return _FAULT if errors.fault else min(used, _FAULT)
