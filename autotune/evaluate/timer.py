"""How much to time, and in which processes: for a trial, a second look, and confirmation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from autotune.measure.paired import Pair, Slot, rounds
from autotune.measure.race import Noise, race
from autotune.measure.stats import pair_ratio
from autotune.objective.metrics import Footprint, Reading

C = TypeVar("C")

_READING_SECONDS = 0.8
_MAX_ROUNDS = 8
_REPEAT_SECONDS = 1.5


class Side(Protocol):
    """A loaded model that holds the timed feeds, one in each slot."""

    def block(self, slot: int, runs: int, warm_up: int) -> list[float]:
        """Run a feed several times and return the seconds of each run."""

    def burst(self, slot: int, runs: int, warm_up: int) -> list[float]:
        """Run a feed under full load and return the seconds a feed."""

    def footprint(self) -> Footprint:
        """Give its size, its peak memory and the time that it took to start."""


@dataclass(frozen=True)
class Timer(Generic[C]):
    """Times candidates against each other.

    `load` puts each of several candidates into a fresh process, in the order given, with the
    feeds of the reading that it is given the number of.
    `round_seconds` is what an AB and a BA pair take together. A reading has at least
    `min_runs` runs a side, and with `bursts` it measures throughput too. Without slots, as on an
    emulator, a reading has only footprints. All timing is done under the `lock`.
    """

    load: Callable[[Sequence[C], int], AbstractContextManager[Sequence[Side]]]
    slots: Sequence[Slot]
    round_seconds: float
    min_runs: int = 0
    bursts: bool = False
    lock: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def rounds(self) -> int:
        """The rounds of a full reading, in which every stratum has its turn."""
        if not self.slots:
            return 0
        affordable = min(_MAX_ROUNDS, int(_READING_SECONDS / self.round_seconds))
        needed = math.ceil(self.min_runs / 2 / min(slot.runs for slot in self.slots))
        strata = [slot.stratum for slot in self.slots]
        return max(affordable, needed, strata.index(strata[-1]) + 1, 2)

    @property
    def reading_seconds(self) -> float:
        """What a full reading takes, warming each stratum up included, at the baseline's speed."""
        strata = len({slot.stratum for slot in self.slots})
        usual_repeats = self._repeats / 2
        return (strata + usual_repeats + self.rounds * (1 + 3 * self.bursts)) * self.round_seconds

    @property
    def _repeats(self) -> int:
        """The disturbed rounds that a reading may take again. A tail has to keep its slow runs."""
        if self.min_runs or not self.slots:
            return 0
        return min(self.rounds, int(_REPEAT_SECONDS / self.round_seconds))

    def read(self, baseline: Side, candidate: Side, bar: float = 0.0) -> Reading:
        """Time two loaded sides. A candidate whose speed-up is clearly below `bar` stops early."""
        with self.lock():
            return self._read(baseline, candidate, bar)

    def _read(self, baseline: Side, candidate: Side, bar: float) -> Reading:
        pairs: list[Pair] = []
        every = rounds(baseline.block, candidate.block, self.slots, self._repeats)
        for more in itertools.islice(every, self.rounds):
            pairs += more
            seen = {pair.stratum for pair in pairs} == {slot.stratum for slot in self.slots}
            if seen and max(map(pair_ratio, pairs)) < bar * (0.93 if len(pairs) > 2 else 0.7):
                break
        loaded = rounds(baseline.burst, candidate.burst, self.slots)
        bursts = tuple(itertools.chain(*itertools.islice(loaded, self.rounds * self.bursts)))
        return Reading(tuple(pairs), baseline.footprint(), candidate.footprint(), bursts)

    def race(
        self,
        leader: Side,
        candidate: Side,
        noise: Noise,
        *,
        stays_warm: bool = False,
        first_run: Callable[[int], float] | None = None,
    ) -> tuple[Reading, bool]:
        """Time a candidate only until it has won or lost, and tell whether it lost."""
        sides, usual = (leader.block, candidate.block), 2 * self.rounds
        with self.lock():
            pairs, lost = race(
                *sides, self.slots, usual, noise, stays_warm=stays_warm, first_run=first_run
            )
        return Reading(pairs, leader.footprint(), candidate.footprint()), lost

    def fresh(self, baseline: C, candidate: C, first: int = 0, bar: float = 0) -> Iterator[Reading]:
        """Yield readings from number `first` on, each from a new pair of processes.

        Each process has a bias of its own, so an observation is a reading, not a run. The sides
        take turns to load.
        """
        for index in itertools.count(first):
            order = -1 if index % 2 else 1
            with self.lock(), self.load([baseline, candidate][::order], index) as sides:
                before, after = sides[::order]
                reading = self.read(before, after, bar)
            yield reading
