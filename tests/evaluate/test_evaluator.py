"""Single trials on the real runtime."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from autotune.builder.processes import open_processes
from autotune.evaluate.timer import Timer
from autotune.objective.metrics import overall, pooled
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.store.records import Result, Trial
from autotune.targets.plan import Setting
from autotune.targets.target import Target
from tests.nets import ROWS, WIDTH, Net, rows, tensor
from tests.support import evaluator_of, save


@contextmanager
def evaluating(model, folder, **settings):
    spec = Spec.parse({"model": save(model, folder), **settings})
    with open_processes(Target.named("cpu", {}, 1)) as processes:
        yield evaluator_of(processes, spec)


def trial(evaluator, *settings):
    return evaluator.trial(Recipe(session=settings), lambda fingerprint: True, None)


def wide_layer(filters):
    net = Net()
    net.dense("x", cols=filters, out="y")
    return net.model([rows("x")], [tensor("y", [ROWS, filters])])


def test_tail_memory_and_startup_come_from_fresh_processes(tmp_path):
    weight_bytes = 4 * WIDTH * 20_000
    with evaluating(wide_layer(20_000), tmp_path, objective="tail,memory,startup") as evaluator:
        readings = trial(evaluator, Setting("option", "enable_cpu_mem_arena", False)).readings
    assert len(readings) == 2
    assert all(sum(len(pair.candidate) for pair in each.pairs) >= 40 for each in readings)
    tail, median = (overall(pooled(metric, readings)) for metric in ("tail", "latency"))
    assert tail.baseline >= median.baseline / 2
    for side in (readings[0].baseline, readings[0].candidate):
        assert weight_bytes < side.memory < 2**30
        assert side.startup > 0
        assert side.size == pytest.approx(weight_bytes, rel=0.02)


def test_a_hang_costs_one_trial(tmp_path):
    (tmp_path / "score.py").write_text(
        "import time\n"
        "def score(session):\n"
        "    time.sleep(0 if session.get_session_options().enable_mem_pattern else 3600)\n"
        "    return 1\n"
    )
    settings = {"evaluator": f"{tmp_path / 'score.py'}:score", "trial_timeout": 2}
    with evaluating(wide_layer(WIDTH), tmp_path, **settings) as evaluator:
        hung = trial(evaluator, Setting("option", "enable_mem_pattern", False))
        assert (hung.status, hung.readings) == ("crashed", ())
        assert "no answer within" in hung.reason
        assert trial(evaluator, Setting("option", "enable_mem_reuse", False)).status == "measured"


def test_the_best_trial_gets_a_new_process_after_a_lead_was_timed_again(tmp_path):
    recipe = Recipe(session=(Setting("option", "enable_cpu_mem_arena", False),))
    with evaluating(wide_layer(64), tmp_path) as evaluator:
        evaluator.time(recipe)
        assert evaluator.timing.has_opponent(Recipe().key)
        evaluator.time(recipe, Recipe())
        assert not evaluator.timing.has_opponent(Recipe().key)


@pytest.mark.parametrize(
    ("gains", "lost"), [([1.05, 1.0], True), ([1.05, 1.03], False), ([1.5], False), ([0.9], True)]
)
def test_a_narrow_lead_has_to_win_a_second_race_in_new_processes(
    tmp_path, monkeypatch, gains, lost
):
    real, left, sides = Timer.race, [*gains], []

    def race(self, leader, candidate, *args, **kwargs):
        sides.extend((leader.worker, candidate.worker))
        reading, gain = real(self, leader, candidate, *args, **kwargs)[0], left.pop(0)
        pairs = tuple(replace(pair, baseline=(gain,), candidate=(1.0,)) for pair in reading.pairs)
        return replace(reading, pairs=pairs), gain < 1.02

    monkeypatch.setattr(Timer, "race", race)
    recipe = Recipe(session=(Setting("option", "enable_mem_reuse", False),))
    with evaluating(wide_layer(64), tmp_path) as evaluator:
        best = Trial(0, Recipe(), "", Result("measured"), (1.0,))
        assert evaluator.trial(recipe, lambda _: True, best).pruned == lost
    assert not left and len({*map(id, sides)}) == 2 * len(gains)


def test_slow_reference_runs_do_not_shorten_a_confirmations_blocks(tmp_path):
    with evaluating(wide_layer(64), tmp_path) as evaluator:
        before, seconds = evaluator.timing.final_timer().slots, evaluator.checker.reference.seconds
        for feed in [*seconds][::2]:
            seconds[feed] = 10.0
        after = evaluator.timing.final_timer().slots
    assert len(after) == len(before) > 1
    assert {slot.seconds for slot in after} <= set(evaluator.timing._warm_seconds)


def test_the_reserve_learns_from_a_confirmation(tmp_path):
    with evaluating(wide_layer(64), tmp_path) as evaluator:
        evaluator = replace(evaluator, start_seconds=-1e3)
        readings = evaluator.confirm(evaluator.build(Recipe()), None)
        next(readings), next(readings)
        steps = evaluator.durations(None)
    assert steps.readings == 2
    assert steps.reading > 0


def test_a_process_is_reused_only_for_its_own_lasting_settings(tmp_path):
    lasting = [[Setting("config", "session.set_denormal_as_zero", value)] for value in "10"]
    with evaluating(wide_layer(64), tmp_path) as evaluator:
        workers = []
        for settings in ([], lasting[0], [], lasting[0], lasting[1]):
            with evaluator.timing.worker(evaluator.builds.processes.target.plan(settings)) as own:
                workers.append(own)
        assert [workers.index(each) for each in workers] == [0, 1, 0, 1, 4]
        assert [each.alive for each in workers[2:]] == [False, True, True]
