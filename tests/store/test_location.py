"""A study that was moved or copied, alone or with its project."""

import os
import shutil
from pathlib import Path

import pytest

from autotune.commands.status import status
from autotune.measure.runner import runner_command
from autotune.model.census import census
from autotune.store.address import Address
from autotune.store.store import ABSOLUTE, SPEC, Store
from autotune.study.state import MODEL
from autotune.study.study_file import given_as_absolute, make_spec
from tests.nets import plain_mlp
from tests.support import one_hot_feeds, one_hot_model, run, run_json, save, save_feeds

STUDY = "model.autotune"
SETTINGS = {
    "inputs": "in",
    "evaluator": "score.py:score",
    "custom_ops": ["ops.so"],
    "space": ["flags", "own.toml"],
    "load_calibration": "ranges.json",
    "save_calibration": "new/ranges.json",
    "runner": "env/python -X utf8",
}


@pytest.fixture
def old(tmp_path, monkeypatch):
    project = tmp_path / "old project"
    save(plain_mlp(), project)
    for name in ("in/0.npz", "score.py", "ops.so", "own.toml", "ranges.json", "env/python"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    monkeypatch.chdir(project)
    return project


def begin(project, model="model.onnx", *, released_out=..., **changes):
    """Begin a study as `tune` does, or with the `out` that release 0.1.0 would have stored."""
    settings, folder = SETTINGS | changes, project / STUDY
    folder.mkdir()
    spec = make_spec(model, settings)
    Store.create(folder, spec, ABSOLUTE.entry(given_as_absolute(model, settings)))
    with Store.open(folder) as store:
        store.put(MODEL, census(spec.model))
        if released_out is not ...:
            store.put(SPEC, spec.model_copy(update={"out": released_out}))
            store.put(ABSOLUTE, None)


def projects(folder):
    """Name the projects that a study's paths lie in."""
    with Store.open(folder, read_only=True) as store:
        spec = store.spec
    program, *options, _ = runner_command(spec.runner)
    assert (options, spec.space[0], spec.evaluator[-6:]) == (["-X", "utf8"], "flags", ":score")
    files = [spec.model, spec.inputs, spec.evaluator, *spec.custom_ops, spec.space[1]]
    files += [spec.load_calibration, spec.save_calibration.parent, Path(program).parent]
    return {spec.evaluator_folder, *(Path(file).parent for file in files)}


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
@pytest.mark.parametrize("stored", ["now", "released with out", "released without out"])
def test_a_project_uses_its_own_files(old, tmp_path, carry, stored):
    outs = {"now": ..., "released with out": old / STUDY, "released without out": None}
    begin(old, released_out=outs[stored])
    assert (projects(old / STUDY), status(old / STUDY).notices) == ({old}, ())
    os.chdir(tmp_path)
    carry(old, new := tmp_path / "deeper" / "new")
    save(one_hot_model(), new)
    assert projects(new / STUDY) == {new}
    found = status(new / STUDY)
    assert (found.model, found.missing) == (new / "model.onnx", ())
    assert f"moved or copied from {old / STUDY}" in found.notices[0]


def test_a_moved_project_is_not_misled_by_another_in_its_old_place(old, tmp_path):
    begin(old)
    shutil.copytree(old, new := tmp_path / "new")
    shutil.rmtree(old / STUDY)
    save(one_hot_model(), old)
    assert projects(new / STUDY) == {new}


@pytest.mark.parametrize("released", [False, True])
def test_a_study_moved_alone_keeps_its_files_and_says_so(old, tmp_path, released):
    begin(old, released_out=None if released else ...)
    other = save(one_hot_model(), tmp_path / "other")
    folder = Path(shutil.move(old / STUDY, other.parent))
    assert projects(folder) == {old}
    assert f"The study still uses {old / 'model.onnx'}, not {other}." in status(folder).notices


def test_an_absolute_path_stays_while_it_exists(old, tmp_path):
    begin(old, old / "model.onnx")
    shutil.copytree(old, new := tmp_path / "new")
    with Store.open(new / STUDY) as store:
        assert (store.spec.model, store.spec.inputs) == (old / "model.onnx", new / "in")
    (old / "model.onnx").unlink()
    assert projects(new / STUDY) == {new}


def test_paths_in_a_study_file_are_relative_however_it_is_named(old):
    (old / "s.toml").write_text(f"model = 'model.onnx'\nInputs = '{old / 'in'}'")
    assert given_as_absolute(old / "s.toml", {}) == [str(old / "in")]


def test_a_copy_has_its_own_database_file(old, tmp_path):
    begin(old, storage="sqlite:///all.db")
    shutil.copytree(old, new := tmp_path / "new")
    assert Address.of(new / STUDY).database.path == new / "all.db"


@pytest.mark.slow
def test_a_copy_resumes_on_its_own_model(tmp_path, monkeypatch):
    save_feeds(one_hot_feeds(words=64), save(one_hot_model(64), tmp_path / "a").parent / "in")
    monkeypatch.chdir(tmp_path / "a")
    words = ["--inputs", "in", "--out", "s", "--space", "flags", "--threads", 1, "--trials", 1]
    run("tune", "model.onnx", *words, "--budget", 1)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    model = save(one_hot_model(128), tmp_path / "b")
    assert run_json("status", "../b/s")["changed"] == ["model"]
    assert f"uses {model} in place of" in run("resume", "../b/s").stderr
    found = run_json("status", "../b/s")
    assert (found["report"]["model_sha256"], found["notices"]) == (census(model).file.sha256, [])
