"""Building the next trial while the current one runs."""

import psutil
import pytest

from autotune.builder.ahead import BuildAhead
from autotune.measure.child import RequestFailed
from autotune.space.recipe import Recipe
from tests.evaluate.test_evaluator import evaluating, wide_layer
from tests.study.simulator import search, simulated


@pytest.mark.parametrize(
    ("cpus", "load", "idle"),
    [(2, [100, 10], True), (2, [100, 95], False), (1, [0, 0], False), (2, [100] * 3 + [0], False)],
)
def test_it_needs_an_idle_core_among_those_allowed(monkeypatch, cpus, load, idle):
    monkeypatch.setattr(psutil, "cpu_percent", lambda percpu: load)
    ahead = BuildAhead(cpus)
    assert [ahead.has_idle_core() for _ in range(10)][-1] == idle


def test_a_build_is_reused_and_a_failure_stays_with_its_recipe(tmp_path):
    good, bad = Recipe(transforms={"bias_row": {}}), Recipe(transforms={"missing": {}})
    with evaluating(wide_layer(64), tmp_path) as evaluator:
        builds = evaluator.builds
        builds.build_ahead(bad)
        builds.build(Recipe(transforms={"simplify": {}}), shared=True)
        builds.build_ahead(bad)
        with pytest.raises(RequestFailed, match="no transform named missing"):
            builds.build(bad, shared=True)
        builds.build_ahead(good)
        builds.ahead.wait()
        builds.processes.builder.run = None
        assert builds.build(good, shared=True).recipe == good


@pytest.mark.parametrize(
    ("settings", "early"), [({}, True), ({"trials": 5}, True), ({"sampler": "random"}, False)]
)
def test_each_recipe_that_is_built_ahead_is_the_next_trial(settings, early):
    study, built = simulated(0, lambda knobs: 1, **settings), []
    study.evaluator.build_ahead = lambda following: built.append(following())
    tried = [trial.recipe for trial in search(study)[1]]
    assert len({recipe.key for recipe in tried}) == len(tried)
    assert any(built) == early
    assert all(each in (None, after) for each, after in zip(built, [*tried[1:], None], strict=True))
