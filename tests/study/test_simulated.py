"""Whole studies on simulated times: the real search, finals and verdict, with no runtime."""

import contextlib
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from autotune.evaluate.protocol import Durations
from autotune.evaluate.records import REVISION, Baseline, Conditions, FinalCheck, Findings
from autotune.evaluate.timer import Timer
from autotune.kernels.study_calibration import KernelCalibration
from autotune.measure.clock import Clock
from autotune.measure.paired import Pair, Slot
from autotune.measure.race import Noise
from autotune.objective.errors import Errors
from autotune.objective.limits import Limits
from autotune.objective.metrics import Footprint, Reading
from autotune.objective.objective import MIN_GAIN, MIN_PROCESS_PAIRS, Objective, settled
from autotune.space.knob import Knob
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.store.records import Result, Trial
from autotune.study.context import Study
from autotune.study.finalize.ablate import ablate
from autotune.study.finalize.select import finalize
from autotune.study.finalize.validate import as_finalist, revalidate
from autotune.study.finalize.verdict import decide, searched_enough
from autotune.study.progress import Progress
from autotune.study.search.loop import Search, proposer_for
from autotune.study.search.stopping import StopRules
from autotune.targets.placement import Placement

BLOCK_NOISE, PROCESS_BIAS, SLOW_SPELL = 0.05, 0.02, 1.5
RUN_SECONDS = 0.025
# Feeds of unequal time: many short ones, and a few that take as long as all of those.
SLOTS = Slot("short", 1, 0, 30, 0, RUN_SECONDS / 3), Slot("long", 1, 0, 3, 1, RUN_SECONDS * 3)
CANDIDATES = 20
FILE = SimpleNamespace(size=100)
PICK = Knob(
    name="pick", type="choice", default="", values=[*map(str, range(CANDIDATES))], config="pick"
)


class Machine:
    """A clock on which slow spells of 1 to 5 s come about a third of the time."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now, self.slow, self.changes = 0.0, True, 0.0

    def time(self):
        return self.now

    def spend(self, seconds):
        while self.now >= self.changes:
            self.slow = not self.slow
            self.changes += self.random.uniform(1, 5) if self.slow else self.random.uniform(2, 10)
        seconds *= SLOW_SPELL if self.slow else 1
        self.now += seconds
        return seconds


class Process:
    def __init__(self, machine, speed):
        self.machine = machine
        self.seconds = 1 / speed * math.exp(machine.random.gauss(0, PROCESS_BIAS))
        machine.spend(0.3)

    def block(self, slot, runs, warm_up):
        noise = math.exp(self.machine.random.gauss(0, BLOCK_NOISE))
        return [self.machine.spend(SLOTS[slot].seconds * self.seconds * noise) for _ in range(runs)]

    burst = block

    def footprint(self):
        return Footprint()


class Simulator:
    """All that the search needs. `speed` and `error` are functions of a recipe's knobs."""

    def __init__(self, seed, speed, error):
        self.machine, self.speed, self.error = Machine(seed), speed, error
        self.timer = Timer(self.load, SLOTS, 6 * RUN_SECONDS)
        self.noise, self.leaders = Noise(), {}

    def build(self, recipe, final=False):
        file = SimpleNamespace(size=FILE.size * (1.28 if "large" in recipe.knobs else 1))
        return SimpleNamespace(recipe=recipe, fingerprint=recipe.key, compiled=None, file=file)

    def start(self, candidate):
        return Process(self.machine, self.speed(candidate.recipe.knobs))

    def load(self, candidates, reading):
        return contextlib.nullcontext([self.start(candidate) for candidate in candidates])

    def check(self, candidate):
        errors = Errors(error=self.error(candidate.recipe.knobs))
        return Result("measured", fingerprint=candidate.fingerprint, errors=errors, excess=-1)

    def trial(self, recipe, claim, best):
        if not claim(recipe.key):
            return None
        leader = best if best and best.gain > 1 else Trial(None, Recipe(), "", None, (1,))
        if leader.number not in self.leaders:
            self.leaders[leader.number] = self.start(self.build(leader.recipe))
        sides = self.leaders[leader.number], self.start(self.build(recipe))
        reading, lost = (
            self.timer.race(*sides, self.noise) if best else (self.timer.read(*sides), False)
        )
        found = {"readings": (reading.scaled(leader.gain),), "pruned": lost}
        return replace(self.check(self.build(recipe)), against=leader.number, **found)

    def time(self, recipe, against=None):
        return (next(self.timer.fresh(self.build(against or Recipe()), self.build(recipe))),)

    def durations(self, like):
        return Durations(reading=self.timer.reading_seconds + 0.6, final_check=3, publish=2)


