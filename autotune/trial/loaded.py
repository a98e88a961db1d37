"""A candidate in a worker, ready to be timed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from autotune.measure.client import WorkerClient
from autotune.model.facts import Port
from autotune.model.feeds import Feed
from autotune.model.resize import batched
from autotune.objective.metrics import Footprint
from autotune.trial.lab import Candidate


class Loaded:
    """Hands the timed feeds to a worker that has opened a candidate. An emulator gets none."""

    def __init__(
        self,
        worker: WorkerClient,
        candidate: Candidate,
        feeds: Sequence[Feed],
        inputs: Sequence[Port],
        offload: float,
    ) -> None:
        self.worker = worker
        self._offload = offload
        self._timed = bool(feeds)
        self._size = candidate.file.size
        self._streams = int(candidate.plan.serving.get("streams", 1))
        self._batch = candidate.plan.batch
        # Buffers are planned by shape, so one feed warms a session for all that are like it.
        warm: dict[str, float] = {}
        for slot, feed in enumerate(feeds):
            if feed.shape in warm:
                worker.keep(slot, feed, runs=0)
            else:
                warm[feed.shape] = min(worker.keep(slot, feed))
        self.warm_seconds = [warm[feed.shape] for feed in feeds]
        self._first_batch = len(feeds) if self._batch > 1 else 0
        if self._batch > 1:
            for slot, feed in enumerate(feeds, self._first_batch):
                worker.keep(slot, batched(feed, inputs, self._batch))

    def block(self, slot: int, runs: int, warm_up: int) -> list[float]:
        """Time runs of one feed, one after the other."""
        return self.worker.block(slot, runs, warm_up)

    def burst(self, slot: int, runs: int, warm_up: int) -> list[float]:
        """Give the seconds a feed with the plan's batch and streams all at work."""
        calls = max(2, runs // self._batch)
        return [
            self.worker.burst(self._first_batch + slot, calls, warm_up, self._streams) / self._batch
        ]

    def footprint(self) -> Footprint:
        """Give what the candidate has taken so far."""
        memory, startup, compile_seconds = self.worker.footprint()
        footprint = Footprint(self._size, compile=compile_seconds, offload=self._offload)
        footprint = replace(footprint, in_flight=self._batch * self._streams)
        return replace(footprint, memory=memory, startup=startup) if self._timed else footprint
