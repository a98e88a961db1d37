"""The loaders in other languages, and what the report says of the file alone."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import autotune
from autotune.bundle.serving import serving_files
from autotune.report.wording import replacing_the_file
from autotune.targets.plan import Plan
from tests.nets import wide_cnn
from tests.providers import need
from tests.support import load_champion, one_hot_feeds, one_hot_model, save, save_feeds

# `make providers` puts them there.
TOOLS = Path(__file__).parents[2] / ".venv"
HEADERS, NODE = TOOLS / "headers/include/onnxruntime/core/session", TOOLS / "node"
SHAPE = (1, 64, 24, 24)
CPP = r"""
#include <cstdio>
#include <vector>
#include "serving/load.hpp"
int main(int, char **words) {
  Ort::Env env;
  Ort::Session session = autotune::load(env, words[1]);
  std::vector<float> x(64 * 24 * 24);
  if (!fread(x.data(), 4, x.size(), stdin)) return 1;
  int64_t shape[] = {1, 64, 24, 24};
  auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  auto input = Ort::Value::CreateTensor<float>(memory, x.data(), x.size(), shape, 4);
  const char *in = "x", *out = "y";
  auto y = session.Run(Ort::RunOptions(), &in, &input, 1, &out, 1);
  fwrite(y[0].GetTensorData<float>(), 4, x.size(), stdout);
}
"""
JS = """
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-node";
const session = await (await import(process.argv[1])).load(ort);
const x = new Float32Array(new Uint8Array(readFileSync(0)).buffer);
const { y } = await session.run({ x: new ort.Tensor(x, [1, 64, 24, 24]) });
process.stdout.write(new Uint8Array(y.data.buffer));
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a study")
    own = {"options": {"enable_mem_pattern": False}, "config": {"my.key": 'a"b??/é'}}
    (folder / "own.json").write_text(json.dumps(own))
    settings = {"allow": "native", "threads": 1, "session": folder / "own.json", "quick": True}
    return autotune.tune(save(wide_cnn(), folder), out=folder / "out", quiet=True, **settings)


def outputs(report, command, **options):
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    found = subprocess.check_output(command, input=x.tobytes(), **options)
    expected = load_champion(report.bundle).run(None, {"x": x})[0]
    return np.frombuffer(found, np.float32).reshape(SHAPE), expected


@pytest.mark.slow
@pytest.mark.xdist_group("serving")
@pytest.mark.skipif(not HEADERS.is_dir(), reason="`make providers` fetches the header")
def test_cpp_opens_the_same_session(report, tmp_path):
    need(shutil.which("g++"), "g++")
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    (tmp_path / "main.cpp").write_text(CPP)
    flags = ["-std=c++17", "-Wall", "-Werror", "-isystem", HEADERS, "-I", report.bundle]
    link = [library, f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(["g++", *flags, "main.cpp", *link], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(*outputs(report, [tmp_path / "a.out", report.bundle]))


@pytest.mark.slow
@pytest.mark.xdist_group("serving")
@pytest.mark.skipif(not NODE.is_dir(), reason="`make providers` fetches onnxruntime-node")
def test_node_runs_the_champion(report):
    command = [
        "node",
        "--input-type=module",
        "-e",
        JS,
        (report.bundle / "serving/load.mjs").as_uri(),
    ]
    np.testing.assert_allclose(*outputs(report, command, cwd=NODE), atol=5e-3)


@pytest.mark.slow
@pytest.mark.xdist_group("serving")
def test_a_champion_with_a_library_is_measured_without_it(report):
    native = (report.bundle / "native").is_dir()
    assert not native or (report.serving.file_alone and not report.serving.drop_in)


@pytest.mark.slow
def test_a_rewrite_alone_is_a_drop_in_and_goes_back_beside_its_config(tmp_path):
    model = save(one_hot_model(), tmp_path / "repo/onnx")
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (tmp_path / "repo" / name).write_text("{}")
    feeds = save_feeds(one_hot_feeds(), tmp_path / "feeds")
    out = tmp_path / "out"
    report = autotune.tune(model, inputs=feeds, threads=1, quick=True, out=out, quiet=True)
    assert replacing_the_file(report).startswith("drop-in: replace the file")
    found = {path.relative_to(out / "model").as_posix() for path in out.glob("model/**/[!.]*.*")}
    assert found == {"config.json", "tokenizer.json", "onnx/model.onnx"}

    (out / "model/notes.txt").write_text("mine")
    shutil.move(tmp_path / "repo/config.json", tmp_path)
    assert autotune.resume(out, trials=1, quiet=True).serving.folder is None
    assert [path.name for path in out.glob("model/**/[!.]*.*")] == ["notes.txt"]


def test_each_file_sets_what_it_can_and_names_the_rest():
    options = {"intra_op_num_threads": 2, "graph_optimization_level": "ORT_ENABLE_BASIC"}
    plan = Plan("CPUExecutionProvider", options=options | {"enable_mem_reuse": False})
    files = serving_files(plan, ['libraries/a"b.so'])
    assert all('cannot set ["enable_mem_reuse"]' in text for text in files.values())
    assert 'key: "intra_op_thread_count" value { string_value: "2" }' in files["config.pbtxt"]
    assert "level: -1" in files["config.pbtxt"]
    assert r'"libraries/a\042b.so"' in files["config.pbtxt"]
    assert "options.IntraOpNumThreads = 2;" in files["Load.cs"]
    assert "NOT RUN" in files["Load.cs"] and "NOT RUN" in files["config.pbtxt"]
    assert not serving_files(Plan("QNNExecutionProvider"), [])
