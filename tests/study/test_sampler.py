import itertools
from dataclasses import replace

import optuna
import pytest
from optuna.trial import TrialState

from autotune.measure.clock import Clock
from autotune.model.case import Case
from autotune.native.settings import LOSSY, MARGIN, NATIVE, Schedules
from autotune.objective.errors import Errors
from autotune.space.catalog import read_catalog
from autotune.space.evidence import Site
from autotune.space.knob import Knob
from autotune.space.precision import KEEP_FLOAT, QUANTIZE, Group, Ranking
from autotune.space.space import Space
from autotune.store.records import OUT_OF_TIME, Result, Trial
from autotune.study.search.proposer import QUEUED, Proposer


def flag(name, **more):
    return Knob(**{"name": name, "type": "bool", "default": False, "config": name, **more})


def space_of(*knobs):
    return Space(knobs=knobs, pinned={}, findings={}, sites={})


def search(space, gain, trials=(), queue=(), limit=1000):
    sampler, trials = Proposer(space, {}, {}, queue, seed=len(trials)), list(trials)
    while len(trials) < limit and (proposal := sampler.propose(trials, Clock())):
        gains = (gain(proposal.recipe.knobs),)
        trials.append(
            Trial(len(trials), proposal.recipe, proposal.origin, Result("measured"), gains)
        )
    return trials


def test_every_recipe_comes_once_across_a_resume():
    depth = flag("depth", type="int", default=1, values=(2, 8), unless={"a": (False,)})
    space = space_of(flag("a"), depth, flag("b"), flag("c"))
    first = search(space, len, queue=[{"c": True}, {"c": True, "depth": 8}], limit=6)
    trials = search(space, len, trials=first, queue=[{"c": True}])
    # a off, or on at three depths; times b and c; less the defaults, which are the baseline.
    assert len({trial.recipe.key for trial in trials}) == len(trials) == 4 * 4 - 1
    assert [trial.origin for trial in trials].count("queued") == 1


def test_an_opening_over_the_limit_is_followed_by_safer_forms():
    care = flag("care", type="int", default=0, values=(1, 2, 3), safer=True)
    sampler, trials = Proposer(space_of(flag("a"), care), {}, {}, [{"a": True}, {"care": 3}], 0), []
    for excess in (2, -0.1, -0.9, -0.9):
        proposal = sampler.propose(trials, Clock())
        result = Result("rejected" if excess > 0 else "measured", errors=Errors(), excess=excess)
        trials.append(Trial(len(trials), proposal.recipe, proposal.origin, result))
    assert [str(trial.recipe) for trial in trials] == ["a", "a, care=1", "a, care=2", "care=3"]


def test_it_finds_two_gains_among_knobs_that_do_harm():
    space = space_of(*(flag(f"k{n}") for n in range(16)))

    def gain(knobs):
        good = len({"k3", "k11"} & knobs.keys())
        return 1.2**good * 0.9 ** (len(knobs) - good)

    trials = search(space, gain, limit=45)
    assert set(max(trials, key=lambda trial: trial.gain).recipe.knobs) == {"k3", "k11"}
    assert {"step", "tpe"} <= {trial.origin for trial in trials}
    assert all(a.recipe != b.recipe for a, b in itertools.combinations(trials, 2))


def test_knobs_are_tried_by_the_time_that_they_touch_and_negligible_ones_never():
    knobs = [Knob(name=name, type="bool", default=False, transform=name) for name in "abc"]
    space = replace(space_of(*knobs), shares={"a": 0.2, "b": 0.001, "c": 0.6})
    assert [str(trial.recipe) for trial in search(space, lambda knobs: 1)] == ["c", "a", "a, c"]


@pytest.mark.parametrize("offered", [("2", "4", "6"), ("2", "4")])
def test_a_variant_that_lost_in_its_layer_is_left_to_the_last_sweep(offered):
    case = Case("Conv", (1, 8, 8, 8), (8, 8, 3, 3))
    tile = Knob(
        name="tile",
        type="choice",
        default="auto",
        values=["2", "4", "6"],
        kernel="tiled",
        parameter="variant",
        unless={"tiled": [False]},
    )
    knobs = Knob(name="tiled", type="bool", default=False, kernel="tiled"), tile
    space = Space(knobs, {}, {}, {"tiled": (Site("conv", case, 1, offered),)})
    timings = {"tiled": {case.label: dict(zip(offered, (1.4, 1.5, 0.8), strict=False))}}
    sampler, trials = Proposer(space, timings, {}, [{"tiled": True}], seed=0), []
    while proposal := sampler.propose(trials, Clock()):
        known = len(trials), proposal.recipe, proposal.origin, Result("measured")
        trials.append(Trial(*known, (1.3,)))
    tried = [(trial.recipe.sites["conv"].variant, trial.origin) for trial in trials]
    assert tried == [("4", "queued"), ("2", "step"), ("6", "sweep")]


def test_minor_flags_are_screened_together_and_split_where_they_matter():
    space = space_of(*(flag(f"k{n}", catalog="flags") for n in range(8)))
    (idle,) = search(space, lambda knobs: 1, limit=1)
    assert (idle.origin, len(idle.recipe.knobs)) == ("group", 8)
    trials = search(space, lambda knobs: 0.5 if "k5" in knobs else 1, limit=7)
    assert [len(trial.recipe.knobs) for trial in trials] == [8, 4, 4, 2, 2, 1, 1]
    assert [*trials[-1].recipe.knobs] == ["k5"]


