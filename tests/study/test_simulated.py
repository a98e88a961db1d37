"""Whole studies on simulated times: the real search, finals and verdict, with no runtime."""

import contextlib
import math
import random
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from autotune.evaluate.evaluator import Baseline
from autotune.evaluate.records import FinalCheck
from autotune.evaluate.timer import Timer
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
from autotune.study.budget import Budget
from autotune.study.context import Context
from autotune.study.finalize.ablate import Ablated, simplify
from autotune.study.finalize.select import Finals
from autotune.study.finalize.verdict import decide, had_its_chance
from autotune.study.progress import Progress
from autotune.study.search.loop import Search
from autotune.study.state import FINALISTS
from autotune.targets.target import Target

BLOCK_NOISE, PROCESS_BIAS, SLOW_SPELL = 0.05, 0.02, 1.5
RUN_SECONDS = 0.025
CANDIDATES = 20
FILE = SimpleNamespace(size=100)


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


class SimulatedBench:
    """Every recipe is right on the search feeds, with the error and speed that it is given."""

    def __init__(self, seed, speed, error, held_out_error):
        self.machine, self.speed, self.error = Machine(seed), speed, error
        self.vetted = []
        self.held_out_error = held_out_error
        worker = SimpleNamespace(close=lambda: None)
        self.processes = SimpleNamespace(
            clock=Clock(),
            turns=SimpleNamespace(usual_wait=0),
            worker=lambda: contextlib.nullcontext(worker),
            build=self.build,
            target=Target.named("cpu", {}, 1),
        )
        self.model = SimpleNamespace(float16=False, quantized=False, file=FILE)
        self.default = self.opponent = self.build(None, Recipe())
        self.baseline = Baseline(True, "", Errors(), 0)
        self.limits, self.resource_limits = Limits(0.05, 0.01), ()
        self.checker = SimpleNamespace(vet=self.vet, seconds_a_feed=0, vetting_seconds=abs)
        self.checker.failed_under_stress, self.cpu_notice = False, ""
        self.feeds = SimpleNamespace(held_out=())
        self.start_seconds = 0
        self.timer = Timer(self.load, [Slot("", 1, 0)], 4 * RUN_SECONDS)
        self.final_reading_seconds = self.timer.reading_seconds
        self.standing = self.start(self.opponent)

    def build(self, model, recipe):
        file = SimpleNamespace(size=FILE.size * (1.28 if "large" in recipe.knobs else 1))
        return SimpleNamespace(recipe=recipe, fingerprint=recipe.key, compiled=None, file=file)

    def final_timer(self, vetting, count):
        return self.timer

    def start(self, candidate):
        return Process(self.machine, self.speed(candidate.recipe.knobs.get("pick")))

    def load(self, candidates):
        return contextlib.nullcontext([self.start(candidate) for candidate in candidates])

    def check(self, candidate, worker):
        errors = Errors(error=self.error(candidate.recipe.knobs.get("pick")))
        return Result("measured", fingerprint=candidate.fingerprint, errors=errors)

    def trial(self, candidate, worker, bar):
        reading = self.timer.read(self.standing, self.start(candidate), bar)
        return replace(self.check(candidate, worker), readings=(reading,))

    def look(self, candidate, opponent=None):
        return self.timer.fresh(opponent or self.opponent, candidate)

    def vet(self, candidate, limits):
        pick = candidate.recipe.knobs.get("pick")
        self.vetted.append(pick)
        return FinalCheck(Errors(error=self.held_out_error(pick)), Errors(), ())


class MemoryStore:
    def __init__(self):
        self.rows, self.attributes = [], {}

    def trials(self):
        return list(self.rows)

    def get(self, key):
        return self.attributes.get(key.name)

    def stored(self, key):
        return key.entry(self.get(key))[key.name]

    def put(self, key, value):
        self.attributes[key.name] = value

    def claim(self, recipe, origin, *_):
        self.rows.append(Trial(len(self.rows), recipe, origin, Result("running")))
        return len(self.rows) - 1

    def finish(self, number, result, gains):
        self.rows[number] = replace(self.rows[number], result=result, gains=gains)


class LoneMember:
    name = "alone"
    others = dict

    def claim(self, recipe, fingerprint, limit, record):
        return record()

    def nothing(self, *_, **__):
        pass

    open = close = building = free_abandoned = release = nothing


def simulated(seed, speed, error=lambda pick: 0, held_out_error=lambda pick: 0, **settings):
    """Make a study of one knob, whose values are the candidates."""
    values = tuple(map(str, range(CANDIDATES)))
    knob = Knob(name="pick", type="choice", default="", values=values, config="pick")
    return Context(
        spec=Spec.parse({"model": "simulated", "seed": seed, **settings}),
        store=MemoryStore(),
        membership=LoneMember(),
        bench=SimulatedBench(seed, speed, error, held_out_error),
        objectives=(Objective.named("latency"),),
        space=Space(knobs=(knob,), pinned={}, findings={}, sites={}),
        seeds=SimpleNamespace(values={}, timings={}),
        budget=Budget(3600, time.monotonic()),
        announcer=SimpleNamespace(progress=Progress(quiet=True), stage=lambda name: None),
    )


