"""The release's bundles open, load, replay and build again."""

import runpy

import numpy as np
import onnxruntime as ort
import pytest

import autotune
from tests.release.helpers import BUNDLES, read_json, run_json, with_released_keys
from tests.release.models import FEEDS

# The packages whose versions decide the bytes of a built model.
BUILD_TOOLS = ("onnx", "onnx-ir", "onnxscript", "numpy")
# The released trim_padding lacked its guards, so its recipe builds other bytes now.
GUARDED = ("padding",)
# These compute new weights, whose last bits depend on the processor, in the release too.
COMPUTED = ("kernel", "quantized")


def assert_right(bundle, model, limit):
    """Compare the bundle's own loader with the original, on new feeds of other sizes too."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    original = ort.InferenceSession(f"{model}/model.onnx", options)
    loader = runpy.run_path(str(bundle / "load.py"))
    session, bound = loader["load"](), loader["load_bound"]()
    for batch in (1, 3):
        feed = FEEDS[model](np.random.default_rng(batch), batch)
        (expected,) = original.run(None, feed)
        for (actual,) in (session.run(None, feed), bound(feed)):
            assert actual.shape == expected.shape
            assert np.linalg.norm(actual - expected) <= limit * np.linalg.norm(expected)


def limit_of(bundle):
    return read_json(bundle / "report.json")["quality"]["limit"]


def has_its_build_tools(bundle, machine):
    lock = read_json(bundle / "repro.lock.json")
    if bundle.parent.name in COMPUTED and lock["processor"] != machine["processor"]:
        return False
    return all(lock["toolchain"][name] == machine["toolchain"][name] for name in BUILD_TOOLS)


def assert_rebuilt(built, project, name, machine):
    stored = project / name / "bundle"
    assert_right(built, BUNDLES[name], limit_of(stored))
    champion = (built / "champion.onnx").read_bytes()
    assert champion != (stored / "source" / "model.onnx").read_bytes()
    if has_its_build_tools(stored, machine) and name not in GUARDED:
        assert champion == (stored / "champion.onnx").read_bytes()


def assert_holds(whole, part, path="report"):
    """Require all that `part` says; `whole` may have gained keys."""
    if isinstance(part, dict):
        for key, value in part.items():
            assert_holds(whole[key], value, f"{path}.{key}")
    elif isinstance(part, list):
        for pair in zip(whole, part, strict=True):
            assert_holds(*pair, path)
    else:
        assert whole == part, path


@pytest.mark.parametrize("name", BUNDLES)
def test_a_report_opens_whole(project, name):
    stored = read_json(project / name / "bundle" / "report.json")
    assert_holds(autotune.Report.model_validate(stored).model_dump(mode="json"), stored)


@pytest.mark.parametrize("name", BUNDLES)
def test_a_bundle_matches_its_manifest_and_loads(project, name):
    bundle = project / name / "bundle"
    assert autotune.replay(bundle, validate_only=True).passed
    assert_right(bundle, BUNDLES[name], limit_of(bundle))


def test_a_changed_file_is_found(project):
    assert run_json("replay", "finished", "--validate-only")["passed"]
    (project / "finished" / "bundle" / "session.json").write_text("{}")
    found = autotune.replay("finished", validate_only=True)
    assert not found.passed
    assert [(each.file, each.state) for each in found.problems] == [("session.json", "changed")]


@pytest.mark.slow
def test_the_command_replays_a_gain(project, machine):
    found = run_json("replay", "finished/bundle")
    assert (found["passed"], found["validation"]["verdict"]) == (True, "improved")
    assert found["same_bytes"] or not has_its_build_tools(project / "finished/bundle", machine)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["quantized", "kernel", "padding"])
def test_a_bundle_replays(project, machine, name):
    found = with_released_keys("replay", autotune.replay(name, quiet=True))
    assert found.passed, found.summary
    if name not in GUARDED:
        assert found.same_bytes or not has_its_build_tools(project / name / "bundle", machine)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["finished", "quantized"])
def test_a_bundle_builds_again(project, machine, name):
    model = f"{BUNDLES[name]}/model.onnx"
    report = run_json("build", model, "--recipe", f"{name}/bundle", "--out", "again")
    assert report["verdict"] == "improved"
    assert_rebuilt(project / "again" / "bundle", project, name, machine)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kernel", "padding"])
def test_a_recipe_builds_without_its_bundle(project, machine, name):
    folder = project / BUNDLES[name]
    settings = {"inputs": folder / "inputs", "threads": 1, "out": "again", "quiet": True}
    report = autotune.build(folder / "model.onnx", folder / "recipe.json", **settings)
    assert with_released_keys("build", report).verdict in ("built", "improved")
    assert_rebuilt(report.bundle, project, name, machine)
