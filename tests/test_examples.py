"""The commands of docs/examples.md, run on small models that have the examples' names."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.hub.test_export import RERANKER, WORDS, model_folder
from tests.native.layers import needs_kernels
from tests.nets import WIDTH, Net, tensor
from tests.providers import QNN, need_target
from tests.support import one_hot_model, run

pytestmark = [pytest.mark.slow, needs_kernels]

PAGE = (Path(__file__).parent.parent / "docs/examples.md").read_text("utf-8")
SECTIONS = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))
APP = """
import numpy as np, onnxruntime as ort

session, rng = ort.InferenceSession("lookup.onnx"), np.random.default_rng(0)
print([session.run(None, {"ids": rng.integers(0, 2048, (1, 64))})[0].argmax() for _ in range(40)])
"""


def feeds(folder, **shapes):
    rng = np.random.default_rng(0)
    drawn = [{name: rng.normal(size=s).astype("f") for name, s in shapes.items()} for _ in range(4)]
    Path(folder).mkdir()
    for index, feed in enumerate(drawn):
        np.savez(f"{folder}/{index:02}.npz", **feed)


def image():
    net = Net()
    net.conv(net.op("Relu", net.conv("pixels", 3, 16)), 16, 16, out="y")
    ports = [tensor("pixels", ["batch", 3, 16, 16])], [tensor("y", ["batch", 16, 16, 16])]
    onnx.save(net.model(*ports), "resnet18.onnx")
    feeds("photos", pixels=(1, 3, 16, 16))


def text():
    model_folder(Path("from the hub").absolute(), RERANKER.replace("num_labels=1", "num_labels=2"))
    Path("texts.txt").write_text("\n".join(" ".join(WORDS[n : 2 * n]) for n in range(2, 20)))


def application():
    onnx.save(one_hot_model(), "lookup.onnx")
    Path("app.py").write_text(APP)


def generator():
    net = Net()
    cache = net.op("Concat", "past_key_values.0.key", net.dense("x"), axis=0, out="present.0.key")
    net.dense(net.op("ReduceMean", cache, axes=[0]), out="logits")
    inputs = [tensor("x", [1, WIDTH]), tensor("past_key_values.0.key", ["past", WIDTH])]
    outputs = [tensor("logits", [1, WIDTH]), tensor(cache, ["total", WIDTH])]
    onnx.save(net.model(inputs, outputs), "smollm2.onnx")
    feeds("steps", **{"x": (1, WIDTH), "past_key_values.0.key": (4, WIDTH)})


def npu():
    need_target(QNN)
    image()


FILES = {
    "An image model": image,
    "A text model, from its name": text,
    "An application": application,
    "A generator": generator,
    "An NPU": npu,
}
# What keeps each command short.
SHORTER = {"tune": ["--trials", 1], "run": ["--pairs", 2]}
# This search ends at its goal. By default, one session that hangs would take its whole budget.
SHORTER_OFFLOAD = ["--trial-timeout", 60]


def blocks(section, language):
    return re.findall(rf"^```{language}\n(.*?)^```", SECTIONS[section], re.MULTILINE | re.DOTALL)


def commands(section):
    lines = "".join(blocks(section, "sh")).replace("\\\n", " ").splitlines()
    for line in (line for line in lines if line.startswith("autotune ")):
        line = re.sub(r"hf://\S+", "'from the hub'", line)
        name, *words = shlex.split(line, comments=True)[1:]
        shorter = SHORTER.get(name, []) if name == "tune" or "--compare" in words else []
        shorter = SHORTER_OFFLOAD if "offload" in words else shorter
        yield [name, *shorter, *(sys.executable if word == "python" else word for word in words)]


def test_every_example_is_run():
    assert [*SECTIONS] == [*FILES]


@pytest.mark.parametrize("section", FILES)
def test_an_example_runs_and_ends_in_a_verdict(section, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FILES[section]()
    printed = "".join(run(*words).stdout for words in commands(section))
    assert re.search(r"^(IMPROVED|TIE|UNCONFIRMED|CORRECTED): ", printed, re.MULTILINE), printed
    assert [*tmp_path.glob("**/bundle/champion.onnx")]
    for code in blocks(section, "python"):
        subprocess.run([sys.executable, "-c", code], check=True)
