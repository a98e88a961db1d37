"""What follows a quantized finalist that is out, in simulated studies."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from autotune.measure.clock import Clock, OutOfTime
from autotune.objective.errors import Errors
from autotune.report.history import comparable, worth_in_search
from autotune.space.knob import Knob
from autotune.space.precision import DOUBLED, KEEP_FLOAT, QUANTIZE, Group, Ranking
from autotune.space.safer import doubled, fastest_safer
from autotune.store.records import Result, Trial
from autotune.study.finalize.select import finalize
from autotune.study.search.loop import Search, proposer_for
from autotune.study.search.neighbours import bolder, safer
from tests.study.simulator import LoneMember, MemoryStore, simulated, transforms

GROUPS = 20
QUANTIZED = {"transform": QUANTIZE, "lossy": True}
KNOBS = (
    Knob(
        name=QUANTIZE,
        type="choice",
        default="off",
        values=["off", "dynamic"],
        parameter="mode",
        **QUANTIZED,
    ),
    Knob(
        name=KEEP_FLOAT,
        type="int",
        default=0,
        values=[*range(GROUPS)],
        parameter="keep_float",
        unless={QUANTIZE: ["off"]},
        **QUANTIZED,
    ),
    *transforms("exact"),
)
RANKING = Ranking(
    {QUANTIZE: "dynamic"},
    False,
    tuple(Group((f"n{i}",), 1, 0.01, 0.2) for i in range(GROUPS)),
    0,
    1,
    1,
)


def share(knobs):
    return (QUANTIZE in knobs) * (1 - knobs.get(KEEP_FLOAT, 0) / GROUPS)


DOUBLING = Knob(
    name=DOUBLED,
    type="bool",
    default=False,
    parameter="doubled",
    unless={QUANTIZE: ["off"]},
    **QUANTIZED,
)


def error(knobs):
    return 0.035 * math.sqrt(share(knobs)) / (5 if DOUBLED in knobs else 1)


def finalized(worse, stress=0, knobs=KNOBS, **settings):
    """Errors are `worse` times the search's on held-out feeds, and `stress` times under stress."""
    study = simulated(
        0,
        lambda k: 1 + 0.2 * ("exact" in k) + share(k) / (2 if DOUBLED in k else 1),
        error,
        lambda k: worse * error(k),
        knobs,
        **settings,
    )
    study = replace(study, space=replace(study.space, rankings={"dynamic": RANKING}))
    tried = []

    def survives(candidate):
        tried.append(candidate.recipe.knobs)
        return stress * error(candidate.recipe.knobs) <= 0.05

    study.evaluator.survives, store = survives, MemoryStore()
    search = Search(study, proposer_for(study, 0), store, LoneMember())
    for values in ({}, {QUANTIZE: "dynamic"}, {QUANTIZE: "dynamic", KEEP_FLOAT: 1}):
        search.add({"exact": True} | values)
    *_, last = finalize(study, store.trials(), [], add_trial=search.add)
    assert last.confirmed
    return last, len(study.evaluator.checked), tried


@pytest.mark.parametrize(("worse", "least"), [(1.5, 9), (2, 14)])
def test_a_new_trial_keeps_as_much_in_float_as_the_failure_calls_for(worse, least):
    last, looks, _ = finalized(worse)
    assert (last.trial, looks) == (3, 2)
    assert last.recipe.knobs[KEEP_FLOAT] in (least - 1, least)


def test_a_failure_under_stress_is_not_looked_for_in_the_exact_settings():
    last, looks, tried = finalized(1, stress=1.8)
    assert (last.trial, looks) == (3, 2)
    assert all("exact" in knobs for knobs in tried)


def test_doubled_products_follow_where_too_much_would_have_to_stay_in_float():
    last, looks, _ = finalized(5, knobs=(*KNOBS, DOUBLING))
    assert looks == 2
    assert last.recipe.knobs == {"exact": True, QUANTIZE: "dynamic", DOUBLED: True}


