import time
from types import SimpleNamespace

import pytest

from autotune.evaluate.protocol import Durations
from autotune.measure.clock import Clock
from autotune.objective.errors import Errors
from autotune.space.recipe import Recipe
from autotune.store.records import Result, Trial
from autotune.study.budget import FinalTime, layer_seconds, only_native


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
    final = SimpleNamespace(after_layers=afterwards)
    seconds = layer_seconds(clock, 0, final, native=True, quantizes=False)
    assert seconds == pytest.approx(expected, abs=5)


@pytest.mark.parametrize(
    ("transform", "result", "gains", "check_seconds", "expected"),
    [
        ("native", Result("measured"), (1.4,), 60, True),
        ("native", Result("rejected", errors=Errors(error=0.002)), (), 60, True),
        ("native", Result("measured"), (1.4,), 5, False),
        ("native", Result("measured"), (0.9,), 60, False),
        ("native", Result("rejected", errors=Errors(fault="another shape")), (), 60, False),
        ("simplify", Result("measured"), (1.4,), 60, False),
    ],
)
def test_a_slow_models_preparation_goes_to_native_kernels_that_promise_a_gain(
    transform, result, gains, check_seconds, expected
):
    trial = Trial(0, Recipe(transforms={transform: {}}), "", result, gains)
    final = FinalTime(Durations(final_check=check_seconds), trial)
    assert only_native([trial], final, Clock(300)) == expected


def test_a_quantized_finalist_leaves_time_for_a_safer_trial():
    steps = Durations(build=2, reading=3, final_check=5)
    exact, quantized = (
        FinalTime(steps, Trial(0, Recipe(knobs), "", Result("measured", excess=-0.9), (2,)))
        for knobs in ({}, {"quantize": "dynamic"})
    )
    assert exact.safe == exact.essential
    assert quantized.safe - quantized.essential >= (2 + 5) + (2 + 3)


@pytest.mark.parametrize(("gain", "readings"), [(1.15, 12), (2, 5)])
def test_a_small_gain_gets_time_for_as_many_readings_as_an_earlier_one_took(gain, readings):
    trial = Trial(0, Recipe(), "", Result("measured"), (gain,))
    needed = FinalTime(Durations(reading=5, readings=12), trial).essential
    assert 5 * readings <= needed < 5 * 1.25 * readings
