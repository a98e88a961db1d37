import itertools
import math

import pytest
from scipy import stats

from autotune import InputError
from autotune.kernels import analyze_latencies
from autotune.measure.paired import Slot, rounds
from autotune.measure.stats import jackknife, pair_ratio, typical_ratio

TABLE = [[2, 8, 10], [1, 4, 20], [4, 4, 5]]


def test_blocks_alternate_ab_and_ba_on_the_same_feed():
    calls = []

    def side(name, seconds):
        return lambda slot, runs, warm_up: calls.append(f"{name}{slot}") or [seconds] * runs

    slots = [Slot("a", 2, 0), Slot("b", 1, 0)]
    pairs = list(
        itertools.chain(*itertools.islice(rounds(side("A", 2.0), side("B", 1.0), slots), 2))
    )
    assert calls == ["A0", "B0", "B0", "A0", "A1", "B1", "B1", "A1"]
    assert {(set(p.baseline) == {2}, set(p.candidate) == {1}) for p in pairs} == {(True, True)}


def test_pairs_split_by_load_are_ignored():
    assert typical_ratio([1.2, 1.2, 1.8, 1.2, 0.8, 1.2]) == pytest.approx(1.2)


def test_interval_is_students():
    logs = [0.1, 0.12, 0.07, 0.15, 0.09, 0.11]
    interval = jackknife(math.exp(sum(logs) / 6), [math.exp((sum(logs) - x) / 5) for x in logs])
    expected = stats.ttest_1samp(logs, 0).confidence_interval()
    assert [interval.low, interval.high] == pytest.approx([math.exp(x) for x in expected])


@pytest.mark.parametrize(
    ("criterion", "index", "figure"),
    [
        ("average", 2, 13 / 3),
        ("sum", 2, 13),
        ("median", 1, 4),
        ("max-latency", 2, 5),
        ("average-speedup", 1, 1.5),
        ("median-speedup", 1, 2),
        ("max-speedup", 1, 2),
    ],
)
def test_seven_criteria(criterion, index, figure):
    analysis = analyze_latencies(TABLE, criterion)
    assert analysis.selected_index == index
    assert analysis.values[index].figure(criterion) == pytest.approx(figure)


def test_a_timed_out_baseline_leaves_only_latency_criteria():
    table = [[1, None], [3, 3], [None, 0.1]]
    assert analyze_latencies(table, "sum").selected_index == 1
    assert analyze_latencies(table, "max-speedup").selected_index is None
    assert [row.missing for row in analyze_latencies(table, "sum").values] == [1, 0, 1]


@pytest.mark.parametrize("table", [[], [[]], [[1], [1, 2]], [[0]], [[float("nan")]]])
def test_bad_tables(table):
    with pytest.raises(InputError):
        analyze_latencies(table, "sum")


@pytest.mark.parametrize(("repeats", "ratios"), [(0, [0.5, 2]), (1, [2, 2])])
def test_a_round_in_which_the_load_changed_is_taken_again(repeats, ratios):
    load = iter([1, 4, 1, 1, *[3] * 4, 1, 4, 1, 1])

    def side(seconds):
        return lambda slot, runs, warm_up: [seconds * next(load)]

    taken = rounds(side(2), side(1), [Slot("", 1, 0)], repeats)
    assert [*map(pair_ratio, next(taken))] == ratios
    if repeats:  # They are used up.
        assert [*map(pair_ratio, next(taken))] == [0.5, 2]
