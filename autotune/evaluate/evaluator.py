"""The evaluator of real studies: build, compile on the target, check, and time."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar

from autotune.builder.cache import BuildCache, Candidate
from autotune.errors import AutotuneError
from autotune.evaluate.check import DRIFT, Checker
from autotune.evaluate.compile import compile_context, stored_context
from autotune.evaluate.long_run import STEPS
from autotune.evaluate.placement_rules import PlacementRules, refusal_log
from autotune.evaluate.protocol import Durations, Readings
from autotune.evaluate.racing import RacingTiming
from autotune.evaluate.records import Conditions, FinalCheck, Finalist, Findings
from autotune.evaluate.scorer import Scorer
from autotune.evaluate.timer import Timer
from autotune.evaluate.timing import Timing
from autotune.measure.child import ChildError, Crashed
from autotune.measure.client import WorkerClient
from autotune.objective.metrics import Reading
from autotune.objective.resource_limits import over_resource_limit
from autotune.objective.task import DROP
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.store.ranking import discounted_gain
from autotune.store.records import Result, Trial
from autotune.targets.readback import error_lines, plain_error

T = TypeVar("T")

# A check ends early at this many times the limit.
_STOP_ABOVE = 1.25
# Before it is timed, a trial is checked on as many feeds as fit these seconds, and at least one.
_FIRST_CHECK_SECONDS = 0.01
# The bytes of a model that are saved and hashed, or copied and hashed, in a second at the least.
_SAVED_BYTES, _COPIED_BYTES = 150e6, 400e6
# In starts of a worker process: starting a builder, and writing the reports.
_BUILDER_IN_STARTS, _PUBLISH_IN_STARTS = 6, 6


class OtherBytes(AutotuneError):
    """A finalist's recipe no longer gives the files that were checked."""