def test_any_sampler_is_told_of_every_trial_with_its_constraint_and_pruning():
    told = []

    class Listener(optuna.samplers.RandomSampler):
        def after_trial(self, study, trial, state, values):
            if state != TrialState.FAIL:
                told.append(
                    (state, values, trial.constraints, "fixed_params" in trial.system_attrs)
                )

    space = space_of(*map(flag, "abcdef"))
    proposer, trials = Proposer(space, {}, {}, [{"a": True}], 0, sampler=Listener(seed=0)), []
    for result, gains in (
        (Result("measured", excess=-0.9), (1.5,)),
        (Result("rejected", excess=2), ()),
        (Result("measured", excess=-0.5, pruned=True), (1.1,)),
    ):
        proposal = proposer.propose(trials, Clock())
        trials.append(Trial(len(trials), proposal.recipe, proposal.origin, result, gains))
    proposer.propose(trials, Clock())
    assert [trial.origin for trial in trials] == ["queued", "Listener", "Listener"]
    assert told == [
        (TrialState.COMPLETE, [1.5], {"quality": -0.9}, True),
        (TrialState.PRUNED, None, {"quality": 2}, False),
        (TrialState.PRUNED, [1.1], {"quality": -0.5}, False),
    ]


def test_a_recipe_is_given_up_for_killing_its_process_but_not_for_short_budgets():
    space = space_of(flag("a"), flag("b"))
    recipe = space.recipe({"b": True}, {})
    for reason, again in ((OUT_OF_TIME, True), ("its process was killed", False)):
        cut = [Trial(n, recipe, "queued", Result("interrupted", reason)) for n in range(3)]
        assert (Proposer(space, {}, {}, [], seed=0).propose(cut, Clock()).recipe == recipe) == again


def test_a_quantized_best_trial_with_room_is_taken_to_the_limit():
    mode = Knob(name=QUANTIZE, type="choice", default="off", values=["dynamic"], transform=QUANTIZE)
    kept = Knob(name=KEEP_FLOAT, type="int", default=0, values=[*range(40)], config="kept")
    groups = tuple(Group((str(index),), 1.0) for index in range(40))
    ranking = Ranking({QUANTIZE: "dynamic"}, False, groups, 30, 3, 0)
    space = replace(space_of(mode, kept), rankings={"dynamic": ranking})
    sampler = Proposer(space, {}, {}, [{QUANTIZE: "dynamic", KEEP_FLOAT: 30}], seed=0)
    trials, counts = [], []
    while (proposal := sampler.propose(trials, Clock())).origin == "queued":
        counts.append(count := proposal.recipe.knobs[KEEP_FLOAT])
        result = Result("measured", excess=-0.5) if count >= 10 else Result("rejected", excess=1)
        gains = (2 - count / 40,) * (count >= 10)
        trials.append(Trial(len(trials), proposal.recipe, "queued", result, gains))
    assert counts == [30, 15, 7, 11, 9]


def native_spaces():
    """A space before its layers are tuned, and after."""
    knobs = [knob for knob in read_catalog("cpu", ()).knobs if knob.transform == NATIVE]
    machine = {NATIVE: {"system": "linux", "instructions": "avx2"}}
    untuned = replace(space_of(*knobs, flag("a")), arguments=machine)
    formats = {"40": "float", "55": "w16", "40 lossy": "int8"}
    schedules = {key: Schedules(layers={"matmul": own}) for key, own in formats.items()}
    return untuned, replace(untuned, schedules=schedules)


def test_steps_start_from_the_best_trial_though_an_untuned_part_of_it_was_as_fast():
    untuned, tuned = native_spaces()
    exact = {NATIVE: True, MARGIN: 40}
    tried = ((untuned, exact, 1.39), (tuned, exact, 1.1), (tuned, exact | {LOSSY: True}, 1.4))
    trials = [
        Trial(number, space.recipe(values, {}), "step", Result("measured"), (gain,))
        for number, (space, values, gain) in enumerate(tried)
    ]
    later = search(tuned, lambda knobs: 1, trials, limit=7)[3:]
    assert exact | {LOSSY: True, "a": True} in [trial.recipe.knobs for trial in later]


def test_an_untuned_trial_over_the_limit_does_not_put_safer_margins_first():
    untuned, tuned = native_spaces()
    exact, result = {NATIVE: True, MARGIN: 40}, Result("rejected", errors=Errors(), excess=2)
    first = Trial(0, untuned.recipe(exact, {}), QUEUED, result)
    proposal = Proposer(tuned, {}, {}, [exact | {LOSSY: True}], 0).propose([first], Clock())
    assert proposal.recipe.knobs == exact | {LOSSY: True}


def test_16_bit_weights_are_tried_only_in_the_mode_that_has_them():
    names = QUANTIZE, "quantize.weight_type"
    space = space_of(*(knob for knob in read_catalog("cpu", ()).knobs if knob.name in names))
    trials = search(space, lambda knobs: 1.5 if knobs.get(QUANTIZE) == "dynamic" else 1)
    steps = [trial.recipe.knobs for trial in trials if trial.origin != "sweep"]
    assert {QUANTIZE: "dynamic", names[1]: "uint8"} in steps
    assert {knobs[QUANTIZE] for knobs in steps if "16" in knobs.get(names[1], "")} <= {"static_qdq"}
