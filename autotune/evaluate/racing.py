"""Trials of a study whose one objective is total time: each races the best trial so far."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from autotune.builder.cache import Candidate
from autotune.evaluate.loaded import Loader
from autotune.evaluate.placement import Placer
from autotune.evaluate.protocol import Readings
from autotune.evaluate.reference import Reference
from autotune.evaluate.timing import PairedTiming
from autotune.measure.child import KEEP_FREED_MEMORY
from autotune.measure.client import WorkerClient
from autotune.measure.race import Noise
from autotune.objective.metrics import Reading
from autotune.objective.objective import Objective
from autotune.targets.plan import Plan

# The config entries that are known to end with their session. Flushing denormals does not.
_PER_SESSION = (
    *("session.intra_op.", "session.force_spinning_stop", "session.dynamic_block_base"),
    *("session.disable_prepacking", "session.disable_quant_qdq", "optimization.", "mlas.nchwc_"),
)
# A process keeps some of the memory of every session that it has had.
_SESSIONS_A_PROCESS = 30
# So a second idle process is kept only for models up to this size.
_SMALL_BYTES = 256 << 20
# A lead below the first may be one process's luck. In new processes it has to reach the second.
_DOUBTFUL_LEAD, _REPEATED_LEAD = 1.15, 1.01
# Weights of this size do not stay in a cache, so a race does not warm up a run of these seconds.
_UNCACHED_BYTES, _UNCACHED_SECONDS = 32 << 20, 0.01


class RacingTiming(PairedTiming):
    """Keeps the best trial open in one process and, on this machine's CPU, reuses others."""

    def __init__(
        self,
        loader: Loader,
        opponent: Candidate,
        worker: WorkerClient,
        objectives: tuple[Objective, ...],
        reference: Reference,
        placer: Placer,
    ) -> None:
        super().__init__(loader, opponent, worker, objectives, reference, placer)
        self._noise = Noise()
        uncached = loader.processes.target.one_local_thread and opponent.file.size > _UNCACHED_BYTES
        slots = (
            replace(slot, warm_up=0) if uncached and slot.seconds > _UNCACHED_SECONDS else slot
            for slot in self._timer.slots
        )
        self._race_timer = replace(self._timer, slots=tuple(slots))
        self._opponent_key = opponent.recipe.key
        # Idle processes with their numbers of sessions, by their lasting settings, oldest first.
        self._spares: dict[frozenset[tuple[str, str]], tuple[WorkerClient, int]] = {}
        self._most_processes = 2 if opponent.file.size <= _SMALL_BYTES else 1

    @contextmanager
    def worker(self, plan: Plan) -> Iterator[WorkerClient]:
        """Reuse a recent trial's process, if all that may outlive a session is the same."""
        processes, spares = self._loader.processes, self._spares
        lasting = frozenset(x for x in plan.config.items() if not x[0].startswith(_PER_SESSION))
        spare = spares.pop(lasting, None)
        if spare and not spare[0].alive:
            spare[0].close()
            spare = None
        while len(spares) >= self._most_processes:
            spares.pop(next(iter(spares)))[0].close()
        worker, uses = spare or (processes.worker(allocator=KEEP_FREED_MEMORY), 0)
        try:
            yield worker
            if processes.target.local and uses < _SESSIONS_A_PROCESS and not worker.log().strip():
                spares[lasting] = worker, uses + 1
        finally:
            if lasting not in spares:
                worker.close()

    def fresh(self, candidate: Candidate, opponent: Candidate | None = None) -> Readings:
        """Also have the opponent opened anew: in a slow process, every equal seems to lead."""
        if opponent:
            self._opponent_key = ""
        return super().fresh(candidate, opponent)

    def has_opponent(self, key: str) -> bool:
        """Tell whether the recipe with this key is open as the opponent of trials."""
        return self._loaded_opponent.worker.alive and self._opponent_key == key

    def set_opponent(self, leader: Candidate) -> None:
        """Open the opponent of the next trials, in a fresh process with their allocator."""
        self._opponent_key = ""
        self._open_opponent(leader, self._loader.processes.worker(allocator=KEEP_FREED_MEMORY))
        self._opponent_key = leader.recipe.key

    def race(
        self, candidate: Candidate, worker: WorkerClient, leader: Callable[[], Candidate]
    ) -> tuple[Reading, bool]:
        """Time a candidate that a worker has open, and tell whether it lost.

        Most narrow leads are luck, and a second race shows that sooner than a full reading.
        """
        reading, lost = self._race(candidate, worker)
        processes, gain = self._loader.processes, self._objectives[0].gain
        if lost or gain([reading]) > _DOUBTFUL_LEAD or not processes.target.local:
            return reading, lost
        with processes.worker(allocator=KEEP_FREED_MEMORY) as other:
            self.set_opponent(leader())
            other.open(candidate.file, candidate.plan.data())
            again = self._race(candidate, other)[0]
        lesser = min(reading, again, key=lambda each: gain([each]))
        return lesser, gain([again]) < _REPEATED_LEAD

    def _race(self, candidate: Candidate, worker: WorkerClient) -> tuple[Reading, bool]:
        self._prepare(candidate, worker)
        loaded = self._loader.hold(worker, candidate, self._feeds)
        stays_warm = self._loader.processes.target.one_local_thread
        reading, lost = self._race_timer.race(
            self._loaded_opponent, loaded, self._noise, stays_warm=stays_warm, first_run=loaded.keep
        )
        return replace(reading, baseline=self.footprint), lost
