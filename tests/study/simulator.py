"""A noisy machine and a study on it, in simulated time."""

import contextlib
import math
import random
from dataclasses import replace
from types import SimpleNamespace

from autotune.evaluate.protocol import Durations
from autotune.evaluate.records import REVISION, Baseline, Conditions, FinalCheck, Findings
from autotune.evaluate.timer import Timer
from autotune.kernels.study_calibration import KernelCalibration
from autotune.measure.clock import Clock
from autotune.measure.paired import Slot
from autotune.measure.race import Noise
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
from autotune.study.finalize.verdict import decide
from autotune.study.progress import Progress
from autotune.study.search.loop import Search, proposer_for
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

    def build_ahead(self, following):
        following()

    def end_build_ahead(self):
        pass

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
        self[number] = replace(self[number], result=result, gains=gains or ())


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
