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
from autotune.measure.paired import Slot
from autotune.objective.errors import Errors
from autotune.objective.limits import Limits
from autotune.objective.metrics import Footprint
from autotune.objective.objective import Objective
from autotune.space.knob import Knob
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.store.records import Result, Trial
from autotune.study.context import Study
from autotune.study.finalize.ablate import ablate
from autotune.study.finalize.select import finalize
from autotune.study.finalize.validate import as_finalist
from autotune.study.finalize.verdict import decide, searched_enough
from autotune.study.progress import Progress
from autotune.study.search.loop import Search, sampler_for
from autotune.targets.placement import Placement

BLOCK_NOISE, PROCESS_BIAS, SLOW_SPELL = 0.05, 0.02, 1.5
RUN_SECONDS = 0.025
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
        self.seconds = RUN_SECONDS / speed * math.exp(machine.random.gauss(0, PROCESS_BIAS))
        machine.spend(0.3)

    def block(self, slot, runs, warm_up):
        noise = math.exp(self.machine.random.gauss(0, BLOCK_NOISE))
        return [self.machine.spend(self.seconds * noise) for _ in range(runs)]

    burst = block

    def footprint(self):
        return Footprint()


class Simulator:
    """All that the search needs. `speed` and `error` are functions of a recipe's knobs."""

    def __init__(self, seed, speed, error):
        self.machine, self.speed, self.error = Machine(seed), speed, error
        self.timer = Timer(self.load, [Slot("", 1, 0)], 4 * RUN_SECONDS)
        self.baseline = self.start(self.build(Recipe()))

    def build(self, recipe):
        file = SimpleNamespace(size=FILE.size * (1.28 if "large" in recipe.knobs else 1))
        return SimpleNamespace(recipe=recipe, fingerprint=recipe.key, compiled=None, file=file)

    def start(self, candidate):
        return Process(self.machine, self.speed(candidate.recipe.knobs))

    def load(self, candidates):
        return contextlib.nullcontext([self.start(candidate) for candidate in candidates])

    def check(self, candidate):
        errors = Errors(error=self.error(candidate.recipe.knobs))
        return Result("measured", fingerprint=candidate.fingerprint, errors=errors)

    def trial(self, recipe, claim, bar):
        if not claim(recipe.key):
            return None
        reading = self.timer.read(self.baseline, self.start(self.build(recipe)), bar)
        return replace(self.check(self.build(recipe)), readings=(reading,))

    def time(self, recipe, against=None):
        return self.timer.fresh(self.build(against or Recipe()), self.build(recipe))

    def durations(self, like):
        return Durations(reading=self.timer.reading_seconds)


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

    def confirm(self, candidate, check, count):
        return self.timer.fresh(self.build(Recipe()), candidate, count)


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
    trials, sampler = MemoryStore(), sampler_for(study, study.spec.seed)
    return Search(study, sampler, trials, LoneMember()).coordinate(), trials


def finalists_of(study, trials, earlier=()):
    tested = [*earlier, *finalize(study, trials, earlier)]
    return [*{finalist.trial: finalist for finalist in tested}.values()]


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
