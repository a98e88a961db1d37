"""The evaluator of real studies: build, compile on the target, check, and time."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from autotune.builder.cache import BuildCache, Candidate
from autotune.errors import AutotuneError
from autotune.evaluate.check import DRIFT, Checker
from autotune.evaluate.compile import compile_context, stored_context
from autotune.evaluate.long_run import STEPS
from autotune.evaluate.placement_rules import PlacementRules, refusal_log
from autotune.evaluate.protocol import Durations, Readings
from autotune.evaluate.records import Conditions, FinalCheck, Finalist
from autotune.evaluate.scorer import Scorer
from autotune.evaluate.timing import Timing
from autotune.measure.child import ChildError, Crashed
from autotune.measure.client import WorkerClient
from autotune.objective.resource_limits import over_resource_limit
from autotune.objective.task import DROP
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.store.records import Result
from autotune.targets.readback import plain_error, telling_lines

T = TypeVar("T")

# A check ends early at this many times the limit.
_HOPELESS = 1.25


class OtherBytes(AutotuneError):
    """A finalist's recipe no longer gives the files that were checked."""


@dataclass(frozen=True)
class TargetEvaluator:
    """A `FinalEvaluator`, as `make_evaluator` puts it together.

    `start_seconds` are what the baseline takes to start, and `reading_seconds` a final reading.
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

    def build(self, recipe: Recipe) -> Candidate:
        return self.builds.build(recipe)

    def trial(self, recipe: Recipe, claim: Callable[[str], bool], bar: float) -> Result | None:
        start = time.monotonic()
        # The worker imports the runtime while the builder builds.
        with self.builds.processes.worker() as worker:
            try:
                candidate = self.build(recipe)
            except ChildError as error:
                return Result.failed(error, "build") if claim("") else None
            seconds = time.monotonic() - start
            if not claim(candidate.fingerprint):
                return None
            return replace(self._measure(candidate, worker, bar), build_seconds=seconds)

    def time(self, recipe: Recipe, against: Recipe | None = None) -> Readings:
        opponent = self.build(against) if against else None
        return self.timing.fresh(self.build(recipe), opponent)

    def durations(self, like: Result | None) -> Durations:
        start = self.start_seconds + (like.load_seconds if like else 0)
        feed_seconds = like.feed_seconds if like else self.checker.reference.seconds_a_feed
        return Durations(
            build=like.build_seconds if like else 0,
            reading=start + self.reading_seconds + self.builds.processes.timing_lock.usual_wait,
            final_check=2 * start + self.checker.final_check_seconds(feed_seconds),
        )

    def check(self, candidate: Candidate) -> Result:
        with self.builds.processes.worker() as worker:
            return self._check(candidate, worker, 0)

    def compile(self, finalist: Finalist) -> Finalist:
        """A provider that cannot store its work still runs the model, and compiles at each load."""
        processes, context = self.builds.processes, self.spec.context
        if not processes.target.profile.context or context == "off":
            return finalist
        if "size" in self.spec.aims:
            return replace(finalist, uncompiled="the size that was searched is the plain model's")
        candidate, embedded = self.build(finalist.recipe), context == "embedded"
        try:
            done = self._retried(
                lambda: compile_context(processes, self.compiled, candidate, embedded)
            )
        except ChildError as error:
            return replace(finalist, uncompiled=plain_error(str(error)))
        return replace(finalist, compiled=done.file.sha256)

    def shipped(self, finalist: Finalist) -> Candidate:
        candidate = self.build(finalist.recipe)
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
        return self._retried(lambda: self.checker.final_check(candidate))

    def survives(self, candidate: Candidate) -> bool:
        return self.checker.survives(candidate)

    def confirm(self, candidate: Candidate, check: FinalCheck | None, count: int) -> Readings:
        timer = self.timing.final_timer(check, count)
        return self._retried(lambda: timer.fresh(self.timing.opponent, candidate, count))

    def _retried(self, step: Callable[[], T]) -> T:
        """A connection that drops is not the finalist's fault, and it took no result with it."""
        try:
            return step()
        except Crashed:
            if not self.spec.runner:
                raise
            return step()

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

    def _check(self, candidate: Candidate, worker: WorkerClient, bar: float) -> Result:
        """Compile a candidate in the worker and hold it to a trial's limits."""
        fingerprint, rules = candidate.fingerprint, self.placement_rules
        for limit in self.conditions.resource_limits:
            if limit.metric == "size" and (reason := limit.violation(candidate.file.size)):
                return Result("rejected", reason, fingerprint)
        limits = self.conditions.limits.for_search() if self.searches else self.conditions.limits
        # Other trials differ by rounding, and their finalists' long run is enough.
        drift = self.searches and candidate.recipe.lossy and self.checker.sees_drift
        if drift:
            limits = replace(limits, losses=limits.losses | {DRIFT: limits.error})
        # Elsewhere the whole error is wanted, to name a limit that would pass.
        hasty = self.searches and not rules.placer.own_rounding
        hopeless = _HOPELESS * limits.error if hasty else math.inf
        try:
            seconds, placement, reason = rules.open(candidate, worker, self.timing.opponent, bar)
            if reason:
                log = refusal_log(worker, placement)
                return Result("rejected", reason, fingerprint, placement=placement, log=log)
            start = time.monotonic()
            errors = self.checker.search(candidate, worker, hopeless, drift=drift)
            feed_seconds = (time.monotonic() - start) / (errors.feeds + STEPS * drift)
            placement = rules.placer.timed(candidate, worker)
        except ChildError as error:
            failed = Result.failed(error, "target", fingerprint)
            return replace(failed, log=telling_lines(worker.log()))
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
            load_seconds=seconds,
            feed_seconds=feed_seconds,
            placement=placement,
        )
