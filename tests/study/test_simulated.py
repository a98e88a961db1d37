"""Whole studies on simulated times: the real search, finals and verdict, with no runtime."""

import math
import random
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from autotune.evaluate.records import Finalist
from autotune.measure.child import Unanswered
from autotune.measure.clock import Clock, OutOfTime
from autotune.measure.paired import Pair
from autotune.objective.errors import Errors
from autotune.objective.metrics import Reading
from autotune.objective.objective import MIN_GAIN, MIN_PROCESS_PAIRS, Objective, settled
from autotune.report.history import worth_in_search
from autotune.space.knob import Knob
from autotune.space.recipe import Recipe
from autotune.store.records import Result, Trial
from autotune.study.finalize.ablate import ablate
from autotune.study.finalize.select import finalize, known_wrong
from autotune.study.finalize.validate import revalidate
from autotune.study.finalize.verdict import decide, searched_enough
from autotune.study.search.loop import Search, proposer_for
from autotune.study.search.stopping import StopRules
from tests.study.simulator import (
    CANDIDATES,
    PICK,
    LoneMember,
    MemoryStore,
    ablated,
    conclude,
    finalists_of,
    search,
    simulated,
    transforms,
    trial_of,
)


def test_equal_candidates_are_almost_never_called_a_win(record_property):
    verdicts = [conclude(simulated(seed, lambda k: 1)).verdict for seed in range(100)]
    record_property("false_wins", verdicts.count("improved"))
    assert set(verdicts) <= {"tie", "improved"}
    assert verdicts.count("improved") <= 1


def test_a_true_gain_of_a_tenth_is_found(record_property):
    decisions = [
        conclude(simulated(seed, lambda k: 1.1 if k.get("pick") == "7" else 1))
        for seed in range(100)
    ]
    found = sum(
        d.verdict == "improved" and d.finalist.recipe.knobs == {"pick": "7"} for d in decisions
    )
    record_property("found", found)
    assert found >= 90


def test_ablation_drops_idle_settings_and_keeps_one_that_earns_its_place():
    knobs = PICK, Knob(name="idle", type="bool", default=False, config="idle")
    studies = (simulated(s, lambda k: 1.07 if "pick" in k else 1, knobs=knobs) for s in range(100))
    results = [ablated(study, {"pick": "1", "idle": True}, 1.07) for study in studies]
    assert sum("pick" in knobs for knobs in results) >= 90
    assert sum("idle" in knobs for knobs in results) <= 35


def test_a_transform_that_changed_nothing_is_dropped_when_there_is_no_time_to_measure():
    def out_of_time(*_):
        raise OutOfTime

    study = simulated(0, lambda _: 1.2, knobs=transforms("useful", "idle"))
    build, study.evaluator.time = study.evaluator.build, out_of_time
    study.evaluator.build = lambda recipe: SimpleNamespace(
        **vars(build(recipe)) | {"fingerprint": str("useful" in recipe.knobs)}
    )
    recipe, last = study.space.recipe({"useful": True, "idle": True}, {}), None
    with pytest.raises(OutOfTime):
        for simpler in ablate(study, Finalist(0, recipe, Errors(), {}), [], 1):
            last = simpler
    assert last.recipe.knobs == {"useful": True}


@pytest.mark.parametrize(("worth", "fewest", "most"), [(1.0, 0, 30), (1.1, 95, 100)])
def test_a_setting_that_grows_the_file_has_to_show_its_worth(worth, fewest, most):
    def kept(seed):
        knobs = transforms("small", "large")
        study = simulated(seed, lambda k: worth if "large" in k else 1, knobs=knobs)
        return "large" in ablated(study, {"small": True, "large": True}, worth)

    assert fewest <= sum(map(kept, range(100))) <= most


@pytest.mark.parametrize("cut", [False, True])
def test_a_lead_that_was_not_repeated_shows_no_worth(cut):
    def out_of_time(*_):
        raise OutOfTime

    study = simulated(0, lambda k: 1.4 if k.get("pick") == "7" else 1)
    if cut:
        study.evaluator.time = out_of_time
    trials = [trial for trial in search(study)[1] if trial.recipe.knobs == {"pick": "7"}]
    assert trials[0].gain == pytest.approx(1.4, rel=0.1)
    assert worth_in_search(study.space, trials, ["pick"]) == (None if cut else trials[0].gain)


