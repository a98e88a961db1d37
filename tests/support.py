"""Running the product as a user does, and reading what it left."""

import json
import runpy
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import optuna
import pytest

from autotune.evaluate.setup import make_evaluator
from autotune.study.prepare.baseline import read_inputs
from tests.cases import CASES, write
from tests.nets import WIDTH, Net, tensor

COMMAND = [sys.executable, "-m", "autotune"]


def run(*words, status=0):
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def run_json(*words, status=0):
    return json.loads(run(*words, "--json", status=status).stdout)


def save(model, folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def link(path, target):
    path.symlink_to(target)
    if not path.is_symlink():
        pytest.skip("Wine makes no symbolic links")


def save_feeds(feeds, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index}.npz", **feed)
    return folder


def write_case(name, folder):
    """Write a fault case, and return the settings that name its model and feeds."""
    case = CASES[name]()
    write(case, folder)
    return {"model": folder / "model.onnx", "inputs": folder if case.feeds else None}


def optuna_study(folder, name="autotune"):
    return optuna.load_study(study_name=name, storage=f"sqlite:///{folder / 'study.db'}")


def load_champion(bundle):
    return runpy.run_path(str(bundle / "load.py"))["load"]()


def reference_session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options)


def start(*words, **settings):
    """Start a command whose progress can be read line by line."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, words)], **pipes, **settings)


def wait_for(process, words):
    """Read a command's progress up to the line that has these words."""
    lines = []
    for line in process.stderr:
        lines.append(line)
        if words in line:
            return "".join(lines)
    raise AssertionError("".join(lines))


def one_hot_model(words=2048):
    """A lookup written as a one-hot product: a rewrite wins on it many times over, anywhere."""
    net = Net()
    ids = net.op("Unsqueeze", "ids", net.ints(2))
    hot = net.op("Cast", net.op("Equal", ids, net.const(np.arange(words), np.int64)), to=1)
    net.op("MatMul", hot, net.const(net.normal(words, WIDTH)), out="y")
    inputs = [tensor("ids", ["batch", 64], onnx.TensorProto.INT64)]
    return net.model(inputs, [tensor("y", ["batch", 64, WIDTH])])


def one_hot_feeds(count=6, words=2048):
    rng = np.random.default_rng(0)
    return [{"ids": rng.integers(0, words, (1, 64))} for _ in range(count)]


def evaluator_of(processes, spec, folder=None):
    """Run the reference and the baseline, as a study does before its first trial."""
    builds = read_inputs(processes, spec, None, folder)[0]
    with processes.host_worker() as host:
        return make_evaluator(builds, spec, host, searches=True)
