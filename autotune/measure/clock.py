"""A command's time: its budget, the deadline of the current step, and when a request has hung."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Until the baseline has been measured, nothing tells a slow model from a hung one.
_FIRST_TIMEOUT = 900.0


class OutOfTime(Exception):
    """The deadline passed. Unlike a time-out, this says nothing against the candidate."""


class Clock:
    """Shared by all that one command does. The `budget` counts from `start`, a monotonic time.

    `timeout` is the seconds after which one build, load or run counts as hung. A budget that is a
    share of a larger one may grow by up to `overtime` seconds.
    """

    def __init__(
        self, budget: float = math.inf, start: float | None = None, overtime: float = 0
    ) -> None:
        self.budget = budget
        self.overtime = overtime
        self.timeout = _FIRST_TIMEOUT
        self._start = time.monotonic() if start is None else start
        self._deadline = math.inf

    @property
    def spent(self) -> float:
        """The seconds since the command began."""
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        """The seconds left of the budget."""
        return self.budget - self.spent

    def remaining(self) -> float:
        """Return the seconds until the deadline, which may be negative."""
        return self._deadline - self.spent

    def extend_to(self, seconds: float) -> bool:
        """Have this many seconds left, if the overtime is enough for that."""
        if not 0 < (more := seconds - self.left) <= self.overtime:
            return False
        self.budget, self.overtime = self.budget + more, self.overtime - more
        return True

    def check(self) -> None:
        """Raise `OutOfTime` if the deadline has passed."""
        if self.remaining() <= 0:
            raise OutOfTime

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Bring the deadline forward for the length of a block."""
        outer = self._deadline
        self._deadline = min(outer, self.spent + seconds)
        try:
            yield
        finally:
            self._deadline = outer

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let a block, such as a wait for the user, take no time."""
        spent = self.spent
        yield
        self._start = time.monotonic() - spent
