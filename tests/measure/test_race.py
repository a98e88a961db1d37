"""When a race ends, on times that are given."""

import itertools

import pytest

from autotune.measure.paired import Slot
from autotune.measure.race import Noise, race


def raced(seconds, noise):
    times = itertools.cycle(seconds)
    pairs, lost = race(lambda *_: [1.0], lambda *_: [next(times)], [Slot("", 1, 0)], 8, noise)
    return len(pairs), lost


@pytest.mark.parametrize(
    ("gaps", "seconds", "pairs"),
    [
        ([0.01] * 20, 1.15, 1),
        ([0.01] * 20, 1.005, 2),
        ([0.01] * 5, 1.15, 2),
        ([0.01] * 19 + [0.2], 1.15, 2),
        ([0.01] * 19 + [0.9], 1.5, 1),
    ],
)
def test_one_pair_ends_a_race_only_if_no_noise_has_been_as_large(gaps, seconds, pairs):
    assert raced([seconds], Noise(gaps)) == (pairs, True)


def test_a_gain_survives_a_first_pair_that_is_within_the_noise():
    assert not raced([1.04, *[0.9] * 20], Noise([0.01] * 19 + [0.08]))[1]


def test_a_loss_on_the_largest_stratum_does_not_hide_a_gain_on_the_others():
    slots = [Slot("", 1, 0, stratum=i, seconds=own) for i, own in enumerate((0.55, 0.45))]
    sides = (lambda slot, *_, own=own: [own[slot]] for own in ((0.55, 0.45), (0.58, 0.22)))
    assert not race(*sides, slots, 8, Noise([0.005] * 20))[1]


@pytest.mark.parametrize(
    ("stays_warm", "runs", "warm_ups"), [(False, 4, [1, 1, 1, 1]), (True, 2, [1, 1, 0, 1])]
)
def test_a_side_warms_up_whenever_the_other_has_run(stays_warm, runs, warm_ups):
    calls = []

    def side(name):
        return lambda slot, runs, warm_up: calls.append((name, runs, warm_up)) or [1.0] * runs

    sides = side("leader"), side("candidate")
    race(*sides, [Slot("", 4, 1)], 8, Noise([0.005] * 20), stays_warm=stays_warm)
    order = ["leader", "candidate", "candidate", "leader"]
    assert calls == [*zip(order, [runs] * 4, warm_ups, strict=True)]


@pytest.mark.parametrize(("before", "warm_up", "pairs"), [(1.15, 0, 1), (0.95, 0, 2), (1.15, 1, 2)])
def test_a_long_run_that_is_slow_before_and_after_the_leader_loses_at_once(before, warm_up, pairs):
    sides, slots = (lambda *_: [1.0], lambda *_: [1.15]), [Slot("", 1, warm_up)]
    found, lost = race(*sides, slots, 8, Noise([0.01] * 19 + [0.3]), first_run=lambda _: before)
    assert (len(found), lost) == (pairs, True)
