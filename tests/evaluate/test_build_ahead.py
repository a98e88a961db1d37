"""Building the next trial while the current one runs."""

import itertools

import psutil
import pytest

from autotune.measure.child import RequestFailed
from autotune.measure.load import Load
from autotune.space.recipe import Recipe
from tests.evaluate.test_evaluator import evaluating, wide_layer
from tests.nets import ROWS, WIDTH, Net, rows, tensor
from tests.study.simulator import search, simulated, transforms


@pytest.mark.parametrize(
    ("cpus", "load", "idle"),
    [(2, [100, 10], True), (2, [100, 95], False), (1, [0, 0], False), (2, [100] * 3 + [0], False)],
)
def test_it_needs_an_idle_core_among_those_allowed(monkeypatch, cpus, load, idle):
    monkeypatch.setattr(psutil, "cpu_percent", lambda percpu: load)
    seen, answers = Load(cpus), []
    for _ in range(10):
        seen.sample()
        answers.append(seen.has_idle_core)
    assert (answers[-1], any(answers)) == (idle, idle)


def test_a_build_is_reused_and_a_failure_stays_with_its_recipe(tmp_path):
    good, bad = Recipe(transforms={"bias_row": {}}), Recipe(transforms={"missing": {}})
    with evaluating(wide_layer(64), tmp_path) as evaluator:
        builds = evaluator.builds
        builds.build_ahead(bad)
        builds.build(Recipe(transforms={"simplify": {}}), shared=True)
        with pytest.raises(RequestFailed, match="no transform named missing"):
            builds.build(bad, shared=True)
        builds.build_ahead(good)
        builds.processes.builder.run = None
        assert builds.build(good, shared=True).recipe == good


def test_a_builder_that_died_is_replaced_for_good(tmp_path):
    with evaluating(wide_layer(64), tmp_path) as evaluator:
        evaluator.builds.processes.builder.close()
        evaluator.builds.build_ahead(Recipe(transforms={"simplify": {}}))
        assert evaluator.build(Recipe(transforms={"bias_row": {}})).file.size


def test_a_trial_that_needs_the_builder_runs_beside_a_build(tmp_path):
    net = Net()
    net.op("Add", net.dense("x", cols=WIDTH), net.op("RandomNormalLike", "x"), out="y")
    # Each is a graph of its own, so that the cache is soon full.
    recipes = [Recipe(transforms={"simplify": {}}, float_nodes={str(i): ""}) for i in range(9)]
    model = net.model([rows("x")], [tensor("y", [ROWS, WIDTH])])
    with evaluating(model, tmp_path) as evaluator:
        for recipe, following in itertools.pairwise(recipes):

            def claim(_, following=following):
                evaluator.builds.build_ahead(following)
                return True

            assert evaluator.trial(recipe, claim, None).status == "measured"


def test_looking_ahead_loses_no_gain_in_as_many_trials():
    def best(looks_ahead):
        knobs = transforms(*"abcdefghijkl")
        study = simulated(
            0, lambda own: 1.15 ** len(own.keys() & {*"acdgik"}), knobs=knobs, trials=16
        )
        study.evaluator.build_ahead = lambda following: looks_ahead and following()
        return max(study.evaluator.speed(trial.recipe.knobs) for trial in search(study)[1])

    assert best(True) >= best(False) > 1.5


@pytest.mark.parametrize(
    ("settings", "early"), [({}, True), ({"trials": 5}, True), ({"sampler": "random"}, False)]
)
def test_no_recipe_that_is_built_ahead_is_lost_or_repeated(settings, early):
    study, built = simulated(0, lambda knobs: 1, **settings), []
    study.evaluator.build_ahead = lambda following: built.append(following())
    tried = [trial.recipe for trial in search(study)[1]]
    assert len({recipe.key for recipe in tried}) == len(tried)
    assert any(built) == early
    assert "trials" in settings or all(each in tried for each in built if each)