@pytest.mark.parametrize(("rough", "worth"), [(1.0, None), (0.6, 2.0)])
def test_one_lost_race_shows_only_a_large_worth(rough, worth):
    space = replace(simulated(0, lambda k: 1).space, knobs=transforms("a", "b"))
    both, one = (space.recipe(dict.fromkeys(names, True), {}) for names in ("ab", "a"))
    lost = Result("measured", pruned=True, against=0)
    trials = [Trial(0, both, "", Result("measured"), (1.2,)), Trial(1, one, "", lost, (rough,))]
    assert worth_in_search(space, trials, ["b"]) == worth


def test_a_search_that_ends_in_a_long_step_says_so():
    def hang(*_):
        raise Unanswered("the worker had been at 'open' for 290 s")

    study = simulated(0, lambda k: 1)
    study.evaluator.trial = hang
    assert search(study)[0] == ["budget"]
    (notice,) = study.progress.notices
    assert "at 'open' for 290 s" in notice
    assert "--trial-timeout" in notice


def test_a_setting_that_fails_under_stress_does_not_take_the_others_with_it():
    study = simulated(0, lambda k: 1.5 ** len(k), knobs=transforms("fragile", "sturdy"))
    (finalist,) = finalists_of(study, [trial_of(study, {"fragile": True, "sturdy": True}, 2.25)])
    assert (finalist.recipe.knobs, finalist.breach) == ({"sturdy": True}, "")
    assert finalist.removed == {"fragile": "it crashes"}
    assert study.gains(finalist.confirmation)[0] == pytest.approx(1.5, rel=0.1)


def test_a_resume_does_not_confirm_the_same_recipe_again():
    study = simulated(0, lambda k: 1.5 if k.get("pick") == "7" else 1)
    trials = search(study)[1]
    first = finalists_of(study, trials)
    assert finalists_of(study, trials, first) == first
    assert study.evaluator.checked == ["7"]


def test_three_finalists_each_safer_than_the_last_and_then_a_strict_one():
    def error(knobs):
        return int(knobs.get("pick", 0)) * 0.002

    def speed(knobs):
        return 1.3 ** (int(knobs.get("pick", -1)) + 1)

    study = simulated(0, speed, error, held_out_error=lambda knobs: 100 * error(knobs))
    decision = conclude(study)
    assert study.evaluator.checked == ["19", "18", "17", "0"]
    assert (decision.verdict, decision.finalist.recipe.knobs) == ("improved", {"pick": "0"})


@pytest.mark.parametrize(
    ("settings", "reason", "trials"),
    [
        ({}, "exhausted", CANDIDATES),
        ({"trials": 4}, "trials", 4),
        ({"patience": 3}, "patience", 4),
        ({"goal": 1.5}, "goal", 1),
        ({"goal": 3}, "exhausted", CANDIDATES),
    ],
)
def test_stop_rules(settings, reason, trials):
    study = simulated(0, lambda k: 2 if k.get("pick") == "0" else 1, **settings)
    reasons, tried = search(study)
    assert (reasons, len(tried)) == ([reason], trials)


@pytest.mark.parametrize(
    ("settings", "origin", "stops"),
    [({}, "sweep", 30), ({}, "tpe", None), ({"trials": 99}, "sweep", None)],
)
def test_a_sweep_without_gain_ends_a_search_that_has_no_other_limit(settings, origin, stops):
    rules = StopRules(simulated(0, lambda k: 1, **settings))
    best = Trial(0, Recipe(), "queued", Result("measured"), (2,))
    reasons = {}
    for number in range(1, 40):
        rules.finished(Trial(number, Recipe(), origin, Result("measured"), (1,)), best, best)
        reasons.setdefault(tuple(rules.fired([], best)), number)
    assert reasons.get(("patience",)) == stops


def test_a_search_that_never_got_going_is_no_tie():
    def trial(origin, status):
        return Trial(0, Recipe(), origin, Result(status))

    assert not searched_enough([trial("queued", "measured")], ["budget"])
    assert not searched_enough([trial("step", "crashed")], ["trials"])
    assert not searched_enough([trial("step", "rejected")], ["budget"])
    assert not searched_enough([trial("step", "rejected"), trial("step", "crashed")], ["trials"])
    assert searched_enough([trial("step", "measured")], ["budget"])
    assert searched_enough([], ["exhausted"])


def test_a_goal_is_not_reached_on_one_lucky_reading():
    speeds = iter([1, 2])  # the baseline's process, then the first trial's
    study = simulated(0, lambda k: next(speeds, 1), goal=1.5, trials=3)
    reasons, trials = search(study)
    assert reasons == ["trials"]
    assert trials[0].gain > 1.5