@dataclass(frozen=True)
class TargetEvaluator:
    """A `FinalEvaluator`, as `make_evaluator` puts it together.

    `start_seconds` are what the baseline takes to start, and `reading_seconds` a final reading.
    Once there has been a confirmation, the seconds of its readings are a better guide.
    """

    spec: Spec
    conditions: Conditions
    builds: BuildCache
    checker: Checker
    placement_rules: PlacementRules
    timing: Timing
    scorer: Scorer | None
    searches: bool
    compiled: Path
    start_seconds: float
    reading_seconds: float
    # The number and the seconds of each reading that this command's confirmations took.
    _readings: list[tuple[int, float]] = field(default_factory=list, init=False, repr=False)

    @property
    def shares_weights(self) -> bool:
        """Whether trials can leave their weights in shared files, which moves no time of a run."""
        return isinstance(self.timing, RacingTiming) and self.builds.processes.target.local

    def build(self, recipe: Recipe, *, final: bool = False) -> Candidate:
        return self.builds.build(recipe, shared=self.shares_weights and not final)

    def trial(
        self, recipe: Recipe, claim: Callable[[str], bool], best: Trial | None
    ) -> Result | None:
        start = time.monotonic()
        # A new worker imports the runtime while the builder builds.
        with self.timing.worker(self.builds.processes.target.plan(recipe.session)) as worker:
            try:
                candidate = self.build(recipe)
            except ChildError as error:
                return Result.failed(error, "build") if claim("") else None
            seconds = time.monotonic() - start
            if not claim(candidate.fingerprint):
                return None
            if isinstance(self.timing, RacingTiming):
                result = self._race(self.timing, candidate, worker, best)
            else:
                bar = discounted_gain(best.gain, best.recipe) if best else 0
                result = self._measure(candidate, worker, bar)
        cold, size = candidate.built.cold_seconds, candidate.file.size
        seconds = max(seconds, candidate.built.seconds)  # It may have been built ahead.
        return replace(result, build_seconds=seconds, rebuild_seconds=cold, size=size)

    def build_ahead(self, following: Callable[[], Recipe | None]) -> None:
        one_core = self.shares_weights and self.builds.processes.target.one_local_thread
        if one_core and self.builds.can_build_ahead() and (recipe := following()):
            self.builds.build_ahead(recipe)

    def end_build_ahead(self) -> None:
        self.builds.processes.builder.wait()

    def time(self, recipe: Recipe, against: Recipe | None = None) -> Readings:
        opponent = self.build(against) if against else None
        return self.timing.fresh(self.build(recipe), opponent)

    def durations(self, like: Result | None) -> Durations:
        original, load = self.conditions.model.file.size, self.conditions.baseline.load_seconds
        size = like.size if like and like.size else original
        # A file with its weights inside loads more slowly than a trial with shared ones.
        own_load = max(like.load_seconds, load * size / original) if like else 0
        start = self.start_seconds + own_load
        reading = start + self.reading_seconds - self.timing.load_overlap * min(load, own_load)
        reading += self.builds.processes.timing_lock.usual_wait
        feed_seconds = like.feed_seconds if like else self.checker.reference.seconds_a_feed
        saving, python = size / _SAVED_BYTES, self.start_seconds - load
        publish = _PUBLISH_IN_STARTS * python + (size + original) / _COPIED_BYTES
        if like:
            replay = start + feed_seconds * len(self.builds.feeds.search)
            publish += _BUILDER_IN_STARTS * python + like.rebuild_seconds + saving + replay
        counts, seconds = zip(*(self._readings or [(0, 0.0)]), strict=True)
        return Durations(
            build=min(like.build_seconds, like.rebuild_seconds or math.inf) + saving if like else 0,
            reading=max(reading, median(seconds)),
            final_check=2 * start + self.checker.final_check_seconds(feed_seconds),
            publish=publish,
            readings=max(counts),
        )

    def check(self, candidate: Candidate) -> Result:
        with self.builds.processes.worker() as worker:
            return self._check(candidate, worker, 0)

    def compile(self, finalist: Finalist) -> Finalist:
        """A provider that cannot store its work still runs the model, and compiles at each load."""
        processes, context = self.builds.processes, self.spec.context
        if not processes.target.stores_context or context == "off":
            return finalist
        if "size" in self.spec.aims:
            return replace(finalist, uncompiled="the size that was searched is the plain model's")
        if processes.target.profile.context_options and not (
            (placed := finalist.placement) and placed.partitions == 1 and not placed.gap
        ):
            return replace(
                finalist, uncompiled="the provider stores only a model that it runs whole"
            )
        candidate, embedded = self.builds.build(finalist.recipe), context == "embedded"
        try:
            done = self._retried(
                lambda: compile_context(processes, self.compiled, candidate, embedded)
            )
        except ChildError as error:
            return replace(finalist, uncompiled=plain_error(str(error)))
        return replace(finalist, compiled=done.file.sha256)

    def shipped(self, finalist: Finalist) -> Candidate:
        candidate = self.builds.build(finalist.recipe)
        if finalist.compiled:
            candidate = stored_context(self.compiled, candidate)
        compiled = candidate.compiled.sha256 if candidate.compiled else ""
        if (candidate.fingerprint, compiled) != (finalist.fingerprint, finalist.compiled):
            raise OtherBytes(
                "The finalist's files are no longer those that were checked, so nothing was "
                "published. Start a new study with `autotune tune`."
            )
        return candidate

    def final_check(self, candidate: Candidate) -> FinalCheck:
        tail = self.searches and candidate.recipe.rounds
        check = self._retried(lambda: self.checker.final_check(candidate, tail=tail))
        if self.scorer and not check.violation(self.conditions.limits):
            failure = Findings(failure=self.scorer.held_out_failure(candidate))
            return replace(check, findings=check.findings + failure)
        return check

    def survives(self, candidate: Candidate) -> bool:
        return self.checker.survives(candidate)

    def confirm(
        self, candidate: Candidate, check: FinalCheck | None, first: int = 0
    ) -> Iterator[Reading]:
        timer, opponent = self.timing.final_timer(check), self.timing.opponent
        for index in itertools.count(first):
            start = time.monotonic()
            reading = self._retried(partial(_reading, timer, opponent, candidate, index))
            self._readings.append((index + 1, time.monotonic() - start))
            yield reading

    def _retried(self, step: Callable[[], T]) -> T:
        """A connection that drops is not the finalist's fault, and it took no result with it."""
        try:
            return step()
        except Crashed:
            if not self.spec.runner:
                raise
            return step()

    def _race(
        self, timing: RacingTiming, candidate: Candidate, worker: WorkerClient, best: Trial | None
    ) -> Result:
        """Check a candidate on a few feeds, race it, and check it on all if it has not lost."""
        leader = best if best and (best.gain > 1 or self.conditions.baseline.unfit) else None
        bar = best.gain if best else 0
        result = self._check(candidate, worker, bar, on_few_feeds=best is not None)
        if result.status != "measured":
            return result

        def opponent() -> Candidate:
            return self.build(leader.recipe) if leader else timing.opponent

        try:
            if not timing.has_opponent((leader or timing.opponent).recipe.key):
                timing.set_opponent(opponent())
            if best is None:
                return replace(result, readings=timing.trial(candidate, worker, 0))
            reading, lost = timing.race(candidate, worker, opponent)
        except ChildError as error:
            return Result.failed(error, "timing", candidate.fingerprint)
        if result.pruned and not lost:
            result = self._judge(candidate, worker, result)
        if result.status != "measured":
            return result
        readings = (reading.scaled(leader.gain if leader else 1),)
        return replace(
            result, readings=readings, pruned=lost, against=leader.number if leader else None
        )

    def _measure(self, candidate: Candidate, worker: WorkerClient, bar: float) -> Result:
        """Check a candidate and, only if it is right, time it."""
        result = self._check(candidate, worker, bar)
        if result.status != "measured":
            return result
        try:
            readings = self.timing.trial(candidate, worker, bar)
        except ChildError as error:
            return Result.failed(error, "timing", candidate.fingerprint)
        if reason := over_resource_limit(self.conditions.resource_limits, readings):
            result = replace(result, status="rejected", reason=reason, excess=1.0)
        return replace(result, readings=readings)

    def _check(
        self, candidate: Candidate, worker: WorkerClient, bar: float, *, on_few_feeds: bool = False
    ) -> Result:
        """Compile a candidate in the worker and hold it to a trial's limits.

        One that passes `on_few_feeds` counts as pruned until it has passed on all.
        """
        fingerprint, rules = candidate.fingerprint, self.placement_rules
        for limit in self.conditions.resource_limits:
            if limit.metric == "size" and (reason := limit.violation(candidate.file.size)):
                return Result("rejected", reason, fingerprint)
        try:
            seconds, placement, reason = rules.open(candidate, worker, self.timing.opponent, bar)
            if reason:
                log = refusal_log(worker, placement)
                return Result("rejected", reason, fingerprint, placement=placement, log=log)
            opened = Result("measured", "", fingerprint, load_seconds=seconds, placement=placement)
            if on_few_feeds and not rules.placer.own_rounding:
                errors = self.checker.search(candidate, worker, seconds=_FIRST_CHECK_SECONDS)
                # A few feeds can mislead either way, so only all of them can reject.
                if (excess := self.conditions.limits.for_search().excess(errors)) <= 0:
                    feed_seconds = self.checker.reference.seconds_a_feed
                    found = replace(opened, errors=errors, excess=excess, feed_seconds=feed_seconds)
                    return replace(found, pruned=True)
        except ChildError as error:
            return _failed_on_target(error, worker, fingerprint)
        return self._judge(candidate, worker, opened)

    def _judge(self, candidate: Candidate, worker: WorkerClient, opened: Result) -> Result:
        """Hold a candidate that the worker has open to the limits, on all search feeds."""
        fingerprint, rules = candidate.fingerprint, self.placement_rules
        limits = self.conditions.limits.for_search() if self.searches else self.conditions.limits
        # Other trials differ by rounding, and their finalists' long run is enough.
        drift = self.searches and candidate.recipe.lossy and self.checker.sees_drift
        if drift:
            limits = replace(limits, losses=limits.losses | {DRIFT: limits.error})
        # Elsewhere the whole error is wanted, to name a limit that would pass.
        stops_early = self.searches and not rules.placer.own_rounding
        stop_above = _STOP_ABOVE * limits.error if stops_early else math.inf
        try:
            start = time.perf_counter()
            errors = self.checker.search(candidate, worker, stop_above, drift=drift)
            feed_seconds = (time.perf_counter() - start) / (errors.feeds + STEPS * drift)
            placement = rules.placer.timed(candidate, worker)
        except ChildError as error:
            return _failed_on_target(error, worker, fingerprint)
        if self.scorer and not limits.violation(errors):
            try:
                score, drop = self.scorer.score(candidate)
            except ChildError as error:
                return Result.failed(error, "evaluator", fingerprint)
            errors = replace(errors, score=score, losses=errors.losses | {DROP: drop})
        reason = limits.violation(errors)
        return Result(
            status="rejected" if reason else "measured",
            reason=reason,
            fingerprint=fingerprint,
            errors=errors,
            excess=limits.excess(errors),
            load_seconds=opened.load_seconds,
            feed_seconds=feed_seconds,
            placement=placement,
        )


def _reading(
    timer: Timer[Candidate], opponent: Candidate, candidate: Candidate, index: int
) -> Reading:
    return next(timer.fresh(opponent, candidate, index))


def _failed_on_target(error: ChildError, worker: WorkerClient, fingerprint: str) -> Result:
    return replace(Result.failed(error, "target", fingerprint), log=error_lines(worker.log()))
