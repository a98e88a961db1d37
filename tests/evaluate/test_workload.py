"""Gains as total time over total time, on feeds whose true times are known."""

import itertools
from contextlib import nullcontext

import numpy as np
import pytest

from autotune.evaluate.timer import Timer
from autotune.evaluate.workload import Workload
from autotune.measure.replies import Runtime
from autotune.model.feeds import Feed
from autotune.objective.metrics import Footprint, overall
from autotune.objective.objective import Objective, slower_feeds

LATENCY = Objective.named("latency")


class Side:
    def __init__(self, seconds, rng):
        self.seconds, self.rng = seconds, rng

    def block(self, slot, runs, warm_up):
        return list(self.seconds[slot] * self.rng.lognormal(0, 0.04, runs))

    burst, footprint = block, Footprint


def confirm(times, seed=0, sizes=None, weights=None):
    """`times` has the baseline's and the candidate's seconds on each feed."""
    rng = np.random.default_rng(seed)
    feeds = [Feed(str(i), {"x": np.empty(n)}) for i, n in enumerate(sizes or [1] * len(times))]
    true = dict(zip(feeds, times, strict=True))
    seen = np.array(times) * rng.lognormal(0, 0.12, (len(times), 2))
    workload = Workload.of(
        dict(zip(feeds, weights or [1] * len(feeds), strict=True)), seen.tolist()
    )
    draws = workload.draws(6)

    def load(sides, reading):
        draw = draws[reading]
        return nullcontext([Side([true[feed][side] for feed in draw], rng) for side in sides])

    slots = workload.slots([true[feed][0] for feed in draws[0]])
    return [*itertools.islice(Timer(load, slots, 0.2).fresh(0, 1), 6)]


def padded(rng):
    return [
        (0.03, 0.03 * (1.05 if i % 4 == 0 else rng.uniform(0.03, 0.1))) for i in range(36)
    ], None


def one_rare_heavy_feed(rng):
    return [(0.01, 0.005)] * 255 + [(2.0, 4.0)], None


def long_tail_of_lengths(rng):
    return [(0.06, 0.002 + 0.06 * min(1, n)) for n in rng.lognormal(-1.5, 0.8, 200)], None


def many_shapes(rng):
    sizes = [int(n) + 1 for n in rng.lognormal(4, 1, 120)]
    return [(1e-4 * n + 4e-7 * n * n, 1.2e-4 * n) for n in sizes], sizes


@pytest.mark.parametrize(
    "workload", [padded, one_rare_heavy_feed, long_tail_of_lengths, many_shapes]
)
def test_the_gain_is_total_time_over_total_time(workload):
    for seed in range(5):
        times, sizes = workload(np.random.default_rng(seed))
        readings = confirm(times, seed, sizes)
        before, after = np.sum(times, axis=0)
        claim, mean = LATENCY.interval(readings), overall(LATENCY.amounts(readings))
        assert claim.estimate == pytest.approx(before / after, rel=0.06)
        assert mean.baseline / mean.candidate == pytest.approx(claim.estimate)
        assert mean.feeds == len(times)


def test_a_repeated_feed_counts_as_often_as_it_occurs():
    readings = confirm([(0.01, 0.02), (0.01, 0.001)], weights=[30, 1])
    assert LATENCY.gain(readings) == pytest.approx(0.31 / 0.601, rel=0.03)


def test_feeds_that_get_slower_are_counted():
    readings = confirm([(0.01, 0.002)] * 27 + [(0.01, 0.013)] * 9)
    assert "slower on 9 of the 36 feeds (0.7" in slower_feeds(LATENCY.amounts(readings))
    (alike,) = LATENCY.amounts(confirm([(0.01, 0.005)] * 36))
    assert (alike.feeds, slower_feeds([alike])) == (36, "")


def test_a_bundle_s_samples_stand_for_their_strata():
    feeds = [Feed(str(i), {"x": np.empty(1)}) for i in range(100)]
    workload = Workload.of(dict.fromkeys(feeds, 1), [[50 if i == 70 else 1] for i in range(100)])
    weights = workload.reweighted({*feeds[:8], *workload.representatives()})
    assert (weights[feeds[70]], sum(weights.values())) == (1, 100)


@pytest.mark.parametrize(
    ("allowed", "threads", "words"),
    [(8, None, ""), (1, None, "runs 4 threads"), (1.5, 2, "--threads 1"), (2, 2, "Only 2 of")],
)
def test_a_limit_on_cpus_is_named(allowed, threads, words):
    runtime = Runtime("", (), (), (), {}, {}, "", "", cores=4, cpus=8, allowed_cpus=allowed)
    notice = runtime.cpu_notice(threads)
    assert words in notice and bool(notice) == bool(words)


@pytest.mark.parametrize("readings", range(4, 13))
def test_a_confirmation_that_stops_early_has_seen_cheap_and_dear_feeds_alike(readings):
    feeds = [Feed(str(i), {"x": np.empty(1)}) for i in range(48)]
    seconds = dict(zip(feeds, np.linspace(1, 1.8, len(feeds)), strict=True))
    workload = Workload.of(dict.fromkeys(feeds, 1), [[each] for each in seconds.values()])
    seen = [seconds[feed] for draw in workload.draws(12)[:readings] for feed in draw]
    assert np.mean(seen) == pytest.approx(1.4, rel=0.02)
