"""Running feeds through a candidate and comparing its outputs with the reference's."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median, quantiles
from typing import TypeVar

from autotune.builder.cache import Candidate
from autotune.builder.processes import Processes
from autotune.evaluate.long_run import STEPS, LongRun, untried
from autotune.evaluate.records import REVISION, FinalCheck, Findings
from autotune.evaluate.reference import Reference
from autotune.evaluate.sequences import sequence_errors
from autotune.evaluate.stress_test import StressTest
from autotune.measure.child import HUGE_PAGES
from autotune.measure.client import WorkerClient
from autotune.model.facts import ModelFacts, Port
from autotune.model.feeds import Arrays, Feed
from autotune.model.resize import batched, free_axes
from autotune.model.state import Feedback, State
from autotune.model.stream import Stream
from autotune.model.stress import EXTREME, Stress, stress_inputs
from autotune.objective.errors import Errors, ErrorTracker
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.space.caveats import FOURIER

T = TypeVar("T")
# The label of a lossy trial's loss over a long run.
DRIFT = "error on its own state"

# Of the budget: for a trial on an emulator, and so many times that for the held-out feeds.
_SLOW_SHARE = 0.02
_HELD_OUT_TRIALS = 7
# Of the budget: for the stress inputs, and for each side of a long run. Neither gets less than
# the floor, in seconds.
_STRESS_SHARE = 0.05
_LONG_RUN_SHARE = 0.08
_FLOOR = 5.0
# A lossy trial gets a long run of its own if that takes no more seconds than this.
_QUICK_LONG_RUN = 3.0
# What the stress inputs usually take, in units of one ordinary feed.
_STRESS_FEEDS = 25
# The same for recorded sequences, whose state has to travel to the workers and back.
_SEQUENCE_STEPS = 250
# Errors are scaled by a median over feeds, which takes a few to settle.
_LOOK_EVERY = 6
_ROUNDING = 1e-3
# A run that is shorter than this is too easily disturbed to be timed only once.
_REPEAT_SECONDS = 0.02
# The reference's outputs on all feeds are kept for the next finalist, if they fit these bytes.
_KEPT_BYTES = 128 << 20
# Search feeds that take these seconds are not timed again, if the quartiles of the two sides'
# ratio on so many held-out feeds are this close.
_WORTH_SPARING, _FEWEST_RATIOS, _STEADY = 2.0, 8, 1.3


def compare(
    reference: Reference,
    rules: Rules,
    worker: WorkerClient,
    seconds: float,
    stop_above: float = math.inf,
) -> Errors:
    """Compare a worker's model on the search feeds, until time is up or the error is too large."""
    tracker, known = (
        ErrorTracker(rules),
        zip(reference.feeds.search, reference.outputs, strict=True),
    )
    for count, (feed, expected) in enumerate(_for_seconds(known, seconds), 1):
        tracker.add(feed, expected, worker.run(feed))
        if count % _LOOK_EVERY == 0 and tracker.errors().error > stop_above:
            break
    return tracker.errors()


@dataclass(frozen=True)
class CheckTimes:
    """The seconds that a trial's check, the stress inputs and each side of a long run may take."""

    trial: float
    stress: float
    long_run: float

    @classmethod
    def of(cls, budget: float, *, slow: bool) -> CheckTimes:
        """Share out a budget. An emulator is `slow`: there even real feeds are left out."""
        trial = _SLOW_SHARE * budget if slow else math.inf
        stress, long_run = (max(_FLOOR, s * budget) for s in (_STRESS_SHARE, _LONG_RUN_SHARE))
        return cls(trial, min(trial, stress), min(trial, long_run))

    @property
    def every_feed(self) -> bool:
        """Whether there is time to run every feed."""
        return math.isinf(self.trial)