class FinalSimulator(Simulator):
    """The knob `fragile` fails on a stress input."""

    def __init__(self, seed, speed, error, held_out_error):
        super().__init__(seed, speed, error)
        self.held_out_error, self.checked = held_out_error, []

    def compile(self, finalist):
        return finalist

    def shipped(self, finalist):
        return self.build(finalist.recipe)

    def survives(self, candidate):
        return "fragile" not in candidate.recipe.knobs

    def final_check(self, candidate):
        knobs, failed = candidate.recipe.knobs, not self.survives(candidate)
        self.checked.append(knobs.get("pick"))
        check = FinalCheck(
            Errors(error=self.held_out_error(knobs)), Errors(), (), revision=REVISION
        )
        return replace(check, findings=Findings("it crashes" * failed), failed_under_stress=failed)

    def confirm(self, candidate, check, first):
        return self.timer.fresh(self.build(Recipe()), candidate, first)


class MemoryStore(list):
    trials = list.copy

    def claim(self, recipe, origin, *_):
        self.append(Trial(len(self), recipe, origin, Result("running")))
        return len(self) - 1

    def finish(self, number, result, gains):
        self[number] = replace(self[number], result=result, gains=gains)


class LoneMember:
    name = "alone"
    others = dict

    def claim(self, recipe, fingerprint, limit, record):
        return record()

    def nothing(self, *_, **__):
        pass

    open = close = building = release_abandoned = release = nothing


def simulated(seed, speed, error=lambda k: 0, held_out_error=lambda k: 0, knobs=(), **settings):
    """Make a study of the knob `pick`, whose values are the candidates, or of other `knobs`."""
    model = SimpleNamespace(float16=False, quantized=False, file=FILE)
    held_to = Baseline(True, "", Errors(), 0), Limits(0.05, 0.01), Placement("cpu", 1, 1, 1)
    return Study(
        spec=Spec.parse({"model": "simulated", "seed": seed, **settings}),
        objectives=(Objective.named("latency"),),
        space=Space(knobs=knobs or (PICK,), pinned={}, findings={}, sites={}),
        kernels=KernelCalibration(),
        conditions=Conditions(model, *held_to),
        evaluator=FinalSimulator(seed, speed, error, held_out_error),
        clock=Clock(3600),
        progress=Progress(quiet=True),
    )


def search(study):
    trials, sampler = MemoryStore(), proposer_for(study, study.spec.seed)
    return Search(study, sampler, trials, LoneMember()).coordinate(), trials


def finalists_of(study, trials, earlier=()):
    tested = [*earlier, *finalize(study, trials, earlier)]
    return [*{finalist.key: finalist for finalist in tested}.values()]


def conclude(study):
    finalists = finalists_of(study, search(study)[1])
    return decide(finalists, study.objectives, study.conditions.baseline, finished=True)


def trial_of(study, values, gain):
    recipe = study.space.recipe(values, {})
    return Trial(0, recipe, "", Result("measured", errors=Errors()), (gain,))


def ablated(study, values, gain):
    whole = as_finalist(trial_of(study, values, gain))
    return [whole, *ablate(study, whole, [], safer_than=1)][-1].recipe.knobs


def transforms(*names):
    return tuple(Knob(name=name, type="bool", default=False, transform=name) for name in names)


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


@pytest.mark.parametrize(("worth", "fewest", "most"), [(1.0, 0, 30), (1.1, 95, 100)])
def test_a_setting_that_grows_the_file_has_to_show_its_worth(worth, fewest, most):
    def kept(seed):
        knobs = transforms("small", "large")
        study = simulated(seed, lambda k: worth if "large" in k else 1, knobs=knobs)
        return "large" in ablated(study, {"small": True, "large": True}, worth)

    assert fewest <= sum(map(kept, range(100))) <= most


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
    assert (last.early, last.confirmation) == (False, early.confirmation)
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
    searched = machine.now
    finalists = finalists_of(study, trials)
    decision = decide(finalists, study.objectives, study.conditions.baseline, finished=True)
    assert (reasons, decision.verdict) == (["budget"], "tie" if gain == 1 else "improved")
    assert machine.now + study.evaluator.durations(None).publish <= 1.02 * budget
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


def test_a_finalist_that_rounds_too_much_is_followed_by_a_larger_margin():
    margin = Knob(name="native.margin", type="choice", default="", values=["55", "85"], config="m")

    def error(knobs):
        return 1e-5 * (CANDIDATES + int(knobs["pick"]))

    def held_out(knobs):
        return float(knobs["native.margin"] == "55")

    study = simulated(0, lambda k: 2 if k else 1, error, held_out, knobs=(PICK, margin))
    tried = [("9", "55", 3), ("8", "55", 2.6), ("7", "55", 2.3), ("0", "85", 2)]
    trials = []
    for number, (pick, value, gain) in enumerate(tried):
        recipe = Recipe({"pick": pick, "native.margin": value})
        result = study.evaluator.trial(recipe, lambda _: True, None)
        trials.append(Trial(number, recipe, "", result, (gain,)))
    assert [each.trial for each in finalists_of(study, trials)] == [0, 3]