def conclude(study):
    Search(study).lead()
    Finals(study).run()
    finalists = study.store.get(FINALISTS) or []
    return decide(finalists, study.objectives, study.bench.baseline, finished=True)


def test_equal_candidates_are_almost_never_called_a_win(record_property):
    verdicts = [conclude(simulated(seed, lambda pick: 1)).verdict for seed in range(100)]
    record_property("false_wins", verdicts.count("improved"))
    assert set(verdicts) <= {"tie", "improved"}
    assert verdicts.count("improved") <= 1


def test_a_true_gain_of_a_tenth_is_found(record_property):
    decisions = [
        conclude(simulated(seed, lambda pick: 1.1 if pick == "7" else 1)) for seed in range(100)
    ]
    found = sum(
        d.verdict == "improved" and d.finalist.recipe.knobs == {"pick": "7"} for d in decisions
    )
    record_property("found", found)
    assert found >= 90


def test_simplification_drops_idle_settings_and_keeps_one_that_earns_its_place():
    def simplified(seed):
        study = simulated(seed, lambda pick: 1.07 if pick else 1)
        idle = Knob(name="idle", type="bool", default=False, config="idle")
        study = replace(study, space=replace(study.space, knobs=(*study.space.knobs, idle)))
        recipe = study.space.recipe({"pick": "1", "idle": True}, {})
        leader = Trial(0, recipe, "", Result("measured", errors=Errors()), (1.07,))
        state = Ablated.of(leader)
        simplify(study, leader, state, safer_than=1)
        return state.recipe.knobs

    results = [simplified(seed) for seed in range(100)]
    assert sum("pick" in knobs for knobs in results) >= 90
    assert sum("idle" in knobs for knobs in results) <= 35


@pytest.mark.parametrize(("worth", "fewest", "most"), [(1.0, 0, 30), (1.1, 95, 100)])
def test_a_setting_that_grows_the_file_has_to_show_its_worth(worth, fewest, most):
    def simplified(seed):
        study = simulated(seed, lambda pick: 1)
        study.bench.start = lambda candidate: Process(
            study.bench.machine, worth if "large" in candidate.recipe.knobs else 1
        )
        knobs = [Knob(name=n, type="bool", default=False, transform=n) for n in ("small", "large")]
        study = replace(study, space=replace(study.space, knobs=tuple(knobs)))
        recipe = study.space.recipe({"small": True, "large": True}, {})
        leader = Trial(0, recipe, "", Result("measured", errors=Errors()), (worth,))
        state = Ablated.of(leader)
        simplify(study, leader, state, safer_than=1)
        return state.recipe.knobs

    assert fewest <= sum("large" in simplified(seed) for seed in range(100)) <= most


def test_a_resume_does_not_confirm_the_same_recipe_again():
    study = simulated(0, lambda pick: 1.5 if pick == "7" else 1)
    first = conclude(study)
    assert conclude(study) == first
    assert study.bench.vetted == ["7"]


def test_three_finalists_each_safer_than_the_last_and_then_a_strict_one():
    def error(pick):
        return int(pick or 0) * 0.002

    def speed(pick):
        return 1.3 ** (int(pick) + 1) if pick else 1

    study = simulated(0, speed, error, held_out_error=lambda pick: 100 * error(pick))
    decision = conclude(study)
    assert study.bench.vetted == ["19", "18", "17", "0"]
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
    study = simulated(0, lambda pick: 2 if pick == "0" else 1, **settings)
    assert Search(study).lead() == [reason]
    assert len(study.store.trials()) == trials


def test_a_search_that_never_got_going_is_no_tie():
    def trial(origin, status):
        return Trial(0, Recipe(), origin, Result(status))

    assert not had_its_chance([trial("queued", "measured")], ["budget"])
    assert not had_its_chance([trial("step", "crashed")], ["trials"])
    assert not had_its_chance([trial("step", "rejected")], ["budget"])
    assert not had_its_chance([trial("step", "rejected"), trial("step", "crashed")], ["trials"])
    assert had_its_chance([trial("step", "measured")], ["budget"])
    assert had_its_chance([], ["exhausted"])


def test_a_goal_is_not_reached_on_one_lucky_reading():
    speeds = iter([1, 2])  # the baseline's process, then the first trial's
    study = simulated(0, lambda pick: next(speeds, 1), goal=1.5, trials=3)
    assert Search(study).lead() == ["trials"]
    assert study.store.trials()[0].gain > 1.5