@dataclass
class Checker:
    """Compares candidates with the reference. `own_rounding` is as the target's `Placer` has it."""

    processes: Processes
    model: ModelFacts
    reference: Reference
    rules: Rules
    limits: Limits
    state: State
    times: CheckTimes
    own_rounding: bool
    _long_runs: dict[tuple[tuple[Feedback, ...], bool], LongRun] = field(default_factory=dict)
    _failed: Stress | None = None
    _expected: dict[Feed, Arrays] = field(default_factory=dict)

    def search(
        self,
        candidate: Candidate,
        worker: WorkerClient,
        stop_above: float = math.inf,
        *,
        drift: bool = False,
        seconds: float = math.inf,
    ) -> Errors:
        """Check a candidate, which the worker has loaded, on the search feeds.

        The check ends early after some `seconds`, or once the error passes `stop_above`. With
        `drift` it adds a quick long run.
        """
        with self.reference.comparable_in(worker, candidate) as checked:
            seconds = min(seconds, self.times.trial)
            errors = compare(self.reference, self.rules, checked, seconds, stop_above)
            if not drift or errors.fault or errors.error > stop_above:
                return errors
            later = self._long_run(self.state.certain, final=False).errors(checked)[1]
        loss = 1.0 if later.fault else min(later.error, 1.0)
        return replace(errors, losses=errors.losses | {DRIFT: loss})

    @property
    def sees_drift(self) -> bool:
        """Whether the model surely has state, and is fast enough for a long run in every trial."""
        quick = STEPS * self.reference.seconds_a_feed < _QUICK_LONG_RUN and self.times.every_feed
        return bool(self.state.certain and quick)

    def final_check_seconds(self, feed_seconds: float) -> float:
        """Estimate what the runs of `final_check` take, for a candidate with this time a feed."""
        both, count = (
            self.reference.seconds_a_feed + feed_seconds,
            len(self.reference.feeds.weights),
        )
        own = min(count * feed_seconds, _HELD_OUT_TRIALS * self.times.trial + feed_seconds)
        stress = min(_STRESS_FEEDS * both, self.times.stress + both)
        steps = (self._long_run(pairs, final=True).needed for pairs in self.state.runs)
        long_run = sum(min(each * both, 2 * self.times.long_run) for each in steps)
        if self.reference.feeds.sequences:
            long_run += min(_SEQUENCE_STEPS * both, self.times.stress)
        unseen = count - len(self._expected)
        return unseen * self.reference.seconds_a_feed + own + stress + long_run

    def final_check(self, candidate: Candidate, *, tail: bool = False) -> FinalCheck:
        """Check a finalist on the held-out feeds, on stress inputs, and on its own state.

        It ends after the feeds if they break the limits, or if their `tail` counts and does.
        """
        self._failed = None
        processes = self.processes
        with processes.worker(allocator=HUGE_PAGES) as worker, processes.host_worker() as control:
            held_out, seconds = self._held_out(candidate, worker, control)
            errors = held_out.errors()
            check = FinalCheck(errors, Errors(), (), seconds=seconds, revision=REVISION)
            if (self.limits.with_tail() if tail else self.limits).violation(errors):
                return check
            test = self._stress_test(candidate, held_out)
            stressed = test.run(worker, self._stress_inputs(candidate), self.times.stress, control)
            control.close()
            findings, state, self._failed = stressed.findings, None, stressed.failed
            for pairs in self.state.runs:
                if not findings.failure:
                    run, more = self._long_run(pairs, final=True).judge(worker, self.limits)
                    state, findings = state or run, findings + more
            # Where the long run is in doubt, rounding alone may take a sequence as far off.
            if self.reference.feeds.sequences and not (findings.failure or findings.doubts):
                replayed = self._sequences(worker)
                findings += Findings(failure=self.limits.violation(replayed))
                check = replace(check, sequence_steps=replayed.feeds)
        if not stressed.shapes and self._needs_other_sizes(candidate):
            findings += Findings(
                doubts=("it has free axes, and could be checked at one size only",)
            )
        return replace(
            check,
            other_sizes=stressed.tracker.errors(),
            shapes=tuple(stressed.shapes),
            stress=dict(stressed.passed),
            state=state,
            findings=findings + untried(self.state),
            failed_under_stress=stressed.failed is not None,
        )

    def survives(self, candidate: Candidate) -> bool:
        """Try another candidate on the stress input that the last finalist failed on."""
        assert self._failed is not None
        with self.processes.worker() as worker:
            worker.open(self.reference.comparable(candidate), candidate.plan.data())
            test = self._stress_test(candidate, ErrorTracker(self.rules))
            return test.run(worker, [self._failed], math.inf).failed is None

    def _held_out(
        self, candidate: Candidate, worker: WorkerClient, other: WorkerClient
    ) -> tuple[ErrorTracker, tuple[tuple[float, float], ...]]:
        """Open a candidate, and the reference in the `other` worker, and compare them.

        Also give both sides' seconds on every feed.
        """
        reference, feeds = self.reference, self.reference.feeds
        tracker, own = ErrorTracker(self.rules), dict[Feed, float]()
        file, timed = reference.comparable(candidate), self.times.every_feed
        largest = max(sum(a.nbytes for a in each.values()) for each in reference.outputs)
        known, expected = self._expected, dict[Feed, Arrays]()
        # These times only group the feeds, so the two sides can work at once.
        with ThreadPoolExecutor(1) as aside, ExitStack() as on_failure:
            on_failure.enter_context(other)
            opened = aside.submit(reference.open, other)
            worker.open(file, candidate.plan.data())
            opened.result()

            def both(feed: Feed) -> tuple[Arrays, Arrays]:
                loaded = Feed(feed.name, feed.arrays)  # Only this thread may read files.
                if feed in known:
                    actual, own[feed] = worker.timed_run(loaded, _REPEAT_SECONDS)
                    return known[feed], actual
                due = aside.submit(reference.run, other, feed, _REPEAT_SECONDS, loaded)
                actual, own[feed] = worker.timed_run(loaded, _REPEAT_SECONDS)
                if largest * len(feeds.weights) <= _KEPT_BYTES:
                    expected[feed] = due.result()
                return due.result(), actual

            if timed:  # A session's first run is slow.
                both(feeds.typical)
            for feed in _for_seconds(feeds.held_out, _HELD_OUT_TRIALS * self.times.trial):
                tracker.add(feed, *both(feed))
            ratios = [own[feed] / reference.seconds[feed] for feed in feeds.held_out if timed]
            if _predicts(ratios, len(feeds.search) * reference.seconds_a_feed):
                own |= {feed: median(ratios) * reference.seconds[feed] for feed in feeds.search}
            elif timed:
                for feed in feeds.search:
                    both(feed)
            on_failure.pop_all()
        self._expected |= expected
        every = feeds.weights if timed else ()
        return tracker, tuple((round(reference.seconds[f], 7), round(own[f], 7)) for f in every)

    def _sequences(self, worker: WorkerClient) -> Errors:
        files, seconds = self.reference.feeds.sequences, self.times.stress
        with self.reference.opened() as control:
            return sequence_errors(files, control, worker, self.rules, seconds)

    def _stress_test(self, candidate: Candidate, held_out: ErrorTracker) -> StressTest:
        errors = held_out.errors()
        rounds = candidate.recipe.lossy or self.own_rounding or errors.error > _ROUNDING
        known = held_out if errors.feeds else self.reference.scale(self.rules)
        more_exact = FOURIER in candidate.built.changes
        return StressTest(self.reference, self.limits, known, not rounds, more_exact)

    def _stress_inputs(self, candidate: Candidate) -> list[Stress]:
        feeds, model = self.reference.feeds, self.model
        found = stress_inputs(feeds, self._inputs_of(candidate), candidate.recipe.input_bounds)
        if (batch := candidate.plan.batch) > 1:
            served = partial(batched, feeds.typical, model.inputs, batch)
            found.insert(0, Stress("other sizes", served))
        # The unchanged model is not tested on extreme values.
        own = candidate.built.file.sha256 == model.file.sha256 and not candidate.recipe.session
        return [each for each in found if not (own and each.kind in EXTREME)]

    def _inputs_of(self, candidate: Candidate) -> Sequence[Port]:
        """Give its inputs, with no free axes if it takes no sizes beyond those of the feeds."""
        inputs, shapes = (
            candidate.built.inputs or self.model.inputs,
            self.reference.feeds.typical.shapes,
        )
        if not candidate.recipe.bounds_shapes:
            return inputs
        return [replace(port, shape=shapes.get(port.name, port.shape)) for port in inputs]

    def _needs_other_sizes(self, candidate: Candidate) -> bool:
        free = free_axes(self.reference.feeds.typical, self._inputs_of(candidate))
        rebuilt = candidate.built.file.sha256 != self.model.file.sha256
        return (
            bool(free)
            and rebuilt
            and len({feed.shape for feed in self.reference.feeds.weights}) == 1
        )

    def _long_run(self, pairs: tuple[Feedback, ...], *, final: bool) -> LongRun:
        """Give the long run of finalists, or the shorter one of trials, which sees search feeds."""
        if (pairs, final) not in self._long_runs:
            feeds, reference = self.reference.feeds, self.reference
            among = [*feeds.held_out, *feeds.search] if final else feeds.search
            stream = Stream(pairs, feeds, reference.outputs, among)
            seconds = self.times.long_run if final else _QUICK_LONG_RUN
            self._long_runs[pairs, final] = LongRun(
                reference, self.rules, pairs, stream, seconds, extended=final
            )
        return self._long_runs[pairs, final]


def _predicts(ratios: Sequence[float], seconds: float) -> bool:
    """Tell whether a candidate's times follow the reference's, so that some runs can be spared."""
    if seconds < _WORTH_SPARING or len(ratios) < _FEWEST_RATIOS:
        return False
    low, _, high = quantiles(ratios)
    return high < _STEADY * low


def _for_seconds(items: Iterable[T], seconds: float) -> Iterator[T]:
    end = time.monotonic() + seconds
    for item in items:
        yield item
        if time.monotonic() > end:
            return
