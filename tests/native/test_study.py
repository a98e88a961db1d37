"""Native kernels as a user meets them. Speed is not asserted, so the kernels are pinned."""

import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import autotune
from autotune.bundle.manifest import write_manifest
from autotune.errors import InputError
from autotune.native import compiler
from autotune.native.layer import DOMAIN
from autotune.plugins.contracts.graphs import serialized
from autotune.transforms.graph.noise import hold_noise
from tests.native import layers
from tests.native.layers import Net, error, lowered
from tests.support import (
    load_champion,
    optuna_study,
    reference_session,
    run,
    run_json,
    save,
    save_feeds,
)

pytestmark = layers.needs_kernels


def small_network():
    net = Net(np.random.default_rng(0))
    x = net.input(1, 32, net.axis(20, 4), 24)
    for _ in range(3):
        w = net.const(net.rng.standard_normal((32, 32, 3, 3)) / 12)
        x = net.op("Relu", net.op("Conv", x, w, pads=[1] * 4))
    net.outputs.append(x)
    return net


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("native"), small_network()
    model, feeds = (
        save(net.proto(), folder),
        save_feeds([net.feed() for _ in range(12)], folder / "in"),
    )
    given = "--threads", 1, "--allow", "native", "--set", "native=true", "--trials", 2
    run("tune", model, "--inputs", feeds, "--out", folder / "study", *given)
    run("export", folder / "study", "--trial", 0, "--out", folder / "first")
    return net, folder


@pytest.fixture
def bundle(tuned, tmp_path):
    return shutil.copytree(tuned[1] / "first/bundle", tmp_path / "bundle")


def assert_right(session, net):
    feed = net.feed()
    wanted = reference_session(net.proto().SerializeToString()).run(None, feed)[0]
    assert error(session.run(None, feed)[0], wanted) < 1e-3


@pytest.mark.slow
@pytest.mark.xdist_group("native")
class TestAStudy:
    def test_it_tunes_each_layer_and_ships_a_library_with_its_source(self, tuned, bundle):
        net, folder = tuned
        (library,) = json.loads((bundle / "session.json").read_text())["libraries"]
        recipe = json.loads((bundle / "recipe.json").read_text())["transforms"]["native"]
        assert recipe["centered"] == (bundle / "calibration.json").is_file()
        assert "conv 3x3 32->32" in json.loads(recipe["layers"])
        assert any(
            "native library" in each
            for each in json.loads((bundle / "report.json").read_text())["quality"]["assumptions"]
        )
        rows = optuna_study(folder / "study").study_name, (folder / "study/study.db").read_bytes()
        assert f"{rows[0]}/conv 3x3 32->32 at".encode() in rows[1]
        assert (bundle / "champion.onnx").stat().st_size < 1.1 * (
            folder / "model.onnx"
        ).stat().st_size
        assert_right(load_champion(bundle), net)

        source = bundle / "native/source"
        for line in (source / "build.txt").read_text().splitlines():
            subprocess.run([sys.executable, *shlex.split(line)[1:]], cwd=source, check=True)
        assert next(source.glob("autotune.*")).read_bytes() == (bundle / library).read_bytes()

    @pytest.mark.parametrize("content", [None, b"for another system"])
    def test_without_its_library_the_champion_runs_with_a_warning(self, tuned, bundle, content):
        (library := next((bundle / "native").glob("autotune_*"))).unlink()
        if content:
            library.write_bytes(content)
        with pytest.warns(UserWarning, match="standard operators"):
            assert_right(load_champion(bundle), tuned[0])

    def test_a_replay_rebuilds_the_library_and_never_loads_the_bundles(self, bundle):
        next((bundle / "native").glob("autotune_*")).write_bytes(b"not a library")
        write_manifest(bundle)
        found = autotune.replay(bundle)
        assert found.same_bytes
        assert found.validation.verdict != "wrong"

    def test_a_replay_names_other_kernels_as_the_cause_of_other_bytes(self, bundle):
        path = bundle / "repro.lock.json"
        lock = json.loads(path.read_text())
        lock["toolchain"]["native kernels"], lock["built"] = "0" * 12, "0" * 64
        path.write_text(json.dumps(lock))
        write_manifest(bundle)
        found = autotune.replay(bundle)
        assert not found.same_bytes and "same tools" not in found.summary
        assert [each.partition(":")[0] for each in found.differences] == ["native kernels"]

    def test_its_recipe_applies_to_other_weights(self, tuned, bundle, tmp_path):
        net = small_network()
        net.weights.reverse()
        net.weights[0].name, net.weights[2].name = net.weights[2].name, net.weights[0].name
        given = "--recipe", bundle, "--inputs", tuned[1] / "in", "--out", tmp_path / "built"
        report = run_json("build", save(net.proto(), tmp_path / "new"), *given)
        assert report["trials"] == {"measured": 1}


@pytest.mark.slow
def test_a_first_recipe_that_rounds_too_much_is_tried_with_tuned_layers_before_the_search(tmp_path):
    net = Net(np.random.default_rng(0))
    x, w = net.input(64, 256), net.rng.standard_normal((256, 256))
    near = w + 0.01 * net.rng.standard_normal(w.shape)
    net.outputs.append(net.op("Sub", *(net.op("MatMul", x, net.const(m)) for m in (w, near))))
    feeds = save_feeds([net.feed() for _ in range(12)], tmp_path / "in")
    given = "--threads", 1, "--allow", "native", "--patience", 1, "--out", tmp_path / "study"
    said = run("tune", save(net.proto(), tmp_path), "--inputs", feeds, *given).stderr
    first, second = (t.user_attrs["result"] for t in optuna_study(tmp_path / "study").trials[:2])
    if first["status"] != "rejected":
        pytest.skip("the first recipe rounds no product on this processor")
    assert second["status"] == "measured"
    assert said.index("#1 ") < said.index("Searching")


@pytest.mark.slow
def test_the_parallel_threshold_is_calibrated_and_can_be_set(tmp_path):
    given = "threads.native", "--threads", 2, "--cache", tmp_path / "kernels.json"
    run("kernels", "calibrate", *given)
    run("kernels", "set", *given, "parallel.minimum_tasks=4")
    profile = json.loads((tmp_path / "kernels.json").read_text())["profiles"][0]
    assert profile["values"]["minimum_tasks"] == 4
    assert all(rung["speedup"] for rung in profile["crossover"]["rungs"])


def test_holding_a_models_noise_leaves_its_kernels_to_be_checked():
    net = small_network()
    net.outputs[0] = net.op("Add", net.outputs[0], net.op("RandomNormalLike", net.outputs[0]))
    model, outcome = lowered(net.proto())
    assert hold_noise(model) == 1
    nodes = onnx.load_from_string(serialized(model)).graph.node
    assert sum(node.domain == DOMAIN for node in nodes) == len(outcome.sites)


def test_it_needs_consent_and_a_compiler(tmp_path, monkeypatch):
    model = save(small_network().proto(), tmp_path)
    with pytest.raises(InputError, match="needs --allow native"):
        autotune.tune(model, out=tmp_path / "a", set={"native": True})
    monkeypatch.setattr(compiler, "has_compiler", lambda: False)
    with pytest.raises(InputError, match=r"onnx-autotune\[native\]"):
        autotune.tune(model, out=tmp_path / "b", allow=["native"])
