"""The moment by which waiting must end."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(Exception):
    """The deadline passed. Unlike a time limit, this says nothing against the candidate."""


class Clock:
    """Shared by all the children of one command, so that no wait outlasts its stage."""

    def __init__(self) -> None:
        self._end = math.inf
        self._postponed = 0.0

    def postpone(self, seconds: float) -> None:
        """Move this deadline, and those around it, by time that does not count."""
        self._postponed += seconds

    def remaining(self) -> float:
        """Return the seconds left, which may be negative."""
        return self._end + self._postponed - time.monotonic()

    def check(self) -> None:
        """Raise `OutOfTime` if the deadline has passed."""
        if self.remaining() <= 0:
            raise OutOfTime

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Bring the deadline forward for the length of a block."""
        outer = self._end
        self._end = min(outer, time.monotonic() - self._postponed + seconds)
        try:
            yield
        finally:
            self._end = outer
