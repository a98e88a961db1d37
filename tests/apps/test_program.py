"""A program with two models: recorded, tuned and run, as its user would."""

import json
import subprocess
import sys

import numpy as np
import onnx
import optuna
import pytest

from autotune.model.recorded import Replayed
from tests.nets import WIDTH, Net, tensor
from tests.support import one_hot_model, run, run_json

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("program")]

# The second model is opened from bytes, in a child process, and is fed its own state.
PROGRAM = """
import subprocess, sys
from pathlib import Path
import numpy as np, onnxruntime as ort

here, rng = Path(__file__).parent, np.random.default_rng(0)
options = ort.SessionOptions()
options.intra_op_num_threads = 1
if "child" in sys.argv:
    session = ort.InferenceSession((here / "cell.onnx").read_bytes(), options)
    state = np.zeros((64, 128), "f")
    for step in range(300):
        y, state = session.run(None, {"x": rng.normal(size=(64, 128)).astype("f"), "carry": state})
    print(y.argmax())
else:
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = ort.InferenceSession(str(here / "lookup.onnx"), options)
    for call in range(120):
        ids = rng.integers(0, 2048, (2 if call % 4 == 0 else 1, 64))
        print(session.run(None, {"ids": ids})[0].argmax(), flush=True)
    if "tell" in sys.argv:
        print(session.get_modelmeta().custom_metadata_map, options.enable_mem_pattern)
        print(hasattr(session, "_autotune_champion"))
    subprocess.run([sys.executable, __file__, "child"], check=True)
    sys.exit(3 if "fail" in sys.argv else 0)
"""


def cell():
    net = Net()
    net.op("Tanh", net.op("Add", net.mlp("x"), net.op("Mul", "carry", net.const(0.5))), out="next")
    net.dense("next", out="y")
    ports = [tensor(name, [64, WIDTH]) for name in ("x", "carry", "y", "next")]
    return net.model(ports[:2], ports[2:])


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a program")
    lookup = one_hot_model()
    onnx.helper.set_model_props(lookup, {"characters": "abc"})
    onnx.save(lookup, folder / "lookup.onnx")
    onnx.save(cell(), folder / "cell.onnx")
    (folder / "app.py").write_text(PROGRAM)
    return [sys.executable, folder / "app.py"]


