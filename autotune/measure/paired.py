"""Paired timing: two sides take turns on the same feeds, so load on the machine cancels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

# Short enough that both blocks of a pair meet the same load; long enough to time.
BLOCK_SECONDS = 0.025
_MAX_RUNS = 32
# A round is disturbed if one side's two blocks differ by this factor.
_DISTURBED = 1.12


# Runs the feed in a slot: given the slot, the runs and the warm-up runs, it returns seconds.
Block = Callable[[int, int, int], Sequence[float]]


@dataclass(frozen=True)
class Slot:
    """How a timed feed is run in a block. It stands for the `feeds` of a `stratum`."""

    shape: str
    runs: int
    warm_up: int
    feeds: int = 1
    stratum: int = 0
    seconds: float = 1.0

    @classmethod
    def sized(cls, shape: str, seconds: float, block: float = BLOCK_SECONDS) -> Slot:
        """Size the block for a feed that takes about this long."""
        runs = max(1, min(_MAX_RUNS, round(block / max(seconds, 1e-9))))
        # The other side has just emptied the caches, which a short run feels.
        return cls(shape, runs, warm_up=int(seconds < BLOCK_SECONDS), seconds=max(seconds, 1e-9))


@dataclass(frozen=True)
class Pair:
    """The seconds of every run in two neighbouring blocks."""

    shape: str
    baseline: tuple[float, ...]
    candidate: tuple[float, ...]
    feeds: int = 1
    stratum: int = 0


def rounds(
    baseline: Block, candidate: Block, slots: Sequence[Slot], repeats: int = 0
) -> Iterator[list[Pair]]:
    """Yield an AB and a BA pair for each slot in turn, without end.

    Up to `repeats` rounds in all are taken again because the load changed during them. That shows
    in each side's own two blocks, so neither side is favoured.
    """
    for index, slot in itertools.cycle(enumerate(slots)):
        best = _round(baseline, candidate, index, slot)
        while repeats and _change(best) > _DISTURBED:
            repeats -= 1
            best = min(best, _round(baseline, candidate, index, slot), key=_change)
        yield best


def _round(baseline: Block, candidate: Block, index: int, slot: Slot) -> list[Pair]:
    first, second, third, fourth = (
        tuple(round(seconds, 9) for seconds in side(index, slot.runs, slot.warm_up))
        for side in (baseline, candidate, candidate, baseline)
    )
    return [
        Pair(slot.shape, first, second, slot.feeds, slot.stratum),
        Pair(slot.shape, fourth, third, slot.feeds, slot.stratum),
    ]


def _change(pairs: Sequence[Pair]) -> float:
    sides = ([median(p.baseline) for p in pairs], [median(p.candidate) for p in pairs])
    return max(max(times) / min(times) for times in sides)
