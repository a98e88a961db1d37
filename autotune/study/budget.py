"""Planning a command's wall time from measured costs."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from autotune.evaluate.evaluator import Bench
from autotune.evaluate.timer import MAX_PROCESS_PAIRS, MIN_PROCESS_PAIRS
from autotune.store.records import Trial

# Probes and calibration together.
PREPARATION_SHARE = 0.25
# Without a ranking of its nodes, a study finds hardly any quantized recipe that is right.
QUANTIZING_PREPARATION_SHARE = 0.35
# Re-timing and simplifying, which a result can do without.
_POLISH_SHARE = 0.22
# A confirmation that is nearly done is worth more than ending on the second.
GRACE_SHARE = 0.05
# A setting that makes the file larger than this has its worth measured, however short the time.
MAX_GROWTH = 1.05
_MARGIN = 1.25
# The smallest confirmation can hardly miss a gain of this size.
_PLAIN_GAIN = 1.3
# Starting a builder for the replay, and writing the files.
_PUBLISH_SECONDS = 3.5


@dataclass(frozen=True)
class Budget:
    """The seconds that a command has, counted from `start` on the monotonic clock."""

    seconds: float
    start: float
    # The waits for the user, which do not count.
    pauses: list[float] = field(default_factory=list)

    @property
    def spent(self) -> float:
        """The seconds since the command began."""
        return time.monotonic() - self.start - sum(self.pauses)

    @property
    def left(self) -> float:
        """The seconds until it must end."""
        return self.seconds - self.spent


@dataclass(frozen=True)
class Costs:
    """What the steps after the search are expected to take for one leader, in seconds."""

    build: float
    fresh_pair: float
    vetting: float
    knobs: int
    grows: bool = False

    @classmethod
    def of(cls, bench: Bench, leader: Trial | None) -> Costs:
        """Estimate from what the baseline and the leader took."""
        loads = bench.baseline.load_seconds + (leader.result.load_seconds if leader else 0)
        start, readings = bench.start_seconds + loads, leader.result.readings if leader else ()
        feed_seconds = leader.result.feed_seconds if leader else bench.checker.seconds_a_feed
        return cls(
            build=leader.result.build_seconds if leader else 0,
            fresh_pair=start + bench.final_reading_seconds + bench.processes.timing_lock.usual_wait,
            vetting=2 * start + bench.checker.vetting_seconds(feed_seconds),
            knobs=len(leader.recipe.knobs) if leader else 0,
            grows=any(r.candidate.size > MAX_GROWTH * r.baseline.size for r in readings),
        )

    @property
    def essential(self) -> float:
        """The least that a verdict needs."""
        steps = self.build + self.vetting + MIN_PROCESS_PAIRS * self.fresh_pair
        return _MARGIN * steps + self.publishing

    @property
    def publishing(self) -> float:
        """What the replay and the report's profiles take."""
        return _PUBLISH_SECONDS + self.build + self.fresh_pair

    def reserve(self, budget: Budget, *, polishes: bool = True) -> float:
        """Return the seconds to keep back from the search."""
        ablations = 3 + self.knobs if polishes else 2 * self.grows
        polish = ablations * (self.build + 1.3 * self.fresh_pair)
        return self.essential + min(polish, _POLISH_SHARE * budget.seconds)

    def process_pairs(self, budget: Budget, expected_gain: float) -> int:
        """Fix the size of a confirmation, before any of it is measured."""
        if expected_gain > _PLAIN_GAIN:
            return MIN_PROCESS_PAIRS
        affordable = int((budget.left - self.publishing) / (_MARGIN * self.fresh_pair))
        return max(MIN_PROCESS_PAIRS, min(MAX_PROCESS_PAIRS, affordable))
