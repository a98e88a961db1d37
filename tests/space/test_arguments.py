"""Recipes hold shapes and lists, and are stored and keyed as the release stored and keyed them."""

import pytest
from pydantic import TypeAdapter

from autotune.space.recipe import Recipe, digest
from autotune.space.space import Space

RECIPE, SPACE = TypeAdapter(Recipe), TypeAdapter(Space)
FORMS = [
    ("freeze_shapes", {"x": "1x?x80", "rate": ""}, {"x": [1, None, 80], "rate": []}),
    ("split_operators", {"operators": "Mish,Gelu"}, {"operators": ["Mish", "Gelu"]}),
    ("split_operators", {"operators": ""}, {"operators": []}),
    ("trim_padding", {"masks": '{"q": ["y"], "d": []}'}, {"masks": {"q": ["y"], "d": []}}),
    ("trim_padding", {"mask": "m", "ignored": '["y"]'}, {"mask": "m", "ignored": ["y"]}),
]


@pytest.mark.parametrize(("name", "stored", "typed"), FORMS)
def test_a_stored_recipe_is_typed_and_keeps_its_keys(name, stored, typed):
    quantize = {"mode": "static_qdq", "operators": "matmul+conv"}
    transforms = {name: stored, "quantize": quantize}
    recipe = RECIPE.validate_python({"transforms": transforms})
    assert recipe == Recipe(transforms={name: typed, "quantize": quantize})
    assert RECIPE.dump_python(recipe, mode="json")["transforms"] == transforms
    assert recipe.graph_key == digest([transforms, {}, []])
    assert recipe.calibration_key == digest([{name: stored}, {}, ("minmax", 16)])


@pytest.mark.parametrize(("name", "stored", "typed"), FORMS)
def test_a_stored_space_proposes_the_recipes_that_its_trials_hold(name, stored, typed):
    knob = {"name": name, "type": "bool", "default": False, "transform": name}
    empty = {"pinned": {}, "findings": {}, "sites": {}}
    space = SPACE.validate_python({"knobs": [knob], "arguments": {name: stored}, **empty})
    tried = RECIPE.validate_python({"knobs": {name: True}, "transforms": {name: stored}})
    assert space.arguments == {name: typed}
    assert space.recipe({name: True}, {}).key == tried.key


def test_a_bad_shape_names_its_input():
    with pytest.raises(ValueError, match="no shape for input 'x'"):
        RECIPE.validate_python({"transforms": {"freeze_shapes": {"x": "-1x4"}}})