def test_a_confirmation_holds_its_error_rate_however_it_stops():
    """At the margin itself, a 95% interval may lie above it 2.5 times in 100."""
    objectives, wins = (Objective.named("latency"),), 0
    for seed in range(600):
        noise, readings = random.Random(seed), []
        while not settled(objectives, readings):
            seconds = math.exp(noise.gauss(0, 0.03)) / MIN_GAIN
            readings.append(Reading((Pair("", (1.0,), (seconds,)),)))
            if len(readings) >= MIN_PROCESS_PAIRS and objectives[0].won(readings):
                wins += 1  # The budget may end here.
                break
    assert wins <= 15


def test_a_confirmation_that_was_cut_goes_on_from_its_readings():
    study = simulated(0, lambda k: 1.5 if "pick" in k else 1)
    trials = [trial_of(study, {"pick": "7"}, 1.5)]
    cut = next(f for f in finalize(study, trials, []) if len(f.confirmation) == 2)
    assert (
        decide([cut], study.objectives, study.conditions.baseline, finished=False).finalist is None
    )
    *_, last = revalidate(study, [cut])
    assert last.confirmation[:2] == cut.confirmation
    assert study.objectives[0].won(last.confirmation)
    assert study.evaluator.checked == ["7"]


def test_an_early_result_stands_until_a_later_one_is_confirmed():
    study = simulated(0, lambda k: {"1": 1.3, "2": 2}.get(k.get("pick"), 1))
    trials = [trial_of(study, {"pick": "1"}, 1.3)]
    *_, early = finalize(study, trials, [], early=True)
    trials.append(replace(trial_of(study, {"pick": "2"}, 2), number=1))
    later = [*finalize(study, trials, [early])]
    champions = [
        decide([early, each], study.objectives, study.conditions.baseline, finished=False).finalist
        for each in (later[0], later[-1])
    ]
    assert champions == [early, later[-1]]


def test_an_early_finalist_that_stays_the_best_is_not_tested_twice():
    study = simulated(0, lambda k: 1.5 if "pick" in k else 1)
    trials = [trial_of(study, {"pick": "1"}, 1.5)]
    *_, early = finalize(study, trials, [], early=True)
    *_, last = finalize(study, trials, [early])
    assert not last.early
    # The early confirmation ends at a win. The last one keeps its readings, and adds to them.
    assert (len(early.confirmation), len(last.confirmation)) == (4, 6)
    assert last.confirmation[:4] == early.confirmation
    assert study.evaluator.checked == ["1"]


def test_a_trial_that_cannot_gain_is_pruned_after_a_few_pairs():
    trials = search(simulated(0, lambda k: 2 if k.get("pick") == "0" else 1.2))[1]
    assert [trial.result.pruned for trial in trials] == [False] + [True] * (CANDIDATES - 1)
    assert max(len(trial.result.readings[0].pairs) for trial in trials[1:]) <= 4
    assert all(trial.result.against == 0 for trial in trials[1:])


@pytest.mark.parametrize("budget", [30, 60])
@pytest.mark.parametrize("gain", [1, 1.2, 2])
def test_a_study_has_its_answer_in_time_to_publish(budget, gain, monkeypatch):
    many = PICK.model_copy(update={"values": (*map(str, range(250)),)})
    study = simulated(0, lambda k: gain if k.get("pick") == "1" else 1, knobs=(many,))
    machine = study.evaluator.machine
    monkeypatch.setattr("autotune.measure.clock.time", SimpleNamespace(monotonic=machine.time))
    study = replace(study, clock=Clock(budget))
    reasons, trials = search(study)
    searched, tested = machine.now, {}
    # A real worker is stopped at the deadline. A tie may need that, and a gain must not.
    spend, publish = machine.spend, study.evaluator.durations(None).publish
    machine.spend = lambda seconds: study.clock.check() or spend(seconds)
    with suppress(*[OutOfTime] * (gain == 1)), study.clock.within(study.clock.left - publish):
        for finalist in finalize(study, trials, []):
            tested[finalist.key] = finalist
    finalists = [*tested.values()]
    decision = decide(finalists, study.objectives, study.conditions.baseline, finished=True)
    assert (reasons, decision.verdict) == (["budget"], "tie" if gain == 1 else "improved")
    assert machine.now + publish <= 1.02 * budget
    assert searched >= budget / 2 or budget < 60


@pytest.mark.parametrize(("secured", "searches"), [((), False), ((0,), True)])
def test_no_time_is_kept_back_to_confirm_a_trial_twice(secured, searches, monkeypatch):
    study = simulated(0, lambda k: 2 if k.get("pick") == "0" else 1)
    clock = SimpleNamespace(monotonic=study.evaluator.machine.time)
    monkeypatch.setattr("autotune.measure.clock.time", clock)
    study = replace(study, clock=Clock(12))
    trials = MemoryStore([trial_of(study, {"pick": "0"}, 2)])
    Search(study, proposer_for(study, 0), trials, LoneMember()).coordinate(secured=secured)
    assert (len(trials) > 1) == searches


