"""A lock that keeps other commands, and this one's background threads, out of a timing."""

from __future__ import annotations

import math
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout

from autotune.disk import cache_folder
from autotune.measure.clock import Clock

_STEP = 0.25
_POLL = 0.02
# A command that was suspended with the lock is waited for this long, once.
_LONGEST_WAIT = 60.0
_timing = threading.RLock()


class TimingLock:
    """A lock of the operating system, so a command that is killed releases it."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # Several machines may share a home folder.
        self._lock = FileLock(cache_folder() / "turns" / f"{platform.node()}.lock")
        self._max_wait = _LONGEST_WAIT
        self._waits: list[float] = []
        self._released = -math.inf

    @property
    def usual_wait(self) -> float:
        """The seconds that the lock has lately been waited for."""
        recent = self._waits[-8:]
        return sum(recent) / len(recent) if recent else 0.0

    @contextmanager
    def take(self) -> Iterator[None]:
        """Wait until no other command is timing, and keep them waiting meanwhile."""
        if not (nested := self._lock.is_locked):
            # Or this command would get the lock again before a waiting one looks.
            time.sleep(max(0, self._released + _POLL - time.monotonic()))
        start = time.monotonic()
        with ExitStack() as held:
            with suppress(OSError):  # Without a cache to write to, paired times still hold.
                self._wait(held)
            if not nested:
                self._waits.append(time.monotonic() - start)
            with _timing:
                yield
        if not nested:
            self._released = time.monotonic()

    def _wait(self, held: ExitStack) -> None:
        deadline = time.monotonic() + self._max_wait
        while True:
            step = min(_STEP, self._max_wait)
            with suppress(Timeout):
                held.enter_context(self._lock.acquire(step, poll_interval=_POLL / 2))
                self._max_wait = _LONGEST_WAIT
                return
            if time.monotonic() >= deadline:
                self._max_wait = 0
                return
            self._clock.check()


@contextmanager
def between_timings(longest_wait: float) -> Iterator[None]:
    """Hold a background thread's work back while this process times, up to some seconds."""
    acquired = _timing.acquire(timeout=longest_wait)
    try:
        yield
    finally:
        if acquired:
            _timing.release()
