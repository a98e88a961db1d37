"""The release's cache opens and is used, and every kernel command and function runs."""

import hashlib
import json

import pytest

import autotune
from autotune import kernels
from tests.release.helpers import read_json, run_json, with_released_keys

ONE_THREAD = ("--ep", "cpu", "--threads", 1)


@pytest.fixture
def cache(project):
    return project / "cache" / "kernels.json"


@pytest.fixture
def hosts(cache, machine):
    """Give the cache's profiles to this machine, and return the host before and after."""
    document = read_json(cache)
    then = document["profiles"][0]["host"]
    now = then | {"processor": machine["processor"], "runtime": machine["toolchain"]["onnxruntime"]}
    for profile in document["profiles"]:
        profile["host"] = now
    cache.write_text(json.dumps(document))
    return then, now


def profile(cache, kernel):
    return next(each for each in read_json(cache)["profiles"] if each["kernel"] == kernel)


def champions_file(model, host):
    """Name the file under models/ in which the release kept a model's champions."""
    where = "{target} on {processor}, 1 thread, float32, onnxruntime {runtime}, tuning ABI {abi}"
    key = json.dumps(["Inheritance", [model, where.format(**host), ["latency"]]])
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def test_every_profile_opens(cache):
    found = run_json("kernels cache inspect", *ONE_THREAD, "--cache", cache)
    assert found["status"] == "loaded"
    for entry, stored in zip(found["entries"], read_json(cache)["profiles"], strict=True):
        for key in ("kernel", "values", "chosen", "sites"):
            assert entry["profile"][key] == stored[key]


def test_its_values_are_active_on_their_machine(cache, hosts):
    listing = kernels.list_kernels(["toom_cook", "strassen"], threads=1)
    calibrated, chosen = with_released_keys("kernels list", listing).kernels
    assert calibrated.source == "calibrated"
    assert calibrated.active["min_size"] == profile(cache, "toom_cook")["values"]["min_size"]
    assert (chosen.source, chosen.active["min_size"]) == ("set", 384)


def test_the_functions_add_to_it_and_remove_it(cache, hosts):
    before = profile(cache, "toom_cook")
    assert kernels.cache_path() == cache
    listing = kernels.set_parameters("im2col", {"min_size": 7}, ep="cpu", threads=1, cache=cache)
    assert with_released_keys("kernels set", listing).saved
    found = with_released_keys("kernels cache inspect", kernels.inspect_cache(threads=1))
    values = {each.profile.kernel: each.profile.values for each in found.entries if each.local}
    assert (values["im2col"], values["toom_cook"]) == ({"min_size": 7}, before["values"])
    assert profile(cache, "toom_cook")["sites"] == before["sites"]
    assert kernels.remove_cache(cache=cache)
    assert not cache.exists()


def test_latencies_are_ranked():
    analysis = kernels.analyze_latencies([[2, 8], [1, 10], [4, 4]], "sum")
    assert (analysis.selected_index, [each.sum for each in analysis.values]) == (2, [10, 11, 8])


@pytest.mark.slow
def test_the_commands_add_to_it_and_remove_it(cache, hosts):
    here = *ONE_THREAD, "--cache", cache
    assert run_json("kernels cache path")["path"] == str(cache)
    assert run_json("kernels set", "im2col", "min_size=7", *here)["saved"]
    limits = "--only-missing", "--no-save", "--time-limit", "1s", "--memory-mb", 64
    assert not run_json("kernels calibrate", "toom_cook", *limits, *here)["saved"]
    listed = run_json("kernels list", "im2col", "strassen", *here)["kernels"]
    assert [each["cached"] for each in listed] == [{"min_size": 7}, {"min_size": 384}]
    sets = "--parameter", "tile=default,4", "--regex", r"\* 16x", "--criterion", "sum"
    limits = "--timeout", "20s", "--output", "sets.csv"
    assert len(run_json("kernels compare", "toom_cook", *sets, *limits, *here)["sets"]) == 2
    assert (cache.parents[1] / "sets.csv").is_file()
    assert run_json("kernels cache remove", "--cache", cache)["removed"]


@pytest.mark.slow
def test_the_functions_calibrate_and_compare(project, cache):
    said = []
    here = {"ep": "cpu", "threads": 1, "cache": project / "new.json", "progress": said.append}
    limits = {"only_missing": True, "save": True, "time_limit": 1, "memory_mb": 64}
    listing = kernels.calibrate("toom_cook", **limits, **here)
    assert with_released_keys("kernels calibrate", listing).saved
    assert said
    sets = {"tile": ["default", 4]}
    found = kernels.compare("toom_cook", sets, cases=r"\* 16x", criterion="sum", timeout=20, **here)
    assert with_released_keys("kernels compare", found).selected_index in (0, 1)


@pytest.mark.slow
def test_a_new_study_tries_the_cached_champion_first(project, hosts):
    bundle, models = project / "finished" / "bundle", project / "cache" / "models"
    model = read_json(bundle / "report.json")["model_sha256"]
    then, now = (models / champions_file(model, host) for host in hosts)
    then.replace(now)
    settings = {"inputs": "lookup/inputs", "threads": 1, "trials": 1, "quiet": True}
    report = autotune.tune("lookup/model.onnx", out="new", **settings)
    assert read_json(bundle / "recipe.json")["knobs"].items() <= report.history[0].knobs.items()
