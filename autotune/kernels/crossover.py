"""From speed-ups at growing sizes to a threshold. Pure, so it is tested without a clock."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from autotune.space.sites import WIN

# One win may be noise.
STABLE_RUN = 2


@dataclass(frozen=True)
class SizeResult:
    """The best variant's speed-up over the stock kernel at one size; None if none was right.

    Only `refuted` says that they were found wrong: release 0.1.0 stored None for a crash too.
    """

    size: int
    speedup: float | None
    refuted: bool = False

    @property
    def won(self) -> bool:
        """Whether it was faster by more than noise."""
        return self.speedup is not None and self.speedup >= WIN


@dataclass(frozen=True)
class Crossover:
    """Where a kernel starts to win.

    It is `bracketed` when a smaller size was measured and lost, and `at_or_below` when the
    smallest size won already. `complete` is false when a limit ended the measurements early.
    """

    threshold: int | None
    status: Literal["bracketed", "at_or_below", "no_stable_win"]
    complete: bool
    # One for each size that was measured. The kernel cache stores it under this name.
    rungs: tuple[SizeResult, ...]


def find_crossover(results: Sequence[SizeResult], *, complete: bool = True) -> Crossover:
    """Take the first size of a stable run of wins: always a size that was measured."""
    for start in range(len(results) - STABLE_RUN + 1):
        if all(result.won for result in results[start : start + STABLE_RUN]):
            size = results[start].size
            return Crossover(size, "bracketed" if start else "at_or_below", True, tuple(results))
    return Crossover(None, "no_stable_win", complete, tuple(results))