@pytest.fixture(scope="module")
def output(program):
    return subprocess.run(program, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def recording(program, output):
    folder = program[1].parent / "recording"
    done = run("record", "--out", folder, "--", *program, "fail", status=3)
    assert done.stdout == output
    assert "your data" in done.stderr
    return folder


@pytest.fixture(scope="module")
def tuned(recording):
    folder = recording.parent / "tuned"
    report = run_json("tune", recording, "--out", folder, "--quick", "--budget", "10m")
    return folder, report


def test_a_recording_has_each_models_calls_session_and_state(recording):
    models = json.loads((recording / "recording.json").read_text())["models"]
    lookup, other = models["lookup"], models["model"]
    assert [(s["shapes"], s["calls"]) for s in lookup["shapes"]] == [
        ({"ids": [1, 64]}, 90),
        ({"ids": [2, 64]}, 30),
    ]
    assert (lookup["state"], other["state"], other["calls"]) == ({}, {"next": "carry"}, 300)
    assert (recording / "model/model.onnx").read_bytes() == cell().SerializeToString()
    session = json.loads((recording / "lookup/session.json").read_text())
    assert session["config"] == {"session.set_denormal_as_zero": "1"}
    assert session["options"]["enable_mem_pattern"] is False

    inputs = recording / "lookup/inputs"
    calls = json.loads((inputs / "calls.json").read_text())
    assert 0 < len(calls) <= 64
    assert {np.load(inputs / name)["ids"].shape for name in calls} == {(1, 64), (2, 64)}
    assert sum(calls.values()) == pytest.approx(120, abs=32)


def test_a_replayed_sequence_takes_the_state_that_it_is_given(recording):
    replayed = Replayed.read(recording / "model/inputs/sequences/0.npz")
    assert not replayed.feed(0).arrays["carry"].any()
    replayed.returned(0, {"next": np.full((64, WIDTH), 7.0), "y": np.zeros(1)})
    assert (replayed.feed(1).arrays["carry"] == 7).all()


def test_one_report_covers_both_models_against_the_programs_own_session(tuned):
    folder, report = tuned
    assert report["verdict"] == report["models"]["lookup"]["verdict"] == "improved"
    assert report["shares"].keys() == report["models"].keys() == {"lookup", "model"}
    assert report["speedup"]["estimate"] < report["models"]["lookup"]["speedup"]["estimate"]
    assert report["models"]["model"]["quality"]["sequence_steps"] > 1
    session = json.loads((folder / "lookup/bundle/session.json").read_text())
    assert session["options"] == {"intra_op_num_threads": 1, "enable_mem_pattern": False}
    assert session["config"]["session.set_denormal_as_zero"] == "1"
    assert "lookup" in (folder / "report.html").read_text()
    assert run_json("status", folder)["state"] == "finished"
    assert len(optuna.get_all_study_names(f"sqlite:///{folder / 'studies.db'}")) >= 2


def test_a_program_runs_with_its_champions(program, output, tuned):
    done = run("run", tuned[0], "--", *program, "fail", "tell", status=3)
    assert done.stdout.replace("{'characters': 'abc'} False\nTrue\n", "") == output
    found = json.loads(
        run("run", tuned[0], "--compare", "--pairs=2", "--json", "--", *program).stdout
    )
    assert (found["output"], found["pairs"]) == ("same", 2)
    assert "lookup" in found["champions_used"]


def test_another_output_fails_the_comparison(program, tuned):
    done = run("run", tuned[0], "--compare", "--pairs=2", "--", *program, "tell", status=1)
    assert "DIFFERENT" in done.stdout
    assert "Lines that differ: 1." in done.stdout


def test_use_swaps_only_the_very_model(program, tuned, tmp_path):
    onnx.save(one_hot_model(), tmp_path / "lookup.onnx")
    script = (
        "import sys, autotune, onnxruntime as ort; autotune.use(sys.argv[1]); "
        "print([hasattr(ort.InferenceSession(m), '_autotune_champion') for m in sys.argv[2:]])"
    )
    models = program[1].parent / "lookup.onnx", tmp_path / "lookup.onnx"
    found = subprocess.check_output([sys.executable, "-c", script, tuned[0], *models], text=True)
    assert found.strip() == "[True, False]"


def test_a_resume_goes_on_with_the_studies_that_had_no_time(recording, tmp_path):
    assert run_json("tune", recording, "--out", tmp_path, "--budget=1s")["verdict"] == "unconfirmed"
    report = run_json("resume", tmp_path, "--budget=10m", "--trials=2")
    assert report["verdict"] == "improved" and len(report["models"]) == 2


@pytest.mark.parametrize("output", ["other", "state"])
def test_bound_inputs_are_kept_unless_the_run_writes_into_them(program, tmp_path, output):
    script = f"""
import sys, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1])
x, binding = np.ones((64, 128), "f"), session.io_binding()
state, other = (ort.OrtValue.ortvalue_from_numpy(2 * x) for _ in "ab")
binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
binding.bind_ortvalue_input("carry", state)
binding.bind_ortvalue_output("next", {output})
session.run_with_iobinding(binding)
"""
    run(
        "record", "--out", tmp_path, "--", program[0], "-c", script, program[1].parent / "cell.onnx"
    )
    kept = [
        {k: v.mean() for k, v in np.load(f).items()} for f in tmp_path.glob("cell/inputs/*.npz")
    ]
    assert kept == [{"x": 1, "carry": 2}] * (output == "other")


def test_mistakes_are_named(program, recording, tmp_path):
    def refusal(*words):
        return run(*words, status=2).stderr

    assert "No model was run" in refusal("record", "--out", tmp_path / "r", "--", program[0], "-V")
    assert not (tmp_path / "r").exists()
    assert "not an empty folder" in refusal("record", "--out", recording, "--", *program)
    assert "-- python" in refusal("record", "--out", tmp_path / "r", "--", program[1])
    assert "models alone" in refusal("tune", recording, "--inputs", tmp_path)
    assert "holds no bundle" in refusal("run", recording, "--", *program)
    assert "autotune record -- python app.py" in refusal("inspect", program[1])
