"""Running feeds through a candidate and comparing its outputs with the reference's."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from autotune.measure.child import ChildError
from autotune.measure.client import WorkerClient
from autotune.model.facts import ModelFacts
from autotune.model.feeds import Arrays, Feed, Feeds
from autotune.model.resize import batched, other_sizes
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.objective.tally import Errors, Tally
from autotune.spec import Spec
from autotune.trial.lab import Candidate, Lab
from autotune.trial.reference import Reference

T = TypeVar("T")
NOISE_HELD = "The model is random. Outputs are compared with its noise held fixed on both sides."

# Of the budget: for a trial, and so many times that for a finalist's held-out feeds.
_RATION = 0.02
_HELD_OUT_RATIONS = 7
# The feeds at other sizes, in units of one ordinary feed.
_RESIZED_FEEDS = 15
# Errors are scaled by a median over feeds, which takes a few to settle.
_LOOK_EVERY = 6


@dataclass(frozen=True)
class Vetting:
    """How a finalist did on what the search never saw."""

    held_out: Errors
    other_sizes: Errors
    shapes: tuple[str, ...]

    def breach(self, limits: Limits) -> str:
        """Say why the finalist is out, or return "" if it passed."""
        return limits.breach(self.held_out) or limits.breach(self.other_sizes)


class Checker:
    """Compares candidates with the reference.

    An emulator can take seconds a run, so there a check ends once it has used its ration of the
    budget, and the report counts the feeds that it saw.
    """

    def __init__(
        self, lab: Lab, worker: WorkerClient, spec: Spec, model: ModelFacts, feeds: Feeds
    ) -> None:
        self._lab = lab
        self._model = model
        self._feeds = feeds
        self._ration = _RATION * spec.budget if lab.target.emulated else math.inf
        self._reference = Reference(lab, worker, model, feeds)
        self.seconds_a_feed = self._reference.seconds_a_feed
        self.noise_held = bool(self._reference.held)
        random, own = self._reference.random, Rules.of(spec, model)
        self.random_outputs = tuple(name for name in random if not own.skips(name))
        self.rules = Rules.of(spec, model, random)

    def search(
        self, candidate: Candidate, worker: WorkerClient, hopeless: float = math.inf
    ) -> Errors:
        """Check a candidate, which the worker has loaded, on the search feeds.

        The check ends early once the error is `hopeless`.
        """
        if not self.noise_held:
            return self._compare(worker, hopeless)
        worker.run(self._feeds.search[0])
        with self._lab.worker() as steady:
            steady.open(self._reference.comparable(candidate), candidate.plan.data())
            return self._compare(steady, hopeless)

    def vetting_seconds(self, feed_seconds: float) -> float:
        """Estimate what the runs of `vet` take, for a candidate with this time a feed."""
        feeds = len(self._feeds.held_out) + _RESIZED_FEEDS
        own = min(feeds * feed_seconds, (_HELD_OUT_RATIONS + 1) * self._ration + 2 * feed_seconds)
        return feeds * self.seconds_a_feed + own

    def vet(self, candidate: Candidate) -> Vetting:
        """Check a finalist on the held-out feeds, and at other sizes."""
        held_out, shapes = Tally(self.rules), []
        lab, file = self._lab, self._reference.comparable(candidate)
        # Nothing is timed here, so the two sides work at once.
        with ThreadPoolExecutor(1) as aside, lab.host_worker() as reference, lab.worker() as worker:
            opened = aside.submit(self._reference.open, reference)
            worker.open(file, candidate.plan.data())
            opened.result()
            for feed in _rationed(self._feeds.held_out, _HELD_OUT_RATIONS * self._ration):
                due = aside.submit(self._reference.run, reference, feed)
                actual = worker.run(feed)
                held_out.add(feed, due.result(), actual)
            resized = held_out.pooling()
            for feed, expected in _rationed(self._resized(candidate), self._ration):
                shapes.append(feed.shape)
                resized.add(feed, expected, worker.run(feed))
        return Vetting(held_out.errors(), resized.errors(), tuple(shapes))

    def _resized(self, candidate: Candidate) -> Iterator[tuple[Feed, Arrays]]:
        """Yield the resized feeds that the reference accepts, with its outputs."""
        batch = candidate.plan.batch
        pending = other_sizes(self._feeds.typical, candidate.built.inputs or self._model.inputs)
        if batch > 1:
            pending.append(batched(self._feeds.typical, self._model.inputs, batch))
        while pending:
            with self._lab.host_worker() as reference:
                self._reference.open(reference)
                while pending and reference.alive:
                    feed = pending.pop(0)
                    try:
                        expected = reference.run(feed)
                    except ChildError:
                        continue
                    yield feed, expected

    def _compare(self, worker: WorkerClient, hopeless: float) -> Errors:
        tally = Tally(self.rules)
        known = zip(self._feeds.search, self._reference.outputs, strict=True)
        for count, (feed, expected) in enumerate(_rationed(known, self._ration), 1):
            tally.add(feed, expected, worker.run(feed))
            if count % _LOOK_EVERY == 0 and tally.errors().error > hopeless:
                break
        return tally.errors()


def _rationed(items: Iterable[T], seconds: float) -> Iterator[T]:
    end = time.monotonic() + seconds
    for item in items:
        yield item
        if time.monotonic() > end:
            return
