"""A bundle from a real study: its files, its replay, its gates, and building from it."""

import json
import random
import shutil

import numpy as np
import onnx
import pytest

import autotune
from autotune.bundle import rebuild
from autotune.bundle.manifest import Problem, check_manifest
from autotune.bundle.privacy import scrubbed
from autotune.commands.status import status
from autotune.model.facts import file_hash
from autotune.space.recipe import Recipe
from tests.nets import plain_mlp
from tests.support import load_champion, one_hot_feeds, one_hot_model, run, save, save_feeds

FILES = {
    *("champion.onnx", "load.py", "session.json", "recipe.json", "report.json", "report.html"),
    *("manifest.json", "repro.lock.json", "source/model.onnx"),
    *("perf_input.npz", "eval_inputs.npz", "inputs_manifest.json"),
    *("serving/load.hpp", "serving/load.mjs", "serving/Load.cs", "serving/config.pbtxt"),
}


def tune(folder, **settings):
    model, inputs = save(one_hot_model(), folder / "m"), save_feeds(one_hot_feeds(), folder / "in")
    quick = {"threads": 1, "trials": 1, "space": "fusion", "quiet": True}
    return autotune.tune(model, inputs=inputs, out=folder / "out", **quick | settings)


def files(bundle):
    return {p.relative_to(bundle).as_posix(): p for p in bundle.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tune(tmp_path_factory.mktemp("study")).bundle.parent


@pytest.fixture
def bundle(study, tmp_path):
    return shutil.copytree(study / "bundle", tmp_path / "moved here")


def test_it_is_complete_and_names_no_folder(study):
    assert files(study / "bundle").keys() == FILES
    for path in (*files(study / "bundle").values(), study / "promotion_handoff.json"):
        assert str(study.parent.parent).encode() not in path.read_bytes()
    handoff = json.loads((study / "promotion_handoff.json").read_text())
    assert handoff["manifest_sha256"] == file_hash(study / "bundle" / "manifest.json")
    assert list(handoff["gates"]) == ["correctness", "performance", "replay"]
    assert handoff["holds"] == ["model", "inputs"]
    assert any("no evaluator" in claim for claim in handoff["not_verified"])
    assert status(study).gate is None


def test_a_moved_bundle_replays(bundle):
    found = autotune.replay(bundle)
    assert (found.passed, found.same_bytes, found.differences) == (True, True, ())
    assert found.validation.verdict == "improved"
    assert not check_manifest(bundle)


def test_any_flipped_byte_is_caught_by_name(bundle):
    chance = random.Random(0)
    for name, path in files(bundle).items():
        data = path.read_bytes()
        every = name == "manifest.json"
        for index in range(len(data)) if every else [chance.randrange(len(data))]:
            flipped = data[index] ^ 1 << chance.randrange(8)
            path.write_bytes(data[:index] + bytes([flipped]) + data[index + 1 :])
            assert check_manifest(bundle) == [Problem(name, "changed")]
        path.write_bytes(data)


def test_missing_and_undeclared_files_fail_the_command(bundle):
    run("replay", bundle, "--validate-only")
    (bundle / "load.py").rename(bundle / "source" / "mine.py")
    said = run("replay", bundle, status=1).stdout
    assert "load.py is missing; source/mine.py is undeclared" in said
    assert "not a bundle" in run("replay", bundle / "source", status=2).stderr


@pytest.mark.slow
def test_the_model_and_inputs_can_be_left_out(tmp_path):
    bundle = tune(tmp_path, leave_out="model,inputs").bundle
    assert FILES - files(bundle).keys() == {
        "source/model.onnx",
        "perf_input.npz",
        "eval_inputs.npz",
    }
    model = tmp_path / "m" / "model.onnx"
    for settings, cause in [
        ({}, "--model"),
        ({"model": model}, "--inputs"),
        ({"model": save(plain_mlp(), tmp_path)}, "not the model of this bundle"),
    ]:
        with pytest.raises(autotune.InputError, match=cause):
            autotune.replay(bundle, **settings)
    assert autotune.replay(bundle, model=model, inputs=tmp_path / "in").passed


@pytest.mark.slow
def test_a_failed_replay_blocks_publication_and_resume_starts_at_that_gate(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rebuild, "read_recipe", lambda path: Recipe())
        with pytest.raises(autotune.AutotuneError, match="other bytes"):
            tune(tmp_path, trials=None, goal=1.5)
    out = tmp_path / "out"
    assert (out / "bundle.failed" / "report.json").is_file()
    assert not (out / "bundle").exists()
    assert not (out / "promotion_handoff.json").exists()
    before = status(out)
    assert (before.state, before.gate) == ("interrupted", "replay")
    evidence = json.loads((out / "bundle.failed" / "report.json").read_text())
    report = autotune.resume(out, quiet=True)
    assert report.trials == before.trials
    assert report.speedup.estimate == evidence["speedup"]["estimate"]
    assert status(out).gate is None
    (out / "bundle" / "load.py").write_text("")
    assert status(out).gate == "publication"
    np.savez(tmp_path / "in" / "0.npz", ids=np.zeros((1, 64), np.int64))
    assert (status(out).gate, status(out).changed) == ("correctness", ("feeds",))


def test_build_applies_a_recipe_to_retrained_weights(bundle, tmp_path):
    model = one_hot_model()
    weights = model.graph.initializer[-1]
    retrained = onnx.numpy_helper.to_array(weights)[::-1].copy()
    weights.CopyFrom(onnx.numpy_helper.from_array(retrained, weights.name))
    report = autotune.build(save(model, tmp_path / "new"), bundle, out=tmp_path / "o", quiet=True)
    assert (report.verdict, report.trials, report.threads) == ("improved", {"measured": 1}, 1)
    assert (report.bundle / "recipe.json").read_bytes() == (bundle / "recipe.json").read_bytes()
    ids = np.arange(64)[None]
    np.testing.assert_allclose(
        load_champion(report.bundle).run(None, {"ids": ids})[0], retrained[ids]
    )


@pytest.mark.parametrize("text", ["", "[]", '{"knobs": {"simplify": true}}', '{"version": 2}'])
def test_build_refuses_what_is_no_recipe(text, tmp_path):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(autotune.InputError, match=r"r\.json"):
        autotune.build(save(plain_mlp(), tmp_path), tmp_path / "r.json", out=tmp_path / "out")


def test_a_warm_start_tries_another_models_winner_first(bundle, tmp_path):
    winner = json.loads((bundle / "recipe.json").read_text())["knobs"]
    model, inputs = save(one_hot_model(512), tmp_path), save_feeds(one_hot_feeds(2, 512), tmp_path)
    settings = {"inputs": inputs, "threads": 1, "trials": 1, "space": "fusion"}
    report = autotune.tune(model, out=tmp_path / "out", warm_start=bundle, **settings)
    assert report.history[0].knobs == winner
    with pytest.raises(autotune.InputError, match="neither a study nor a bundle"):
        autotune.tune(model, out=tmp_path / "other", warm_start=tmp_path / "nothing")


def test_paths_and_passwords_are_scrubbed_and_node_names_are_not(tmp_path):
    texts = [f"in {tmp_path}/a b/x.npz", "/opt/lib/qnn.so: no", "db://me:secret@host", "/a/b.0/Mul"]
    assert scrubbed({"texts": texts}, [tmp_path]) == {
        "texts": ["in .../a b/x.npz", "qnn.so: no", "db://me@host", "/a/b.0/Mul"]
    }
