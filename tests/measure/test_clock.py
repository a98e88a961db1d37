import time

import pytest

from autotune.measure.clock import Clock
from autotune.study.budget import layer_seconds


def test_a_budget_grows_only_by_what_is_missing_and_only_within_its_overtime():
    clock = Clock(1000, time.monotonic() - 900, overtime=300)
    assert not clock.extend_to(50) and not clock.extend_to(500) and clock.budget == 1000
    assert clock.extend_to(300)
    assert (clock.budget, clock.overtime) == pytest.approx((1200, 100), abs=5)
    assert not clock.extend_to(450)


def test_a_study_of_its_own_has_no_overtime():
    assert not Clock(10).extend_to(11)


@pytest.mark.parametrize(("afterwards", "expected"), [(100, 330), (600, 200), (900, 80)])
def test_timing_layers_leaves_time_for_a_result(afterwards, expected):
    clock = Clock(1000, time.monotonic() - 200)
    assert layer_seconds(clock, 330, afterwards) == pytest.approx(expected, abs=5)
