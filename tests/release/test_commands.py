"""The release's other commands run, and `tune` runs with each of its flags."""

import importlib.util
import json
import os
import shlex
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import autotune
from tests.release.helpers import SNAPSHOT, read_json, run, run_json, with_released_keys
from tests.release.models import FEEDS

STUDIES = {
    "made-up feeds": """mlp/model.onnx --shape batch=4 --distribution uniform --seed 3
        --ep cpu --ep-option use_arena=1 --context off --freeze-shapes
        --config winml.json --allow freeze_weights --space flags --approve --max-changes 2
        --patience 1 --goal 100 --trial-timeout 2m --memory-limit 4GB --budget 5m
        --criterion median --runner {python} --storage sqlite:///elsewhere.db""",
    "quantized": """mlp/model.onnx --dataset samples.npz --batch-size 8 --quality close
        --measure y=cosine:0.9 --evaluator task.py:loss --max-drop 10% --lower-is-better
        --objective size --limit size=1MB --space quantization --set quantize=static_qdq
        --set quantize.weight_type=uint8 --set quantize.keep_float=0 --exclude MatMul_y
        --load-calibration quantized/bundle/calibration.json --save-calibration ranges.json
        --leave-out model --leave-out inputs""",
    "masked": """lookup/model.onnx --inputs lookup/inputs --mask y=ids --space fusion
        --space flags --warm-start finished/bundle""",
}
COMMON = "--out study --threads 1 --trials 1"
TASK = """import numpy as np
def loss(session):
    return float(np.abs(session.run(None, {"x": np.ones((8, 128), np.float32)})[0]).mean())
"""


def tune(name, *more):
    words = shlex.split(f"{STUDIES[name]} {COMMON}")
    words = [word.format(python=shlex.quote(sys.executable)) for word in words]
    return run_json("tune", *words, *more, answers="a\n")


def test_the_studies_here_pass_every_flag():
    words = {*" ".join([*STUDIES.values(), COMMON]).split(), "--json", "--custom-ops"}
    words.add("--require-offload")  # It needs another provider than the CPU.
    assert read_json(SNAPSHOT)["commands"]["autotune tune"]["options"].keys() <= words


def test_version():
    assert run("--version").strip() == metadata.version("onnx-autotune")


@pytest.mark.slow
def test_tune_on_made_up_feeds(project):
    (project / "winml.json").write_text(json.dumps({"optim": {"gelu_fusion": True}}))
    report = tune("made-up feeds")
    assert (report["trials"], report["criterion"]) == ({"measured": 1}, "median")
    assert report["quality"]["status"] == "provisional"
    assert (project / "elsewhere.db").is_file()
    assert (project / "study" / "bundle" / "winml_config.json").is_file()


@pytest.mark.slow
def test_tune_with_saved_ranges_and_an_evaluator(project):
    np.savez("samples.npz", **FEEDS["mlp"](np.random.default_rng(0), 8))
    (project / "task.py").write_text(TASK)
    report = tune("quantized")
    assert (report["verdict"], report["precision"]["mode"]) == ("improved", "static_qdq")
    assert [each["node"] for each in report["precision"]["float_nodes"]] == ["MatMul_y"]
    assert report["quality"]["score"]["baseline"] > 0
    assert report["holds"] == []
    stored = read_json(project / "quantized" / "bundle" / "calibration.json")
    assert read_json(project / "ranges.json").keys() >= stored.keys()


@pytest.mark.slow
def test_tune_from_a_bundle_with_a_mask_and_a_library_then_join_it(project, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(project / "empty"))
    library = []
    if package := importlib.util.find_spec("onnxruntime_extensions"):
        files = Path(package.origin).parent.glob("_extensions_pydll*")
        library = ["--custom-ops", max(files, key=os.path.getsize)]
    report = tune("masked", *library)
    assert report["verdict"] == "improved"
    champion = read_json(project / "finished" / "bundle" / "recipe.json")["knobs"]
    assert champion.items() <= report["history"][0]["knobs"].items()
    files = "--model", "lookup/model.onnx", "--inputs", "lookup/inputs"
    assert run_json("worker", "study", *files, *library, "--wait", "0.1s")["trials"] == 0


@pytest.mark.slow
def test_init_and_inspect(project):
    run("init", "lookup/model.onnx", "--out", "lookup.toml")
    found = run_json("inspect", "lookup.toml", "--inputs", "lookup/inputs", "--threads", 1)
    assert found["operators"]["MatMul"] == 1
    assert "one_hot_gather" in [knob["name"] for knob in found["knobs"] if knob["included"]]


@pytest.mark.slow
def test_validate(project):
    models = "lookup/model.onnx", "finished/bundle/champion.onnx"
    found = run_json("validate", *models, "--inputs", "lookup/inputs", "--threads", 1)
    assert found["verdict"] == "improved"
    other = autotune.validate("lookup/model.onnx", "mlp/model.onnx", threads=1, quiet=True)
    assert (with_released_keys("validate", other).verdict, other.failed) == ("wrong", "interface")
