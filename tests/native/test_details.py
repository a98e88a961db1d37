"""Choosing a schedule's details from profiles, of which some are disturbed."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from autotune.kernels.native_times import ScheduleTimer, Task
from autotune.measure.replies import NodeRun, ProfiledRun
from autotune.native.layer import Layer
from autotune.native.machine import Machine
from autotune.native.schedule import Schedule, usual_schedule
from autotune.native.settings import NATIVE
from autotune.space.recipe import Recipe

LAYER = Layer("matmul", 2, channels=512, filters=512)
USUAL = usual_schedule(LAYER, Machine("linux", "avx2").isa, 1, rounds=False)
WIDE = replace(USUAL, vectors=3)


class Profiles:
    """Every detail but `WIDE` loses, and the usual schedule's second profile is slowed."""

    def __init__(self, wide):
        self.wide, self.calls = wide, 0

    def profile(self, recipes):
        self.calls += 1
        chosen = [recipe.transforms[NATIVE]["layers"][LAYER.label] for recipe in recipes]
        seconds = [{str(USUAL): 1, str(WIDE): self.wide}.get(each, 1.2) for each in chosen]
        seconds[0] *= 2 if self.calls == 2 and chosen[0] == str(USUAL) else 1
        return [[ProfiledRun(t, (NodeRun("layer", "", "", t, (), ()),))] for t in seconds]


@pytest.mark.parametrize(("wide", "kept"), [(1.6, USUAL), (0.9, WIDE)])
def test_a_detail_is_kept_only_if_it_wins_again(wide, kept):
    file = SimpleNamespace(size=1000)
    evaluator = SimpleNamespace(builds=SimpleNamespace(model=SimpleNamespace(file=file)))
    base = Recipe(transforms={NATIVE: {"system": "linux", "instructions": "avx2", "threads": 1}})
    timer = ScheduleTimer(evaluator, Profiles(wide), base, {"layer": LAYER}, {})
    timer.tasks = [task := Task("task", LAYER, ["layer"], 512, USUAL, True, {USUAL: 1})]
    timer.time_details({"task": USUAL})
    assert task.fastest(lossy=False) == kept
    assert task.seconds[kept] == pytest.approx(min(wide, 1))


@pytest.mark.parametrize(("paired", "profiles"), [(0.8, 2), (1.3, 1)])
def test_more_schedules_are_paired_only_on_a_processor_that_gains(paired, profiles):
    plain = {replace(USUAL, format="int16"): 0.5, USUAL: 1}

    def profile(recipes):
        calls.append(recipes)
        chosen = (Schedule.parse(r.transforms[NATIVE]["layers"][LAYER.label]) for r in recipes)
        seconds = [(0.5 if s.format == "int16" else 1) * paired**s.paired for s in chosen]
        return [[ProfiledRun(t, (NodeRun("layer", "", "", t, (), ()),))] for t in seconds]

    calls, model = [], SimpleNamespace(file=SimpleNamespace(size=1000))
    evaluator = SimpleNamespace(builds=SimpleNamespace(model=model))
    base = Recipe(transforms={NATIVE: {"system": "linux", "instructions": "avx512_vnni"}})
    timer = ScheduleTimer(evaluator, SimpleNamespace(profile=profile), base, {"layer": LAYER}, {})
    timer.tasks = [task := Task("task", LAYER, ["layer"], 512, USUAL, True, plain)]
    timer.time_pairs()
    assert len(calls) == sum(each.paired for each in task.seconds) == profiles
    assert task.fastest(lossy=False).paired == (paired < 1)
