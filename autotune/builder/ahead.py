"""Building the next trial's model on an idle core, while the current trial runs."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import psutil

# The share of a core that has to have been idle. A build on the core that is timed would spoil it.
_IDLE_CORE = 0.5
# Each look at the load counts this much, so that one long build does not stop the next.
_WEIGHT = 0.25


class BuildAhead:
    """Runs one build at a time in a thread. `cpus` are those that this process may use."""

    def __init__(self, cpus: float) -> None:
        self._cpus = cpus
        self._busy = 1.0
        self._pending: tuple[str, Future[object]] | None = None

    def has_idle_core(self) -> bool:
        """Judge by the whole machine's load between the latest calls."""
        busy = sum(psutil.cpu_percent(percpu=True)) / 100
        self._busy += _WEIGHT * (busy - self._busy)
        return self._pending is None and self._cpus - max(self._busy, 1) >= _IDLE_CORE

    def start(self, key: str, build: Callable[[], object]) -> None:
        """Begin the build of the graph with this key."""
        pool = ThreadPoolExecutor(1)
        self._pending = key, pool.submit(build)
        pool.shutdown(wait=False)

    def wait(self, key: str | None = None) -> None:
        """Wait until the builder is free. A failure is raised only for the graph that failed."""
        if self._pending:
            (own, future), self._pending = self._pending, None
            if (error := future.exception()) and own == key:
                raise error
