"""Running feeds through a candidate and comparing its outputs with the reference's."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from autotune.builder.processes import Candidate, Processes
from autotune.evaluate.long_run import STEPS, LongRun
from autotune.evaluate.records import REVISION, FinalCheck, Findings
from autotune.evaluate.reference import Reference
from autotune.evaluate.stress_test import StressTest
from autotune.measure.client import WorkerClient
from autotune.model.facts import ModelFacts
from autotune.model.feeds import Feeds
from autotune.model.resize import batched, free_axes
from autotune.model.state import find_state, named_state
from autotune.model.stream import Stream
from autotune.model.stress import EXTREME, Stress, stress_inputs
from autotune.objective.errors import Errors, ErrorTracker
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.spec import Spec

T = TypeVar("T")
NOISE_HELD = "The model is random. Outputs are compared with its noise held fixed on both sides."
# The label of a lossy trial's loss over a long run.
DRIFT = "error on its own state"

# Of the budget: for a trial on an emulator, and so many times that for the held-out feeds.
_RATION = 0.02
_HELD_OUT_RATIONS = 7
# Of the budget: for the stress inputs, and for each side of a long run. Neither gets less than
# the floor, in seconds.
_STRESS_SHARE = 0.05
_LONG_RUN_SHARE = 0.08
_FLOOR = 5.0
# A lossy trial gets a long run of its own if that takes no more seconds than this.
_QUICK_LONG_RUN = 3.0
# What the stress inputs usually take, in units of one ordinary feed.
_STRESS_FEEDS = 25
# Errors are scaled by a median over feeds, which takes a few to settle.
_LOOK_EVERY = 6
_ROUNDING = 1e-3
# A run that is shorter than this is too easily disturbed to be timed only once.
_REPEAT_SECONDS = 0.02


class Checker:
    """Compares candidates with the reference.

    An emulator can take seconds a run, so there a check ends once it has used its ration of the
    budget, and the report counts the feeds that it saw.
    """

    def __init__(
        self,
        processes: Processes,
        worker: WorkerClient,
        spec: Spec,
        model: ModelFacts,
        feeds: Feeds,
    ) -> None:
        self._processes = processes
        self._model = model
        self._feeds = feeds
        self._ration = _RATION * spec.budget if processes.target.emulated else math.inf
        named = named_state(spec.state, model)
        self.reference = Reference(processes, worker, model, feeds)
        self.seconds_a_feed = self.reference.seconds_a_feed
        self.noise_held = bool(self.reference.held)
        random, own = self.reference.random, Rules.of(spec, model)
        self.random_outputs = tuple(name for name in random if not own.skips(name))
        self.rules = Rules.of(spec, model, random)
        self.state = find_state(model, feeds, self.reference.outputs, named)
        self._stress_seconds = min(self._ration, max(_FLOOR, _STRESS_SHARE * spec.budget))
        self._long_seconds = min(self._ration, max(_FLOOR, _LONG_RUN_SHARE * spec.budget))
        self._long_runs: dict[bool, LongRun] = {}
        self._failed: Stress | None = None

    def search(
        self,
        candidate: Candidate,
        worker: WorkerClient,
        hopeless: float = math.inf,
        *,
        drift: bool = False,
    ) -> Errors:
        """Check a candidate, which the worker has loaded, on the search feeds.

        The check ends early once the error is `hopeless`. With `drift` it adds a quick long run.
        """
        if not self.noise_held:
            return self._compare(worker, hopeless, drift=drift)
        worker.run(self._feeds.search[0])
        with self._processes.worker() as steady:
            steady.open(self.reference.comparable(candidate), candidate.plan.data())
            return self._compare(steady, hopeless, drift=drift)

    @property
    def sees_drift(self) -> bool:
        """Whether the model surely has state, and is fast enough for a long run in every trial."""
        sure = self.state and not any(pair.guessed for pair in self.state)
        quick = (
            STEPS * self.seconds_a_feed < _QUICK_LONG_RUN and not self._processes.target.emulated
        )
        return bool(sure and quick)

    def vetting_seconds(self, feed_seconds: float) -> float:
        """Estimate what the runs of `vet` take, for a candidate with this time a feed."""
        both, count = self.seconds_a_feed + feed_seconds, len(self._feeds.weights)
        own = min(count * feed_seconds, _HELD_OUT_RATIONS * self._ration + feed_seconds)
        stress = min(_STRESS_FEEDS * both, self._stress_seconds + both)
        steps = self._long_run(final=True).needed if self.state else 0
        long_run = min(steps * both, 2 * self._long_seconds)
        return count * self.seconds_a_feed + own + stress + long_run

    def vet(self, candidate: Candidate, limits: Limits) -> FinalCheck:
        """Check a finalist on the held-out feeds, on stress inputs, and on its own state."""
        self._failed = None
        with self._processes.worker() as worker:
            held_out, seconds = self._held_out(candidate, worker)
            errors = held_out.errors()
            vetting = FinalCheck(errors, Errors(), (), seconds=seconds, revision=REVISION)
            if limits.breach(errors):
                return vetting
            test = self._stress_test(candidate, limits, held_out)
            stressed = test.run(worker, self._stress_inputs(candidate), self._stress_seconds)
            findings, state, self._failed = stressed.findings, None, stressed.failed
            if self.state and not findings.failure:
                state, more = self._long_run(final=True).judge(worker, limits)
                findings += more
        if not stressed.shapes and self._needs_other_sizes(candidate):
            findings += Findings(
                doubts=("it has free axes, and could be checked at one size only",)
            )
        return replace(
            vetting,
            other_sizes=stressed.tracker.errors(),
            shapes=tuple(stressed.shapes),
            stress=dict(stressed.passed),
            state=state,
            findings=findings,
        )

    @property
    def failed_under_stress(self) -> bool:
        """Whether a stress input is what put the last finalist out."""
        return self._failed is not None

    def survives(self, candidate: Candidate, limits: Limits) -> bool:
        """Try another candidate on the stress input that the last finalist failed on."""
        assert self._failed is not None
        with self._processes.worker() as worker:
            worker.open(self.reference.comparable(candidate), candidate.plan.data())
            test = self._stress_test(candidate, limits, ErrorTracker(self.rules))
            return test.run(worker, [self._failed], math.inf).failed is None

    def _held_out(
        self, candidate: Candidate, worker: WorkerClient
    ) -> tuple[ErrorTracker, tuple[tuple[float, float], ...]]:
        """Open a candidate and compare it. Also give both sides' seconds on every feed."""
        tracker, feeds, reference, own = ErrorTracker(self.rules), self._feeds, self.reference, {}
        file, emulated = reference.comparable(candidate), self._processes.target.emulated
        # These times only group the feeds, so the two sides can work at once.
        with ThreadPoolExecutor(1) as aside, self._processes.host_worker() as other:
            opened = aside.submit(reference.open, other)
            worker.open(file, candidate.plan.data())
            opened.result()
            # The search feeds go first, and one of them twice, since a session's first run is slow.
            for feed in () if emulated else (feeds.typical, *feeds.search):
                due = aside.submit(reference.run, other, feed, _REPEAT_SECONDS)
                own[feed] = worker.timed_run(feed, _REPEAT_SECONDS)[1]
                due.result()
            for feed in _rationed(feeds.held_out, _HELD_OUT_RATIONS * self._ration):
                due = aside.submit(reference.run, other, feed, _REPEAT_SECONDS)
                actual, own[feed] = worker.timed_run(feed, _REPEAT_SECONDS)
                tracker.add(feed, due.result(), actual)
        every = () if emulated else feeds.weights
        return tracker, tuple((round(reference.seconds[f], 7), round(own[f], 7)) for f in every)

    def _stress_test(
        self, candidate: Candidate, limits: Limits, held_out: ErrorTracker
    ) -> StressTest:
        errors = held_out.errors()
        rounds = (
            candidate.recipe.lossy or self._processes.target.offloads or errors.error > _ROUNDING
        )
        known = held_out if errors.feeds else self.reference.scale(self.rules)
        return StressTest(self.reference, limits, known, exact=not rounds)

    def _stress_inputs(self, candidate: Candidate) -> list[Stress]:
        feeds, model = self._feeds, self._model
        found = stress_inputs(feeds, candidate.built.inputs or model.inputs)
        if (batch := candidate.plan.batch) > 1:
            served = partial(batched, feeds.typical, model.inputs, batch)
            found.insert(0, Stress("other sizes", served))
        # How the user's own model bears extreme values is not for a study to judge.
        own = candidate.built.file.sha256 == model.file.sha256 and not candidate.recipe.session
        return [each for each in found if not (own and each.kind in EXTREME)]

    def _needs_other_sizes(self, candidate: Candidate) -> bool:
        free = free_axes(self._feeds.typical, candidate.built.inputs or self._model.inputs)
        rebuilt = candidate.built.file.sha256 != self._model.file.sha256
        return bool(free) and rebuilt and len({feed.shape for feed in self._feeds.weights}) == 1

    def _long_run(self, *, final: bool) -> LongRun:
        """Give the long run of finalists, or the shorter one of trials, which sees search feeds."""
        if final not in self._long_runs:
            feeds, reference = self._feeds, self.reference
            among = [*feeds.held_out, *feeds.search] if final else feeds.search
            stream = Stream(self.state, feeds, reference.outputs, among)
            seconds = self._long_seconds if final else _QUICK_LONG_RUN
            self._long_runs[final] = LongRun(
                reference, self.rules, self.state, stream, seconds, extended=final
            )
        return self._long_runs[final]

    def _compare(self, worker: WorkerClient, hopeless: float, *, drift: bool) -> Errors:
        tracker = ErrorTracker(self.rules)
        known = zip(self._feeds.search, self.reference.outputs, strict=True)
        for count, (feed, expected) in enumerate(_rationed(known, self._ration), 1):
            tracker.add(feed, expected, worker.run(feed))
            if count % _LOOK_EVERY == 0 and tracker.errors().error > hopeless:
                return tracker.errors()
        errors = tracker.errors()
        if drift and not errors.fault:
            later = self._long_run(final=False).errors(worker)[1]
            loss = 1.0 if later.fault else min(later.error, 1.0)
            return replace(errors, losses=errors.losses | {DRIFT: loss})
        return errors


def _rationed(items: Iterable[T], seconds: float) -> Iterator[T]:
    end = time.monotonic() + seconds
    for item in items:
        yield item
        if time.monotonic() > end:
            return
