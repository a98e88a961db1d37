import subprocess
import sys

import pytest
import typer

from autotune.cli.main import app
from autotune.spec import Spec
from tests.nets import Net, rows, wide_cnn
from tests.support import one_hot_model, run, run_json, save


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "autotune", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "optuna", "pydantic", "scipy"}


def test_the_parent_of_a_study_loads_no_runtime():
    script = (
        "import sys, autotune; autotune.tune; print({'onnx', 'onnxruntime'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_flags_and_settings_have_the_same_names():
    flags = {param.name for param in typer.main.get_command(app).commands["tune"].params}
    unflagged = {
        "model",
        "recipe",
        "ep_document",
        "evaluator_folder",
        "hub_folder",
        "measures_decide",
    }
    assert flags - {"source", "json"} == Spec.model_fields.keys() - unflagged


@pytest.mark.slow
def test_a_study_file_gives_a_summary_for_people(tmp_path):
    save(one_hot_model(), tmp_path)
    (tmp_path / "s.toml").write_text('model = "model.onnx"\nout = "out"\nthreads = 1\ntrials = 9\n')
    done = run("tune", tmp_path / "s.toml", "--trials", 1)
    assert "Guessed --shape batch=1" in done.stderr
    for expected in (
        "IMPROVED",
        "95% interval",
        "provisional",
        "one_hot_gather",
        "1 trial",
        "load.py",
    ):
        assert expected in done.stdout


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["tune", "missing.onnx"], "missing.onnx"),
        (["tune", "m.onnx", "--ep", "cpuu"], "Did you mean 'cpu'"),
        (["tune", "m.onnx", "--objective", "latnecy"], "Did you mean 'latency'"),
        (["tune", "m.onnx", "--ep-option", "use_arnea=0"], "Did you mean 'use_arena'"),
        (["status", "."], "no study.db"),
        (["resume", "nowhere"], "no study.db"),
        (["resume", ".", "postgresql://me@corp:hu sh@db/x"], "postgresql://me@corp@db/x"),
    ],
)
def test_bad_input_is_one_message_and_status_2(tmp_path, monkeypatch, words, named):
    monkeypatch.chdir(tmp_path)
    done = run(*words, status=2)
    assert named in done.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_inspect_gives_evidence_for_every_knob(tmp_path):
    found = run_json("inspect", save(wide_cnn(), tmp_path), "--threads", 1)
    assert found["inputs"][0]["shape"] == ["batch", 64, 24, 24]
    assert found["operators"] == {"Conv": 2, "Relu": 1}
    assert found["largest_layers"][0]["weight_bytes"] == 4 * (64 * 64 * 9 + 64)
    assert sum(spot["share"] for spot in found["operator_hotspots"]) == pytest.approx(1)
    knobs = {knob["name"]: knob for knob in found["knobs"]}
    assert (knobs["toom_cook"]["included"], knobs["toom_cook"]["evidence"]) == (True, "2 sites")
    assert not knobs["transformer.attention"]["included"]
    assert any(name.startswith("optimizer.") for name in knobs)
    assert all(knob["evidence"] for knob in knobs.values())


def test_inspect_lists_the_custom_operators_of_a_model_that_cannot_run(tmp_path):
    net = Net()
    net.op("[bold]Magic", "x", out="y", domain="my.ops")
    model = save(net.model([rows("x")], [rows("y")], domains=["my.ops"]), tmp_path)
    text = run("inspect", model).stdout
    assert "my.ops.[bold]Magic" in text
    assert "cannot load" in text
