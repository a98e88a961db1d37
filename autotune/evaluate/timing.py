"""How candidates are measured against the baseline: by paired times, or on an emulator without."""

from __future__ import annotations

import itertools
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from autotune.builder.cache import Candidate
from autotune.evaluate.loaded import TIMED_LOADS, Loader
from autotune.evaluate.placement import Placer
from autotune.evaluate.protocol import Readings
from autotune.evaluate.records import FinalCheck
from autotune.evaluate.reference import Reference
from autotune.evaluate.timer import Timer
from autotune.evaluate.workload import Workload
from autotune.measure.client import WorkerClient
from autotune.measure.replies import NodeRun
from autotune.model.feeds import Feed
from autotune.objective.objective import MAX_PROCESS_PAIRS, Objective
from autotune.targets.plan import Plan

PROFILED_RUNS = 3


class Timing:
    """Measures what needs no clock: sizes, placement and compile time. That holds on an emulator.

    `opponent` is the baseline, or a session on the CPU if that does not run. The `worker` has it
    open, and keeps it for all trials.
    """

    def __init__(
        self,
        loader: Loader,
        opponent: Candidate,
        worker: WorkerClient,
        objectives: tuple[Objective, ...],
        feeds: tuple[Feed, ...] = (),
    ) -> None:
        self.opponent = opponent
        self.load_overlap = loader.overlap
        self._loader = loader
        self._objectives = objectives
        self._feeds = feeds
        self._loaded_opponent = loader.hold(worker, opponent, feeds)
        self._timer: Timer[Candidate] = Timer(partial(loader.fresh, [feeds]), (), 0.0)
        self._warm_seconds = self._loaded_opponent.warm_up()
        self._by_latency = [objective.metric for objective in objectives] == ["latency"]
        self.footprint = self._loaded_opponent.footprint()

    def worker(self, plan: Plan) -> AbstractContextManager[WorkerClient]:
        """Give a process in which to open a trial with this plan."""
        return self._loader.processes.worker()

    def trial(self, candidate: Candidate, worker: WorkerClient, bar: float) -> Readings:
        """Measure a candidate that a worker has open. `bar` is the best gain so far."""
        if any(objective.fresh_pairs for objective in self._objectives):
            worker.close()
            return self.fresh(candidate)
        if not self._loaded_opponent.worker.alive:  # A deadline or a hang has ended it.
            self._open_opponent(self.opponent, self._loader.processes.worker())
        self._prepare(candidate, worker)
        (loaded := self._loader.hold(worker, candidate, self._feeds)).warm_up()
        return (self._timer.read(self._loaded_opponent, loaded, bar * self._by_latency),)

    def fresh(self, candidate: Candidate, opponent: Candidate | None = None) -> Readings:
        """Take the fewest readings in fresh processes. A clear loss to an `opponent` ends one."""
        count = max(1, *(objective.fresh_pairs for objective in self._objectives))
        bar = float(bool(opponent) and self._by_latency)
        readings = self._timer.fresh(opponent or self.opponent, candidate, TIMED_LOADS, bar)
        return (*itertools.islice(readings, count),)

    def final_timer(self, check: FinalCheck | None = None) -> Timer[Candidate]:
        """Make the timer of a confirmation, whose readings take other feeds of each stratum."""
        return self._timer

    def profile(self, candidate: Candidate) -> list[NodeRun]:
        """Give the time of each node in `PROFILED_RUNS` runs."""
        return []

    def _open_opponent(self, opponent: Candidate, worker: WorkerClient) -> None:
        self._loaded_opponent.worker.close()
        worker.open(opponent.file, opponent.plan.data())
        self._loaded_opponent = self._loader.hold(worker, opponent, self._feeds)

    def _prepare(self, candidate: Candidate, worker: WorkerClient) -> None:
        pass


class PairedTiming(Timing):
    """Also times both sides, in alternating blocks on a sample of the feeds."""

    def __init__(
        self,
        loader: Loader,
        opponent: Candidate,
        worker: WorkerClient,
        objectives: tuple[Objective, ...],
        reference: Reference,
        placer: Placer,
    ) -> None:
        workload = Workload.for_search(reference.feeds, reference.seconds)
        super().__init__(loader, opponent, worker, objectives, workload.draws(1)[0])
        self._reference = reference
        self._placer = placer
        slots, start = workload.slots(self._warm_seconds), time.perf_counter()
        for index, slot in enumerate(slots):
            self._loaded_opponent.block(index, slot.runs, slot.warm_up)
        self._timer = replace(
            self._timer,
            slots=slots,
            round_seconds=4 * (time.perf_counter() - start) / len(slots),
            min_runs=max(objective.min_runs for objective in objectives),
            bursts=any(objective.metric == "throughput" for objective in objectives),
            lock=loader.processes.timing_lock.take,
        )

    def final_timer(self, check: FinalCheck | None = None) -> Timer[Candidate]:
        reference = self._reference
        workload = Workload.of(reference.feeds.weights, check.seconds if check else ())
        draws = workload.draws(MAX_PROCESS_PAIRS)
        seconds = [*map(self._usual_seconds, draws[0])]
        return replace(
            self._timer,
            load=partial(self._loader.fresh, draws),
            slots=workload.slots(seconds),
            round_seconds=max(self._timer.round_seconds, 4 * sum(seconds) / len(seconds)),
        )

    def profile(self, candidate: Candidate) -> list[NodeRun]:
        feed = self._reference.feeds.typical
        with self._loader.processes.worker() as worker:
            return worker.profile(candidate.file, candidate.plan.data(), feed, PROFILED_RUNS)

    def _usual_seconds(self, feed: Feed) -> float:
        """Estimate a warm run of the baseline, from the timed feed that is most like this one.

        The reference's single runs can be several times too long, so they only stand in for a
        shape that was not timed.
        """
        estimate = self._reference.estimate
        timed = dict(zip(self._feeds, self._warm_seconds, strict=True))
        if alike := [other for other in timed if other.shape == feed.shape]:
            return timed[min(alike, key=lambda other: abs(estimate(other) - estimate(feed)))]
        return estimate(feed) * sum(self._warm_seconds) / sum(map(estimate, self._feeds))

    def _prepare(self, candidate: Candidate, worker: WorkerClient) -> None:
        self._placer.make_timeable(candidate, worker)
