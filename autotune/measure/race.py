"""A sequential test of a candidate against the best so far, which stops once the answer is clear.

Its errors cost a trial or a missed gain, and never a false claim: confirmation measures afresh.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from autotune.measure.paired import Block, Pair, Slot
from autotune.measure.stats import pair_ratio, typical_ratio

# The gain that has to be ruled out, and the one from which no more precision is needed.
_WORTHWHILE, _CLEAR = 1.02, 1.1
# One pair is always enough below this. No change of load between two blocks is as large.
_HOPELESS = 0.7
_STANDARD_ERRORS = 1.5
# The share of the time that the strata seen so far must stand for.
_COVERED = 0.5
_FIRST_NOISE, _LEAST_NOISE = 0.05, 0.005
_REMEMBERED, _ENOUGH_GAPS = 40, 15
# The median of |a - b| for two normal draws, in their standard deviations.
_MEDIAN_GAP = 0.954


@dataclass
class Noise:
    """The standard deviation of a pair's log ratio, learned from the latest races."""

    gaps: list[float] = field(default_factory=lambda: [_MEDIAN_GAP * _FIRST_NOISE] * 3)

    @property
    def deviation(self) -> float:
        """The estimate."""
        return max(_LEAST_NOISE, median(self.gaps[-_REMEMBERED:]) / _MEDIAN_GAP)

    def hopeless(self, covered: float) -> float:
        """Give the gain below which one pair is enough, on the share `covered` of the time.

        No two pairs have lately differed by as much, and the other feeds might take no time at all.
        """
        recent = self.gaps[-_REMEMBERED:]
        least = covered * math.exp(-max(recent)) if len(recent) >= _ENOUGH_GAPS else 0
        return max(_HOPELESS, least)


def race(
    leader: Block,
    candidate: Block,
    slots: Sequence[Slot],
    usual: int,
    noise: Noise,
    *,
    stays_warm: bool = False,
    first_run: Callable[[int], float] | None = None,
) -> tuple[tuple[Pair, ...], bool]:
    """Take up to the `usual` pairs, and as many again while the candidate is narrowly ahead.

    Also tell whether it lost. Each stratum gets pairs in proportion to its time, and a candidate
    that did not lose has met all. Where a side `stays_warm` between two of its blocks, as on one
    thread, blocks are cheap: they are half as long, and warm up only after the other side ran.

    `first_run` makes a slot ready for the candidate and gives the seconds of that run. A long one
    needs no warm caches, so it stands in for a second pair: both runs around the leader's count.
    """
    first = {slot.stratum: index for index, slot in reversed([*enumerate(slots)])}
    times = {index: slots[index].feeds * slots[index].seconds for index in first.values()}
    shares = {index: time / sum(times.values()) for index, time in times.items()}
    pairs, ratios = list[Pair](), defaultdict[int, list[float]](list)
    due, latest = [*shares], None
    while due:
        index = max(due, key=lambda i: shares[i] / (len(ratios.get(i, ())) + 0.5))
        slot, blocks = slots[index], {}
        runs = math.ceil(slot.runs / 2) if stays_warm else slot.runs
        first_seconds = first_run(index) if first_run and not (pairs or slot.warm_up) else None
        for side in (leader, candidate)[:: 1 - 2 * (len(ratios[index]) % 2)]:
            warm_up = 0 if stays_warm and latest == (side, index) else slot.warm_up
            blocks[side] = tuple(round(seconds, 9) for seconds in side(index, runs, warm_up))
            latest = side, index
        pairs.append(Pair(slot.shape, blocks[leader], blocks[candidate], slot.feeds, slot.stratum))
        noise.gaps += [abs(math.log(pair_ratio(pairs[-1]) / last)) for last in ratios[index][-1:]]
        ratios[index].append(pair_ratio(pairs[-1]))

        covered = sum(shares[i] for i in ratios)
        gain = 1 / fmean(
            [1 / typical_ratio(r) for r in ratios.values()], [shares[i] for i in ratios]
        )
        variance = sum((shares[i] / covered) ** 2 / len(own) for i, own in ratios.items())
        margin = math.exp(_STANDARD_ERRORS * noise.deviation * math.sqrt(variance))
        ruled_out = gain * margin < (_WORTHWHILE if len(pairs) > 1 else noise.hopeless(covered))
        if first_seconds:  # The feeds that were not covered might take no time at all.
            at_best = max(gain, median(blocks[leader]) / first_seconds) / covered
            ruled_out |= at_best * margin < _WORTHWHILE
        if covered >= _COVERED and (ruled_out or (len(pairs) >= usual and gain < _WORTHWHILE)):
            return tuple(pairs), True
        if len(pairs) >= 2 * usual or (len(pairs) > 2 and gain / margin > _CLEAR):
            due = [i for i in shares if i not in ratios]
    return tuple(pairs), False