@pytest.mark.parametrize("case", [{"worse": 5}, {"worse": 2, "trials": 3}])
def test_without_a_safer_trial_the_exact_one_follows(case):
    last, *_ = finalized(**case)
    assert last.recipe.knobs == {"exact": True}


@pytest.mark.parametrize(
    ("left", "exact_gain", "follows"), [(100, 1.3, 1), (16, 1.3, 2), (16, 1.1, 1)]
)
def test_with_time_for_one_more_finalist_a_good_exact_one_goes_first(
    left, exact_gain, follows, monkeypatch
):
    study = simulated(0, lambda k: 1.3, error, lambda k: 2 * error(k), KNOBS)
    monkeypatch.setattr("autotune.measure.clock.time", SimpleNamespace(monotonic=lambda: 0))
    space = replace(study.space, rankings={"dynamic": RANKING})
    study = replace(study, space=space, clock=Clock(left))
    recipes = {QUANTIZE: "dynamic"}, {QUANTIZE: "dynamic", KEEP_FLOAT: 16}, {"exact": True}
    trials = [
        Trial(n, space.recipe(k, {}), "", Result("measured", errors=Errors(error=error(k))), (g,))
        for n, (k, g) in enumerate(zip(recipes, (2, 1.45, exact_gain), strict=True))
    ]
    assert [*dict.fromkeys(each.trial for each in finalize(study, trials, []))] == [0, follows]


def test_a_lucky_pruned_trial_has_to_beat_those_that_there_was_no_time_to_time_again():
    study = simulated(0, lambda k: 1.5 if "exact" in k else 2, error, lambda k: 2 * error(k), KNOBS)
    space = replace(study.space, rankings={"dynamic": RANKING})
    study, time = replace(study, space=space), study.evaluator.time
    recipes = {QUANTIZE: "dynamic"}, {QUANTIZE: "dynamic", KEEP_FLOAT: 16}, {"exact": True}
    results = [
        Result("measured", errors=Errors(error=error(k) * (QUANTIZE in k)), pruned="exact" in k)
        for k in recipes
    ]
    trials = [
        Trial(n, space.recipe(recipes[n], {}), "", results[n], (gain,))
        for n, gain in enumerate((3, 2, 2.2))
    ]

    def time_only_the_exact_one(recipe, against=None):
        if recipe is trials[1].recipe:
            raise OutOfTime
        return time(recipe, against)

    study.evaluator.time = time_only_the_exact_one
    assert [*dict.fromkeys(each.trial for each in finalize(study, trials, []))] == [0, 1]


@pytest.mark.parametrize(("excess", "counts"), [(-0.1, []), (0.05, [6]), (0.5, [13]), (3, [])])
def test_a_rejected_trial_is_followed_by_one_that_should_fit(excess, counts):
    space = replace(simulated(0, None, knobs=KNOBS).space, rankings={"dynamic": RANKING})
    result = Result("rejected", errors=Errors(), excess=excess)
    trial = Trial(0, space.recipe({QUANTIZE: "dynamic"}, {}), "", result)
    assert [values[KEEP_FLOAT] for values in safer(space, trial)] == counts


def test_safer_trials_follow_a_rejected_one_in_growing_steps():
    """The error falls far more slowly than the ranking says."""
    study = simulated(0, lambda k: 1 + share(k), lambda k: 0.045 * share(k) ** 0.12, knobs=KNOBS)
    study = replace(study, space=replace(study.space, rankings={"dynamic": RANKING}))
    check, limits = study.evaluator.check, study.conditions.limits.for_search()

    def limited(candidate):
        result = check(candidate)
        excess = limits.excess(result.errors)
        return replace(result, status="rejected" if excess > 0 else "measured", excess=excess)

    study.evaluator.check = limited
    search = Search(study, proposer_for(study, 0), MemoryStore(), LoneMember())
    trials = search.add({QUANTIZE: "dynamic"})
    assert [trial.result.status for trial in trials] == ["rejected", "rejected", "measured"]