@pytest.mark.parametrize(
    ("budget", "gain", "lossy", "pauses"),
    [(80, 1.2, False, True), (400, 1.2, False, False), (80, 1, False, False), (80, 2, True, False)],
)
def test_a_slow_model_s_stalled_search_pauses_for_a_confirmation(
    budget, gain, lossy, pauses, monkeypatch
):
    many = PICK.model_copy(update={"values": (*map(str, range(250)),), "lossy": lossy})
    speeds, patience = {None: 1, "0": gain}, None if pauses else 25
    study = simulated(0, lambda k: speeds.get(k.get("pick"), 0.5), knobs=(many,), patience=patience)
    machine = study.evaluator.machine
    monkeypatch.setattr("autotune.measure.clock.time", SimpleNamespace(monotonic=machine.time))
    study = replace(study, clock=Clock(budget))
    trials = MemoryStore([trial_of(study, {"pick": "0"}, gain)])
    searcher = Search(study, proposer_for(study, 0), trials, LoneMember())
    assert (searcher.coordinate(may_pause=True) == []) == pauses
    if pauses:
        assert len(trials) == 21
        began = machine.now
        *_, finalist = finalize(study, trials, [], early=True)
        assert finalist.confirmed
        paused = machine.now - began
        assert searcher.coordinate(secured=[0]) == ["budget"]
        assert machine.now - paused >= budget / 2


def test_a_wrong_trial_does_not_hide_the_progress_of_slower_ones():
    study = simulated(0, lambda k: 2 if k.get("pick") == "1" else 1, trials=3)
    shown = []
    study.progress.trial = lambda trial, best, left: shown.append(best.number)
    trials = MemoryStore([trial_of(study, {"pick": "0"}, 5)])
    searcher = Search(study, proposer_for(study, 0), trials, LoneMember())
    searcher.reject([0])
    searcher.coordinate()
    assert shown and 0 not in shown


def test_after_a_finalist_is_out_its_neighbours_give_way_to_a_clearly_safer_trial():
    errors = {"0": 0.039, "1": 0.038, "2": 0.037, "3": 0.036, "4": 0.025}
    study = simulated(
        0,
        lambda k: 2 - int(k["pick"]) / 5 if k else 1,
        error=lambda k: errors.get(k.get("pick"), 0),
        held_out_error=lambda k: 1.5 * errors[k["pick"]],
        knobs=(PICK.model_copy(update={"values": (*errors,), "lossy": True}),),
    )
    assert conclude(study).finalist.recipe.knobs == {"pick": "4"}
    assert study.evaluator.checked == ["0", "4"]


def test_a_result_is_confirmed_though_the_machine_gets_twice_as_slow(monkeypatch):
    many = PICK.model_copy(update={"values": (*map(str, range(250)),)})
    study = simulated(0, lambda k: 1.3 if k.get("pick") == "1" else 1, knobs=(many,))
    machine, spend = study.evaluator.machine, study.evaluator.machine.spend
    monkeypatch.setattr("autotune.measure.clock.time", SimpleNamespace(monotonic=machine.time))
    study = replace(study, clock=Clock(100))
    trials = search(study)[1]
    monkeypatch.setattr(machine, "spend", lambda seconds: spend(2 * seconds))
    finalists = finalists_of(study, trials)
    assert study.objectives[0].won(finalists[-1].confirmation)
    assert machine.now + 2 * study.evaluator.durations(None).publish <= 100


@pytest.mark.parametrize("lossy", [False, True])
def test_a_finalist_that_rounds_too_much_is_followed_by_a_larger_margin(lossy):
    margin = Knob(name="native.margin", type="choice", default="0", values=["55", "85"], config="m")
    eight_bits = Knob(name="native.lossy", type="bool", default=False, config="l", lossy=True)

    def error(knobs):
        return 1e-5 * (1 + int(knobs.get("pick", 0)))

    def held_out(knobs):
        return float(knobs.get("native.margin") == "55")

    study = simulated(0, lambda k: 1.5 ** len(k), error, held_out, knobs=(PICK, margin, eight_bits))
    tried = [("9", "55", 3), ("8", "55", 2.6), ("7", "55", 2.3), ("0", "85", 2)]
    trials = []
    for number, (pick, value, gain) in enumerate(tried):
        recipe = study.space.recipe(
            {"pick": pick, "native.margin": value, "native.lossy": lossy}, {}
        )
        result = study.evaluator.trial(recipe, lambda _: True, None)
        trials.append(Trial(number, recipe, "", result, (gain,)))
    found = finalists_of(study, trials)
    assert [each.trial for each in found] == [0, 3]


