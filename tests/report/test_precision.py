"""The report's account of quantization."""

from pathlib import Path

import pytest

from autotune.builder.cache import Candidate
from autotune.builder.child.build_jobs import Built
from autotune.model.facts import ModelFile
from autotune.objective.errors import Errors
from autotune.report.history import is_misleading
from autotune.report.precision import precision
from autotune.report.quality import long_tail
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.store.records import Result, Trial
from autotune.targets.plan import Plan


def test_a_recipe_file_may_quantize_without_the_knob():
    recipe = Recipe(transforms={"quantize": {"mode": "weight_only"}})
    built = Built(ModelFile(Path("champion.onnx"), (), "", 0), {"quantize": 2})
    found = precision(Space((), {}, {}, {}), Candidate(recipe, built, Plan("CPUExecutionProvider")))
    assert (found.mode, found.quantized_nodes) == ("weight_only", 2)


@pytest.mark.parametrize(
    ("worst", "reach", "warned"),
    [(0.015, 0.045, True), (0.035, 0.045, False), (0.002, 0.006, False), (0, 0, False)],
)
def test_a_long_tail_near_the_limit_is_a_caveat(worst, reach, warned):
    said = [*long_tail(Errors(feeds=24, error=worst, reach=reach), 0.05)]
    assert ["24 held-out feeds put the tail at 0.045" in each for each in said] == [True] * warned


@pytest.mark.parametrize(("confirmed", "misleading"), [(2.6, True), (3.9, False), (6, True)])
def test_a_search_figure_far_from_the_confirmed_one_shows_no_worth(confirmed, misleading):
    trial = Trial(0, Recipe(), "", Result("measured"), (4.2,))
    assert is_misleading(trial, confirmed) == misleading
