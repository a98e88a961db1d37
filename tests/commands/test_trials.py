"""Exporting trials."""

import csv

import pandas as pd
import pytest

import autotune
from autotune.commands.status import status
from autotune.commands.trials import escape_formula, read_table, write_csv
from autotune.evaluate.records import Finalist
from autotune.objective.errors import Errors
from autotune.space.knob import Knob
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.store.records import Result
from autotune.store.store import Store
from autotune.study.state import FINALISTS, PROBED, Probed
from tests.support import run, run_json

FORMULA = '=HYPERLINK("x") is wrong'


@pytest.fixture
def folder(tmp_path):
    """A study that holds its database open, with a trial under way."""
    folder = tmp_path / "study"
    folder.mkdir()
    Store.create(folder, Spec(model=tmp_path / "model.onnx", objective=["latency", "size"]))
    knobs = (
        Knob(name="shift", type="int", default=0, values=(-3, 0), option="shift"),
        Knob(name="status", type="choice", default="a", values=("a", "@b"), option="mode"),
    )
    with Store.open(folder) as store:
        store.put(PROBED, Probed(Space(knobs, {}, {}, {}), {}))
        first = store.claim(Recipe({"shift": -3}), "queued", {}, {})
        store.finish(first, Result("measured", errors=Errors(error=1e-6)), [1.5, 0.9])
        second = store.claim(Recipe({"status": "@b"}), "tpe", {}, {})
        store.finish(second, Result("rejected", FORMULA))
        store.claim(Recipe({"=own": True}), "tpe", {}, {})
        yield folder


def test_the_frame_has_a_row_a_trial_and_a_column_a_knob(folder):
    frame = autotune.trials(str(folder))
    assert list(frame) == [
        *("trial", "status", "origin", "gain.latency", "gain.size", "error", "offload", "reason"),
        *("knob.shift", "knob.status", "knob.=own"),
    ]
    assert list(frame["status"]) == ["measured", "rejected", "running"]
    assert list(frame["knob.shift"]) == [-3, 0, 0]
    assert (frame["gain.latency"].max(), frame["offload"].dtype) == (1.5, float)
    assert list(frame.loc[1, ["reason", "knob.status"]]) == [f"'{FORMULA}", "'@b"]


def test_a_study_with_no_trials_gives_an_empty_frame(tmp_path):
    Store.create(tmp_path, Spec(model=tmp_path / "model.onnx"))
    assert autotune.trials(tmp_path).empty
    assert [path.name for path in tmp_path.iterdir()] == ["study.db"]


@pytest.mark.parametrize("text", ["=1", "+1", "-A1", "@A", "\tx", "\rx", " =1", "\n=1", "\uff1d1"])
def test_no_text_can_run(text):
    assert escape_formula(text).startswith("'")


def test_only_what_could_run_is_changed():
    assert escape_formula("a;=1") == "a;'=1"
    for cell in (-1, -0.5, True, None, "", "a = b - c; d"):
        assert escape_formula(cell) == cell


def test_a_trial_that_failed_as_a_finalist_says_so_and_does_not_lead(tmp_path):
    Store.create(tmp_path, Spec(model=tmp_path / "model.onnx"))
    with Store.open(tmp_path) as store:
        for gain in (2.0, 1.5):
            store.finish(store.claim(Recipe(), "tpe", {}, {}), Result("measured"), [gain])
        store.put(FINALISTS, [Finalist(0, Recipe(), Errors(), {}, breach="too far off")])
    assert list(autotune.trials(tmp_path).reason) == ["dropped as a finalist: too far off", ""]
    assert status(tmp_path).leader.trial == 1


def test_a_leader_is_shown_without_the_settings_that_it_lost_as_a_finalist(tmp_path):
    Store.create(tmp_path, Spec(model=tmp_path / "model.onnx"))
    with Store.open(tmp_path) as store:
        number = store.claim(Recipe(knobs={"kept": True, "wrong": True}), "tpe", {}, {})
        store.finish(number, Result("measured"), [2.0])
        store.put(FINALISTS, [Finalist(0, Recipe(knobs={"kept": True}), Errors(), {})])
    assert status(tmp_path).leader.knobs == {"kept": True}


def test_the_command_prints_and_exports(folder):
    assert "1.50x" in run("trials", folder).stdout
    path = folder / "trials.csv"
    assert run_json("trials", folder, "--csv", path)["rows"][1]["reason"] == FORMULA
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert [cell for cell in cells if cell.startswith(tuple("=+-@\t\r"))] == ["-3"]
    assert list(pd.read_csv(path)["knob.shift"]) == [-3, 0, 0]


def test_an_export_replaces_only_an_earlier_export(folder):
    table, bundle = read_table(folder), folder / "bundle"
    bundle.mkdir()
    for path in (bundle / "report.json", bundle / "report.html", folder.parent / "model.onnx"):
        path.write_text("kept")
    refused = ["study.db", "study.db-wal", "promotion_handoff.json", "bundle/trials.csv"]
    for name in (*refused, "../model.onnx", "missing/trials.csv", "bundle"):
        with pytest.raises(autotune.InputError):
            write_csv(table, folder / name)
    for _ in range(2):
        write_csv(table, folder / "trials.csv")
    assert read_table(folder) == table and (folder.parent / "model.onnx").read_text() == "kept"