def test_a_lossy_native_finalist_is_followed_by_a_margin_that_should_pass():
    margins = {"type": "int", "default": 100, "values": [25, 40, 55, 70, 85]}
    knobs = (
        Knob(name="native.lossy", config="lossy", type="bool", default=False, lossy=True),
        Knob(name="native.margin", config="margin", **margins),
    )

    def left(knobs):
        return 1 - knobs.get("native.margin", 100) / 100

    study = simulated(
        0, lambda k: 1 + left(k), lambda k: 0.05 * left(k), lambda k: 0.1 * left(k), knobs
    )
    store = MemoryStore()
    search = Search(study, proposer_for(study, 0), store, LoneMember())
    search.add({"native.lossy": True, "native.margin": 40})
    *_, last = finalize(study, store.trials(), [], add_trial=search.add)
    assert last.confirmed and last.recipe.knobs["native.margin"] == 70


@pytest.mark.parametrize("kind", [{"config": "flag"}, {"parameter": "flag", **QUANTIZED}])
def test_another_flag_or_form_gives_the_same_layers_no_second_look(kind):
    flag = Knob(name="flag", type="bool", default=False, **kind)

    def lucky(knobs):
        return error(knobs) / (4 if "flag" in knobs else 1)

    study = simulated(
        0,
        lambda k: 1 + share(k) - 0.1 * ("flag" in k),
        lucky,
        lambda k: 2 * lucky(k),
        (*KNOBS, flag),
    )
    study = replace(study, space=replace(study.space, rankings={"dynamic": RANKING}))
    store = MemoryStore()
    search = Search(study, proposer_for(study, 0), store, LoneMember())
    for values in ({}, {"flag": True}):
        search.add({QUANTIZE: "dynamic"} | values)
    tested = finalize(study, store.trials(), [], add_trial=search.add)
    assert {finalist.trial for finalist in tested} == {0, 2}


def test_the_safer_trial_quantizes_in_the_form_that_was_ranked():
    coarse = Knob(name="coarse", type="bool", default=False, parameter="coarse", **QUANTIZED)
    study = simulated(
        0,
        lambda k: 1 + share(k),
        error,
        lambda k: 0.07 if "coarse" in k else error(k),
        (*KNOBS, coarse),
    )
    study = replace(study, space=replace(study.space, rankings={"dynamic": RANKING}))
    store = MemoryStore()
    search = Search(study, proposer_for(study, 0), store, LoneMember())
    search.add({QUANTIZE: "dynamic", "coarse": True})
    *_, last = finalize(study, store.trials(), [], add_trial=search.add)
    assert last.confirmed and last.recipe.knobs[QUANTIZE] == "dynamic"


def test_a_safer_trial_whose_error_fell_too_little_is_followed_before_the_next_look():
    def slowly(knobs):
        return 0.035 * share(knobs) ** 0.35

    study = simulated(0, lambda k: 1 + share(k), slowly, lambda k: 1.7 * slowly(k), KNOBS)
    study = replace(study, space=replace(study.space, rankings={"dynamic": RANKING}))
    store = MemoryStore()
    search = Search(study, proposer_for(study, 0), store, LoneMember())
    search.add({QUANTIZE: "dynamic"})
    tested = [*finalize(study, store.trials(), [], add_trial=search.add)]
    assert {finalist.trial for finalist in tested} == {0, 2} and tested[-1].confirmed


@pytest.mark.parametrize(("reach", "tries"), [(0.013, 1), (0.03, 0)])
def test_a_long_tail_leaves_no_room_to_quantize_more(reach, tries):
    space = replace(simulated(0, None, knobs=KNOBS).space, rankings={"dynamic": RANKING})
    result = Result("measured", errors=Errors(error=0.01, reach=reach), excess=-0.75)
    trial = Trial(0, space.recipe({QUANTIZE: "dynamic", KEEP_FLOAT: 10}, {}), "", result, (2,))
    assert len([*bolder(space, [trial])]) == tries


