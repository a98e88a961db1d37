"""Taking turns at timing, with other commands on this machine and with this one's own chores."""

from __future__ import annotations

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
# A command that was suspended in its turn is waited for this long, once.
_LONGEST_WAIT = 60.0
_timing = threading.RLock()


class TimingLock:
    """One command's turns. The lock is the system's, so a killed command leaves none behind."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # Several machines may share a home folder.
        self._lock = FileLock(cache_folder() / "turns" / f"{platform.node()}.lock")
        self._patience = _LONGEST_WAIT
        self._waits: list[float] = []

    @property
    def usual_wait(self) -> float:
        """The seconds that a turn has lately been waited for."""
        recent = self._waits[-8:]
        return sum(recent) / len(recent) if recent else 0.0

    @contextmanager
    def take(self) -> Iterator[None]:
        """Wait until no other command is timing, and keep them waiting meanwhile."""
        start, nested = time.monotonic(), self._lock.is_locked
        with ExitStack() as held:
            with suppress(OSError):  # Without a cache to write to, paired times still hold.
                self._wait(held)
            if not nested:
                self._waits.append(time.monotonic() - start)
            with _timing:
                yield
        if not nested:
            time.sleep(_POLL)  # Or the next turn would be this command's again.

    def _wait(self, held: ExitStack) -> None:
        give_up = time.monotonic() + self._patience
        while True:
            step = min(_STEP, self._patience)
            with suppress(Timeout):
                held.enter_context(self._lock.acquire(step, poll_interval=_POLL / 2))
                self._patience = _LONGEST_WAIT
                return
            if time.monotonic() >= give_up:
                self._patience = 0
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
