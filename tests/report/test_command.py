from autotune.report.command import command_line
from autotune.spec import Spec
from autotune.study.study_file import make_spec


def test_strict_is_stated_where_leaving_it_out_would_allow_lossy_recipes():
    measure = {"measure": {"y": "top5:0.98"}}
    assert "--quality strict" in command_line(make_spec("m.onnx", measure | {"quality": "strict"}))
    assert "--quality" not in command_line(make_spec("m.onnx", measure))


def test_a_build_has_only_the_flags_of_that_command():
    spec = Spec.parse({"model": "m.onnx", "recipe": "recipe.json", "seed": 3, "threads": 1})
    words = command_line(spec).split()
    assert {word for word in words if word.startswith("--")} == {"--recipe", "--threads"}
