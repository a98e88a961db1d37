"""The report's account of quantization."""

from pathlib import Path

from autotune.builder.cache import Candidate
from autotune.builder.child.build_jobs import Built
from autotune.model.facts import ModelFile
from autotune.report.precision import precision
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.targets.plan import Plan


def test_a_recipe_file_may_quantize_without_the_knob():
    recipe = Recipe(transforms={"quantize": {"mode": "weight_only"}})
    built = Built(ModelFile(Path("champion.onnx"), (), "", 0), {"quantize": 2})
    found = precision(Space((), {}, {}, {}), Candidate(recipe, built, Plan("CPUExecutionProvider")))
    assert (found.mode, found.quantized_nodes) == ("weight_only", 2)
