"""Sharing the error budget, on errors that add up as independent rounding does."""

import math

import pytest

from autotune.kernels.native_errors import ErrorBudget
from autotune.kernels.native_times import Task, by_label
from autotune.native.choices import algorithms
from autotune.native.layer import Layer, Window
from autotune.native.machine import Machine
from autotune.native.schedule import Schedule, transforms_of, usual_schedule

FLOAT, FAST, FINE, COARSE = (
    Schedule(),
    Schedule("int16"),
    Schedule("int16", block=32),
    Schedule("int8"),
)
LAYER = Layer("matmul", 2, channels=512, filters=512)
SITES = [f"layer{index}" for index in range(16)]
TASK = Task("all", LAYER, SITES, 64, FLOAT, True, {FLOAT: 16, FAST: 10, FINE: 12, COARSE: 7})


def learned(sensitivities, *, lossy=False):
    def measure(schedules):
        own = (
            sensitivities.get(site, 1e3) * s.error(LAYER)
            for site, s in schedules.items()
            if s != FLOAT
        )
        return math.hypot(0.01, *own)

    budget = ErrorBudget([TASK], lossy=lossy)
    budget.start(measure)
    while budget.refine(measure):
        pass
    while budget.check(0.6, measure):
        pass
    return budget, measure


def test_only_the_sensitive_layers_stay_in_float():
    budget, measure = learned({"layer3": 1e5, "layer11": 1e7})
    chosen = budget.within(0.6)
    assert [site for site, each in chosen.items() if each == FLOAT] == ["layer3", "layer11"]
    assert measure(chosen) <= 0.6
    assert COARSE not in chosen.values()


@pytest.mark.parametrize(("error", "taken"), [(0.5, True), (0.7, False)])
def test_known_schedules_are_taken_against_the_estimates_only_if_they_pass(error, taken):
    budget, known = learned(dict.fromkeys(SITES, 4e3))[0], dict.fromkeys(SITES, FINE)
    assert FLOAT in budget.within(0.6).values()
    budget.check_known(known, 0.6, lambda _: error)
    assert (budget.within(0.6) == known) == taken


@pytest.mark.parametrize(
    ("windows", "channels", "points", "usual"),
    [
        ([Window(7, 2)] * 2, 3, [6, 8], 8),
        ([Window(3, 2)] * 2, 64, [], 0),
        ([Window(3, 2)], 64, [6, 8, 10, 12, 14], 0),
        ([Window(7, 2, dilation=2)] * 2, 3, [], 0),
        ([Window(16, 16)] * 2, 3, [], 0),
    ],
)
def test_a_strided_layer_takes_the_transforms_that_save_enough(windows, channels, points, usual):
    layer, isa = Layer("conv", 2, tuple(windows), channels, 64), Machine("linux", "avx2").isa
    assert transforms_of(layer) == points
    assert usual_schedule(layer, isa, 1, rounds=True).transform == usual
    assert usual_schedule(layer, isa, 1, rounds=False).transform == 0


@pytest.mark.parametrize("share", [0.15, 0.3, 0.6])
def test_alike_layers_use_the_budget_and_keep_within_it(share):
    budget, measure = learned(dict.fromkeys(SITES, 2e3))
    assert 0.75 * share < measure(budget.within(share)) <= share * 1.001


@pytest.mark.parametrize(
    "sensitive", [lambda depth, kind: depth < 3, lambda depth, kind: kind == 0]
)
def test_a_few_measurements_find_sensitive_early_layers_and_a_sensitive_kind(sensitive):
    sites = {(depth, kind): f"{depth}/{kind}" for depth in range(12) for kind in range(4)}
    tasks = [
        Task(
            str(kind),
            LAYER,
            [f"{d}/{kind}" for d in range(12)],
            64,
            FLOAT,
            True,
            {FLOAT: 16, FAST: 10},
        )
        for kind in range(4)
    ]
    bad = {site for place, site in sites.items() if sensitive(*place)}

    def measure(schedules):
        return math.hypot(
            *(0.5 if s in bad else 0.01 for s, each in schedules.items() if each == FAST)
        )

    budget = ErrorBudget(tasks, sites.values(), lossy=False)
    budget.start(measure)
    for _ in range(5):
        budget.refine(measure)
    assert {site for site, each in budget.within(0.6).items() if each == FLOAT} == bad


@pytest.mark.parametrize(("share", "rounds"), [(0.2, False), (0.6, True)])
def test_nothing_is_rounded_to_save_less_than_is_asked(share, rounds):
    budget = ErrorBudget([TASK], lossy=False, least_saving=0.2)
    budget.start(lambda schedules: 2e3 * math.hypot(*(s.error(LAYER) for s in schedules.values())))
    assert (set(budget.within(share).values()) != {FLOAT}) == rounds


def test_a_known_tail_makes_the_first_check_pass():
    def typical(schedules):
        return 2e3 * math.hypot(*(each.error(LAYER) for each in schedules.values()))

    budget = ErrorBudget([TASK], lossy=False)
    budget.start(typical)
    budget.expect_tail(3.1)
    budget.check(0.6, lambda schedules: 3 * typical(schedules))
    assert budget.passed
    assert set(budget.within(0.6).values()) != {FLOAT}


def test_a_long_tail_of_errors_costs_the_8_bits_but_not_the_16():
    def typical(schedules):
        return math.hypot(*(each.error(LAYER) for each in schedules.values()))

    budget = ErrorBudget([TASK], lossy=True)
    budget.start(typical)

    def worst(schedules):
        return 30 * typical(schedules)

    for _ in range(2):
        budget.check(0.6, worst)
    chosen = budget.within(0.6)
    assert FLOAT not in chosen.values()
    assert worst(chosen) <= 0.6


def test_no_budget_means_float_and_a_lossy_one_takes_8_bits():
    assert set(learned({})[0].within(0).values()) == {FLOAT}
    assert set(learned(dict.fromkeys(SITES, 1), lossy=True)[0].within(0.6).values()) == {COARSE}


def test_a_recipe_stores_only_the_sites_that_differ_from_their_kind():
    stored = by_label(
        dict.fromkeys(SITES, LAYER), dict.fromkeys(SITES, "int16") | {"layer3": "float"}
    )
    assert (stored.layers, stored.sites) == ({"matmul 512->512": "int16"}, {"layer3": "float"})


def test_a_generators_step_rounds_only_its_weights():
    layer, isa = Layer("matmul", 2, channels=576, filters=576), Machine("linux", "avx2").isa
    assert usual_schedule(layer, isa, 1, rounds=True).format == "int16"
    assert usual_schedule(layer, isa, 1, rounds=True, decodes=True).format == "w16"
    assert usual_schedule(layer, isa, 1, rounds=False, decodes=True).format == "float"
    assert {each.format for each in algorithms(layer, 1, isa, 1, lossy=False)} == {"float", "w16"}
    assert "int16" in {each.format for each in algorithms(layer, 8, isa, 1, lossy=False)}


@pytest.mark.parametrize(("seconds", "fastest"), [(6.5, "int8"), (5, "w4")])
def test_four_bits_count_only_where_they_save_much(seconds, fastest):
    task = Task("all", LAYER, SITES, 1, FLOAT, True, TASK.seconds | {Schedule("w4"): seconds})
    assert task.fastest(lossy=True).format == fastest
