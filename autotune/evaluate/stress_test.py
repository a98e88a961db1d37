"""Holding a finalist to the limits on stress inputs, wherever the original runs them."""

from __future__ import annotations

import copy
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from autotune.evaluate.records import Findings
from autotune.evaluate.reference import Reference
from autotune.measure.child import ChildError, RequestFailed
from autotune.measure.client import WorkerClient
from autotune.model.feeds import Arrays, Feed
from autotune.model.stress import EXTREME, Stress, first_sample, perturbed
from autotune.objective.errors import Errors, ErrorTracker, all_finite
from autotune.objective.limits import Limits
from autotune.targets.readback import plain_error


@dataclass
class Stressed:
    """The pooled errors, the inputs that passed by kind, and the one that `failed`, if any."""

    tracker: ErrorTracker
    passed: Counter[str] = field(default_factory=Counter)
    shapes: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    failed: Stress | None = None


@dataclass(frozen=True)
class StressTest:
    """`known` has the errors on real feeds, whose outputs set the scale.

    Only a finalist that is `exact` must pass on extreme values. For others they become caveats,
    and so do large values for one that is `more_exact` on them than the original.
    """

    reference: Reference
    limits: Limits
    known: ErrorTracker
    exact: bool
    more_exact: bool = False

    def run(
        self,
        worker: WorkerClient,
        inputs: Sequence[Stress],
        seconds: float,
        opened: WorkerClient | None = None,
    ) -> Stressed:
        """Try the inputs in order, until one fails or the time is up.

        The reference runs in the worker that has it `opened`, or else in a new one.
        """
        result, pending = Stressed(self.known.with_same_scale()), list(inputs)
        end, caveats = time.monotonic() + seconds, dict[str, str]()
        for stress, feed, expected, control in self._accepted(pending, opened):
            extreme = stress.kind in EXTREME
            tracker = self.known.with_same_scale() if extreme else copy.deepcopy(result.tracker)
            try:
                breach = self._breach(tracker, stress, feed, expected, worker.run(feed), control)
            except RequestFailed as error:
                breach = f"it fails on {feed.name}: {plain_error(str(error))}"
                if stress.broadcasts:
                    caveats.setdefault("", f"unlike the original, {breach:.200}")
                    continue
            excused = not self.exact or (self.more_exact and stress.kind == "large values")
            if breach and extreme and excused:
                caveats.setdefault(stress.kind, f"on values far beyond the feeds', {breach}")
            elif breach:
                result.findings, result.failed = Findings(failure=breach), stress
                return result
            elif breach is not None:
                result.tracker = result.tracker if extreme else tracker
                result.passed[stress.kind] += 1
                result.shapes += [feed.shape] * (stress.kind == "other sizes")
            if time.monotonic() > end:
                break
        kinds = ", ".join(dict.fromkeys(stress.kind for stress in pending))
        skipped = (f"{len(pending)} stress inputs for which there was no time ({kinds})",)
        result.findings = Findings(caveats=(*caveats.values(),), unchecked=skipped * bool(pending))
        return result

    def _accepted(
        self, pending: list[Stress], opened: WorkerClient | None
    ) -> Iterator[tuple[Stress, Feed, Arrays, WorkerClient]]:
        """Take inputs off the list, and yield those that the reference runs, with its outputs."""
        while pending:
            with opened if opened and opened.alive else self.reference.opened() as worker:
                while pending and worker.alive:
                    stress = pending.pop(0)
                    feed = stress.make()
                    try:
                        expected = _judged(stress, worker.run(feed))
                    except ChildError:
                        continue
                    if stress.kind not in EXTREME or all_finite(expected):
                        yield stress, feed, expected, worker

    def _breach(
        self,
        tracker: ErrorTracker,
        stress: Stress,
        feed: Feed,
        expected: Arrays,
        actual: Arrays,
        control: WorkerClient,
    ) -> str | None:
        """Say how the limits are broken; None if the original is no more stable on this input."""
        self._add(tracker, feed, expected, _judged(stress, actual))
        errors = tracker.errors()
        if stress.kind not in EXTREME:  # Shares of values are judged at the end, over all inputs.
            shares = self.known.rules.shares
            losses = {label: loss for label, loss in errors.losses.items() if label not in shares}
            mismatches = 0 if self.limits.mismatches else errors.mismatches
            errors = replace(errors, mismatches=mismatches, losses=losses)
        if not (breach := self.limits.violation(errors)):
            return ""
        with suppress(ChildError):
            for noise in self._noise(stress, feed, expected, control):
                if self.limits.explained(errors, noise):
                    return None
        return breach if feed.name in breach else f"on {feed.name}, {breach}"

    def _add(self, tracker: ErrorTracker, feed: Feed, expected: Arrays, actual: Arrays) -> None:
        """An input that is resized apart from its mask leaves only an output's shape to compare."""
        unmarked = self.known.rules.unmarked(feed, expected)
        alike = {n for n in unmarked if n in actual and actual[n].shape == expected[n].shape}
        sides = ({n: a for n, a in side.items() if n not in alike} for side in (expected, actual))
        tracker.add(feed, *sides)

    def _noise(
        self, stress: Stress, feed: Feed, expected: Arrays, control: WorkerClient
    ) -> Iterator[Errors]:
        """Measure what rounding alone does: in the last bit, and in the session used today."""

        def errors(outputs: Arrays) -> Errors:
            tracker = self.known.with_same_scale()
            self._add(tracker, feed, expected, _judged(stress, outputs))
            return tracker.errors()

        yield errors(control.run(perturbed(feed)))
        if stress.kind in EXTREME and self.exact:
            with self.reference.opened(optimized=True) as default:
                yield errors(default.run(feed))


def _judged(stress: Stress, outputs: Arrays) -> Arrays:
    return first_sample(outputs, stress.batch) if stress.batch else outputs