@pytest.mark.parametrize(
    ("values", "unrepeated"), [({QUANTIZE: "dynamic"}, True), ({"other": True}, False)]
)
def test_only_quantization_leads_without_a_second_timing_when_time_is_short(values, unrepeated):
    study = simulated(0, lambda k: 1.6 ** len(k), knobs=(*KNOBS, *transforms("other")), trials=2)
    study, store = replace(study, clock=Clock(60)), MemoryStore()
    proposer = proposer_for(study, 0, earlier=[{"exact": True}, {"exact": True} | values])
    Search(study, proposer, store, LoneMember()).coordinate()
    assert store[1].gain > store[0].gain
    assert store[1].result.unrepeated == unrepeated


def test_a_doubled_trial_keeps_enough_in_float_for_the_error_to_fall():
    study = simulated(0, lambda k: 1, knobs=(*KNOBS, DOUBLING))
    groups = tuple(Group((f"n{i}",), 1, 0.01, 0.8**i) for i in range(GROUPS))
    space = replace(study.space, rankings={"dynamic": replace(RANKING, groups=groups)})
    knobs = {QUANTIZE: "dynamic", KEEP_FLOAT: 8}
    assert [doubled(space, knobs, share)[KEEP_FLOAT] for share in (1, 0.25)] == [2, 8]


@pytest.mark.parametrize(("run_seconds", "doubles"), [(25, True), (38, False), (0, False)])
def test_doubling_follows_where_it_saves_more_than_float_layers_leave(run_seconds, doubles):
    space = simulated(0, lambda k: 1, knobs=(*KNOBS, DOUBLING)).space
    space = replace(space, rankings={"dynamic": replace(RANKING, run_seconds=run_seconds)})
    values = fastest_safer(space, {QUANTIZE: "dynamic"}, 0.6)
    assert (DOUBLED in values, values[KEEP_FLOAT]) == (doubles, 0 if doubles else 13)


@pytest.mark.parametrize(("share", "doubles", "count"), [(0.6, True, 0), (0.95, False, 4)])
def test_a_long_tail_needs_more_layers_in_float_so_doubling_comes_sooner(share, doubles, count):
    space = simulated(0, lambda k: 1, knobs=(*KNOBS, DOUBLING)).space
    space = replace(space, rankings={"dynamic": replace(RANKING, run_seconds=38)})
    values = fastest_safer(space, {QUANTIZE: "dynamic"}, share, long_tail=True)
    assert (DOUBLED in values, values[KEEP_FLOAT]) == (doubles, count)


def test_a_doubled_trial_without_the_safeguards_gets_no_look():
    coarse = Knob(name="coarse", type="bool", default=False, parameter="coarse", **QUANTIZED)
    study = simulated(
        0,
        lambda k: 1 + share(k) / (2 if DOUBLED in k else 1) + 0.2 * ("coarse" in k),
        lambda k: 0.035 if "coarse" in k else error(k),
        lambda k: 0.175 if "coarse" in k else 5 * error(k),
        (*KNOBS, DOUBLING, coarse),
    )
    study = replace(study, space=replace(study.space, rankings={"dynamic": RANKING}))
    store = MemoryStore()
    search = Search(study, proposer_for(study, 0), store, LoneMember())
    for values in ({}, {DOUBLED: True, "coarse": True}, {DOUBLED: True}):
        search.add({QUANTIZE: "dynamic"} | values)
    tested = [*finalize(study, store.trials(), [], add_trial=search.add)]
    assert {finalist.trial for finalist in tested} == {0, 2} and tested[-1].confirmed


@pytest.mark.parametrize(("kept", "worth"), [(0, 3.0), (12, 1.5), (18, None)])
def test_quantization_is_worth_what_it_gave_with_as_many_layers_in_float(kept, worth):
    space = simulated(0, None, knobs=KNOBS).space

    def recipe(count):
        return space.recipe({QUANTIZE: "dynamic", KEEP_FLOAT: count}, {})

    gains = {0: 3.0, 1: 2.9, 12: 1.5}
    trials = [Trial(n, recipe(n), "", Result("measured"), (gain,)) for n, gain in gains.items()]
    alike = comparable(space, trials, recipe(kept), [QUANTIZE])
    assert worth_in_search(space, alike, [QUANTIZE]) == worth