@pytest.mark.parametrize("others", [0, 1])
def test_the_only_native_trial_gets_a_larger_margin_if_it_fails_on_held_out_feeds(others):
    margin = Knob(name="native.margin", type="choice", default="0", values=["55", "85"], config="m")
    study = simulated(
        0,
        lambda k: 1.5 ** len(k),
        held_out_error=lambda k: float(k.get("native.margin") == "55"),
        knobs=(PICK, margin),
    )
    plain = replace(trial_of(study, {"pick": "2"}, 1.1), number=1)
    native = trial_of(study, {"pick": "1", "native.margin": "55"}, 2.2)
    (found,) = finalists_of(study, [native, *[plain] * others])
    assert (found.recipe.knobs["native.margin"], found.breach, found.confirmed) == ("85", "", True)


@pytest.mark.parametrize(("limits", "expected"), [(1.02, "55"), (1.3, "70"), (9, "85")])
def test_margins_that_leave_too_much_of_a_failed_error_are_passed_over(limits, expected):
    values = ["40", "55", "70", "85"]
    margin = Knob(name="native.margin", type="choice", default="0", values=values, config="m")
    study = simulated(
        0,
        lambda k: 1.5 ** len(k),
        held_out_error=lambda k: limits * 0.05 * (k.get("native.margin") == "40"),
        knobs=(PICK, margin),
    )
    (found,) = finalists_of(study, [trial_of(study, {"pick": "1", "native.margin": "40"}, 2.2)])
    assert (found.recipe.knobs["native.margin"], found.confirmed) == (expected, True)


@pytest.mark.parametrize(
    ("rounds", "tail", "ratio", "expected"),
    [
        (True, 0.085, 1.5, "85"),
        (False, 0.085, 2, None),
        (True, 0.043, 1.5, "40"),
        (True, 0.043, 2, "85"),
    ],
)
def test_a_finalist_that_rounds_must_keep_the_tail_of_its_held_out_errors_within_the_limit(
    rounds, tail, ratio, expected
):
    values = ["40", "55", "70", "85"]
    margin = Knob(name="native.margin", type="choice", default="0", values=values, config="m")
    study = simulated(0, lambda k: 1.5 ** len(k), knobs=(PICK, margin))
    final_check = study.evaluator.final_check

    def long_tailed(candidate):
        reach = tail * (100 - int(candidate.recipe.knobs.get("native.margin", 40))) / 60
        return replace(final_check(candidate), held_out=Errors(error=reach / ratio, reach=reach))

    study.evaluator.final_check = long_tailed
    knobs = {"pick": "1"} | ({"native.margin": "40"} if rounds else {})
    (found,) = finalists_of(study, [trial_of(study, knobs, 2.2)])
    assert found.confirmed
    assert found.recipe.knobs.get("native.margin") == expected


def test_a_first_trial_that_failed_its_check_neither_leads_nor_rules_out_its_margin():
    margin = Knob(name="native.margin", type="choice", default="0", values=["40"], config="m")
    study = simulated(0, lambda k: 1.5 ** len(k), knobs=(PICK, margin))
    first = trial_of(study, {"pick": "1", "native.margin": "40"}, 2.4)
    tuned = replace(trial_of(study, {"pick": "2", "native.margin": "40"}, 2.2), number=1)
    (found,) = finalists_of(study, [first])
    failed = replace(found, early=True, breach="its tail", confirmation=())
    assert known_wrong(first, [failed])
    *_, last = finalize(study, [first, tuned], [failed])
    assert (last.trial, last.confirmed) == (1, True)


@pytest.mark.parametrize(
    ("margin", "layer", "wrong"),
    [("85", "float", True), (None, "float", True), ("55", "int16", False), (None, "int16", False)],
)
def test_a_first_trial_that_needed_a_larger_margin_no_longer_leads(margin, layer, wrong):
    def native(margin, layer):
        knobs = {"native": True} | ({"native.margin": margin} if margin else {})
        return Recipe(knobs, {"native": {"layers": {"matmul": layer}}})

    study = simulated(0, lambda k: 1.5 ** len(k), knobs=transforms("a"))
    (found,) = finalists_of(study, [trial := trial_of(study, {"a": True}, 1.5)])
    trial, recipe = replace(trial, recipe=native("55", "int16")), native(margin, layer)
    assert known_wrong(trial, [replace(found, early=True, recipe=recipe)]) == wrong
