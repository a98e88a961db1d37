from pathlib import Path

import pytest

from autotune import InputError
from autotune.documents import shipped
from autotune.spec import Spec
from autotune.study.study_file import make_spec


def parse(**settings):
    return Spec.parse({"model": "m.onnx", **settings})


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("5 min", 300), ("1h30m", 5400), ("2M", 120), ("1.5m", 90), ("45", 45), (7, 7)],
)
def test_durations(text, seconds):
    assert parse(budget=text).budget == seconds


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"budget": "soon"}, "90s"),
        ({"budget": "1h30"}, "90s"),
        ({"budget": "-5m"}, "budget"),
        ({"budget": 0}, "budget"),
        ({"threads": 0}, "threads"),
        ({"quality": "good"}, "strict, close"),
        ({"quality": "5"}, "between 0 and 1"),
        ({"shape": ["x=big"]}, "1x3x224x224"),
        ({"set": ["spinning"]}, "NAME=VALUE"),
        ({"inputs": "a", "dataset": "b"}, "either"),
        ({"evaluator": "score.py"}, "FILE.py:FUNCTION"),
        ({"max_drop": 0.1}, "need an evaluator"),
        ({"bugdet": "5m"}, "Did you mean 'budget'"),
    ],
)
def test_bad_settings_name_their_cause(settings, named):
    with pytest.raises(InputError, match=named):
        parse(**settings)


def test_numbers_and_booleans_may_be_quoted():
    plain = {"threads": 1, "batch_size": 2, "trials": 3, "patience": 4, "max_changes": 5, "seed": 6}
    plain |= {"memory_limit": 10**9, "goal": 1.5, "budget": 60, "quality": 0.01}
    plain |= {"approve": False, "freeze_shapes": True, "require_offload": True}
    assert parse(**{name: str(value) for name, value in plain.items()}) == parse(**plain)
    for wrong in (True, "1.5", "one"):
        with pytest.raises(InputError, match="threads"):
            parse(threads=wrong)


def test_flags_and_tables_give_one_spec():
    flags = parse(shape=["n=8", "x=1x3"], set=["toom_cook.tile=4"], quality="CLOSE", space="flags")
    tables = parse(
        shape={"n": 8, "x": [1, 3]},
        set={"toom_cook": {"tile": "4"}},
        quality="close",
        space=["flags"],
    )
    assert flags == tables
    assert Spec.model_validate_json(flags.model_dump_json()) == flags


def test_study_file_paths_are_its_own_and_flags_win(tmp_path):
    file = tmp_path / "é tude" / "s.toml"
    file.parent.mkdir()
    text = 'model = "m.onnx"\r\ninputs = "feeds"\r\nbatch-size = 2\r\n[set]\r\nspinning = false\r\n'
    file.write_bytes(text.encode("utf-8-sig"))
    spec = make_spec(file, {"dataset": "d.npz", "set": ["threads=1"], "budget": None})
    assert spec.model == file.parent / "m.onnx"
    assert (spec.inputs, spec.dataset, spec.batch_size) == (None, Path.cwd() / "d.npz", 2)
    assert spec.set == {"spinning": False, "threads": "1"}


def test_study_file_errors_name_the_file(tmp_path):
    (tmp_path / "s.toml").write_text('model = "m.onnx"\nthread = 1\n')
    with pytest.raises(InputError, match=r"s\.toml.*Did you mean 'threads'"):
        make_spec(tmp_path / "s.toml", {})


def test_shipped_studies_are_valid():
    assert all(Spec.parse(study) for study in shipped("studies").values())
    assert "magika" in shipped("studies")
