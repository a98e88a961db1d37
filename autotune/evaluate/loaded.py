"""A candidate in a worker, ready to be timed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from autotune.builder.cache import Candidate
from autotune.builder.processes import Processes
from autotune.evaluate.placement import Placer
from autotune.measure.client import WorkerClient
from autotune.model.facts import Port
from autotune.model.feeds import Feed
from autotune.model.resize import batched
from autotune.objective.metrics import Footprint
from autotune.objective.objective import USUAL_PROCESS_PAIRS

_CHEAP_RUN = 0.1
# The readings that time the loads for the report, each side loading first once.
TIMED_LOADS = 2


class Loaded:
    """Hands the timed feeds to a worker that has opened a candidate."""

    def __init__(
        self,
        worker: WorkerClient,
        candidate: Candidate,
        feeds: Sequence[Feed],
        inputs: Sequence[Port],
        offload: float,
    ) -> None:
        self.worker = worker
        self.timed_load = True
        self._offload = offload
        self._timed = bool(feeds)
        self._size = candidate.file.size
        self._streams = int(candidate.plan.serving.get("streams", 1))
        self._batch = candidate.plan.batch
        self._feeds = feeds
        self._warm: dict[int, float] = {}
        self._first_batch = len(feeds) if self._batch > 1 else 0
        if self._batch > 1:
            for slot, feed in enumerate(feeds, self._first_batch):
                worker.keep(slot, batched(feed, inputs, self._batch))

    def warm_up(self) -> list[float]:
        """Hand over every feed now, and give the seconds of a run of each."""
        return [*map(self.keep, range(len(self._feeds)))]

    def block(self, slot: int, runs: int, warm_up: int) -> list[float]:
        """Time runs of one feed, one after the other."""
        self.keep(slot)
        return self.worker.block(slot, runs, warm_up)

    def keep(self, slot: int) -> float:
        """Hand over a slot's feed, and give the seconds of a warm run.

        Buffers are planned by shape, so one feed warms a session for all that are like it.
        Time can depend on values too, so where that is cheap each feed gets a run of its own.
        """
        if slot not in self._warm:
            feed = self._feeds[slot]
            like = [t for other, t in self._warm.items() if self._feeds[other].shape == feed.shape]
            runs = int(like[0] < _CHEAP_RUN) if like else 2 - (feed.shape in self.worker.shapes_run)
            self._warm[slot] = min(self.worker.keep(slot, feed, runs) or like)
        return self._warm[slot]

    def burst(self, slot: int, runs: int, warm_up: int) -> list[float]:
        """Give the seconds a feed with the plan's batch and streams all at work."""
        self.keep(slot)
        calls = max(2, runs // self._batch)
        return [
            self.worker.burst(self._first_batch + slot, calls, warm_up, self._streams) / self._batch
        ]

    def footprint(self) -> Footprint:
        """Give what the candidate has taken so far."""
        memory, startup, compile_seconds = self.worker.footprint()
        startup, compile_seconds = (startup, compile_seconds) if self.timed_load else (0, 0)
        footprint = Footprint(self._size, compile=compile_seconds, offload=self._offload)
        footprint = replace(footprint, in_flight=self._batch * self._streams)
        return replace(footprint, memory=memory, startup=startup) if self._timed else footprint


class Loader:
    """Makes candidates ready to be timed. With a `placer`, their offload is counted too.

    Unless it `times_loads`, only the first two readings do: later both sides load at once.
    """

    def __init__(
        self,
        processes: Processes,
        inputs: Sequence[Port],
        placer: Placer | None,
        *,
        times_loads: bool = True,
    ) -> None:
        self.processes = processes
        self._inputs = inputs
        self._placer = placer
        self._times_loads = times_loads

    @property
    def overlap(self) -> float:
        """The share of a usual confirmation's readings in which both sides load in parallel."""
        parallel = not self._times_loads and self.processes.runtime.allowed_cpus > 1
        return parallel * (1 - TIMED_LOADS / USUAL_PROCESS_PAIRS)

    def hold(self, worker: WorkerClient, candidate: Candidate, feeds: Sequence[Feed]) -> Loaded:
        """Hand the feeds to a worker that has the candidate open."""
        offload = self._placer.of(candidate).offload if self._placer else 1.0
        return Loaded(worker, candidate, feeds, self._inputs, offload)

    def open(self, worker: WorkerClient, candidate: Candidate, feeds: Sequence[Feed]) -> Loaded:
        """Open the candidate in a worker, and hand it the feeds."""
        worker.open(candidate.file, candidate.plan.data())
        (loaded := self.hold(worker, candidate, feeds)).warm_up()
        return loaded

    @contextmanager
    def fresh(
        self, draws: Sequence[Sequence[Feed]], candidates: Sequence[Candidate], reading: int
    ) -> Iterator[list[Loaded]]:
        """Open each candidate in a new process, in order, with a reading's draw of feeds."""
        feeds = draws[reading % len(draws)]
        together = reading >= TIMED_LOADS and not self._times_loads
        # The workers end first, and with them any request that the thread still waits for.
        with ThreadPoolExecutor(len(candidates)) as pool, ExitStack() as stack:
            workers = [stack.enter_context(self.processes.worker()) for _ in candidates]
            for worker in workers:
                worker.ready()
            sides = [*zip(workers, candidates, strict=True)]
            if together:
                [*pool.map(lambda side: side[0].open(side[1].file, side[1].plan.data()), sides)]
            loaded = [(self.hold if together else self.open)(*side, feeds) for side in sides]
            for each in loaded:
                each.warm_up()
                each.timed_load = not together
            yield loaded
