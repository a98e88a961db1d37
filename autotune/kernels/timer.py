"""Timing one case: an alternative against the stock kernel, outputs checked first."""

from __future__ import annotations

import itertools
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from autotune.builder.child.kernel_jobs import build_case
from autotune.builder.child.native_jobs import build_native_case
from autotune.builder.processes import Processes
from autotune.kernels.schema import NATIVE_THREADS, THREADED
from autotune.measure.child import ChildError, RequestFailed
from autotune.measure.client import WorkerClient
from autotune.measure.paired import Pair, Slot, rounds
from autotune.measure.stats import pair_ratio, typical_ratio
from autotune.model.case import Case
from autotune.model.facts import ModelFile
from autotune.model.feeds import Arrays, Feed
from autotune.native.machine import Machine
from autotune.objective.errors import ErrorTracker
from autotune.objective.limits import Limits
from autotune.space.sites import WIN
from autotune.targets.plan import Plan, Setting
from autotune.targets.readback import plain_error

DEFAULT_MEMORY_MB = 1024
# One node may use only a part of what `strict` allows a whole model.
_LIMITS = Limits(error=2e-4, mismatches=0)
# Transformed weights and tiles, in the builder and in both workers.
_MEMORY_FACTOR = 24
_ROUNDS = 8
_BLOCK_SECONDS = 0.006
# Waiting out the threads' spinning after each block would take most of the time.
NO_SPIN_AFTER_RUN = Setting("config", "session.force_spinning_stop")


@dataclass(frozen=True)
class Timing:
    """How an alternative did. `failure` says why it has no speed-up.

    A process that `crashed` may have been killed or short of memory, whatever the kernel.
    """

    stock_seconds: float = 0.0
    speedup: float = 0.0
    failure: str = ""
    crashed: bool = False

    @property
    def seconds(self) -> float:
        """The alternative's latency, as the paired ratio gives it."""
        return self.stock_seconds / self.speedup


class KernelTimer(AbstractContextManager["KernelTimer"]):
    """Two worker processes that stay alive across cases, since a case takes milliseconds."""

    def __init__(
        self, processes: Processes, threads: int, memory_mb: int = DEFAULT_MEMORY_MB
    ) -> None:
        self.processes = processes
        self._threads = threads
        self._max_bytes = memory_mb << 20
        self._workers: list[WorkerClient] = []
        self._stock: tuple[Case, int, Feed, Arrays, Slot] | None = None

    def __exit__(self, *_: object) -> None:
        self._close()

    def ready(self) -> None:
        """Start whichever processes a time-out or a crash has ended."""
        if not self._workers or not all(worker.alive for worker in self._workers):
            self._close()
            self._workers = [self.processes.worker(), self.processes.worker()]
        self.processes.builder.ready()
        for worker in self._workers:
            worker.ready()

    def fits(self, case: Case) -> bool:
        """Tell whether timing a case is expected to stay within the memory limit."""
        elements = math.prod(case.input_shape) + math.prod(case.weight_shape)
        return 4 * elements * _MEMORY_FACTOR <= self._max_bytes

    def time(self, case: Case, kernel: str, variant: str) -> Timing:
        """Time a kernel's variant against the stock operator, or with no variant that one alone.

        For the `THREADED` kernels, the stock operator on all threads is timed against it on one.
        """
        self.ready()
        threaded = kernel in THREADED
        stock, other = self._workers
        try:
            feed, expected, slot = self._load_stock(case, kernel, 1 if threaded else self._threads)
            if not variant:
                with self.processes.timing_lock.take():
                    blocks = [stock.block(0, slot.runs, slot.warm_up) for _ in range(_ROUNDS)]
                return Timing(median(map(median, blocks)), 1.0)
            file = self._build(case, "alternative.onnx", kernel, "" if threaded else variant)
            other.open(file, self._plan(self._threads).data())
            tracker = ErrorTracker()
            tracker.add(feed, expected, other.run(feed))
            if breach := _LIMITS.violation(tracker.errors()):
                return Timing(failure=breach)
            other.keep(0, feed)
            pairs: list[Pair] = []
            with self.processes.timing_lock.take():
                for more in itertools.islice(rounds(stock.block, other.block, [slot]), _ROUNDS):
                    pairs += more
                    # Only winners need precision: their variants are ranked against each other.
                    if max(map(pair_ratio, pairs)) < (0.9 if len(pairs) < 6 else WIN):
                        break
        except ChildError as error:
            crashed = not isinstance(error, RequestFailed) or error.kind == "MemoryError"
            return Timing(failure=plain_error(str(error)), crashed=crashed)
        seconds = median(median(pair.baseline) for pair in pairs)
        return Timing(seconds, round(typical_ratio([*map(pair_ratio, pairs)]), 3))

    def _build(self, case: Case, name: str, kernel: str, variant: str = "") -> ModelFile:
        processes, path = self.processes, self.processes.scratch / name
        if kernel != NATIVE_THREADS:
            return processes.run(build_case, case, path, kernel if variant else "", variant)
        if (machine := Machine.best(processes.runtime.system, processes.runtime.features)) is None:
            raise RequestFailed("this processor has no native kernels", "")
        return processes.run(build_native_case, case, machine, path)

    def _load_stock(self, case: Case, kernel: str, threads: int) -> tuple[Feed, Arrays, Slot]:
        if self._stock is None or self._stock[:2] != (case, threads):
            self._stock, worker = None, self._workers[0]
            file = self._build(case, "stock.onnx", kernel)
            worker.open(file, self._plan(threads).data())
            values = np.random.default_rng(0).standard_normal(case.input_shape, np.float32)
            feed = Feed("a seeded input", {"x": values})
            slot = Slot.sized(case.label, min(worker.keep(0, feed)), _BLOCK_SECONDS)
            self._stock = case, threads, feed, worker.run(feed), slot
        return self._stock[2:]

    def _plan(self, threads: int) -> Plan:
        return replace(self.processes.target, threads=threads).plan([NO_SPIN_AFTER_RUN])

    def _close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._workers, self._stock = [], None
