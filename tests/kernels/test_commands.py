import csv

import pytest

from autotune import InputError, kernels
from autotune.kernels.host import kernel_processes
from autotune.kernels.ladders import ladder
from autotune.kernels.schema import schemas
from autotune.kernels.timer import KernelTimer
from autotune.model.case import Case
from tests.support import run, run_json

ONE = ("--threads", 1)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))


def test_every_ladder_grows_and_its_first_rung_is_right():
    with kernel_processes("cpu", 1) as (processes, _), KernelTimer(processes, 1) as timer:
        for name in schemas():
            sites = ladder(processes, name)
            assert len({site.size for site in sites}) == len(sites) >= 3, name
            if not name.startswith("threads."):
                timing = timer.time(sites[0].case, name, sites[0].variants[0])
                assert timing.speedup > 0, (name, timing.failure)
        assert not timer.fits(Case("MatMul", (1, 2**14), (2**14, 2**14)))


def test_set_list_inspect_and_remove(tmp_path):
    assert run_json("kernels", "cache", "path") == {"path": str(tmp_path / "kernels.json")}
    run("kernels", "set", "toom_cook", "min_size=24", *ONE)
    assert (
        "toom_cook.tile"
        in run("kernels", "set", "toom_cook", "min_size=9", "tile=99", *ONE, status=2).stderr
    )
    (state,) = run_json("kernels", "list", "toom_cook", *ONE)["kernels"]
    assert (state["cached"], state["source"]) == ({"min_size": 24}, "set")
    assert state["active"] == state["defaults"] | {"min_size": 24}
    assert kernels.list_kernels("toom_cook", threads=3).kernels[0].source == "default"
    assert "yes" in run("kernels", "cache", "inspect", *ONE).stdout
    assert run_json("kernels", "cache", "remove")["removed"]
    assert not kernels.remove_cache()


def test_calibration_is_saved_only_when_asked_and_not_repeated():
    names = ["toom_cook", "threads.gemm"]
    unsaved = run_json("kernels", "calibrate", "threads.gemm", "--threads", 2, "--no-save")
    assert len(unsaved["kernels"][0]["crossover"]["rungs"]) >= 2
    assert not kernels.cache_path().exists()

    state = kernels.calibrate(names, threads=1, time_limit=120).kernels[0]
    sizes = [rung.size for rung in state.crossover.rungs]
    assert state.crossover.threshold in (None, *sizes)
    assert state.active["min_size"] == (state.crossover.threshold or state.defaults["min_size"])
    again = kernels.calibrate(names, threads=1, only_missing=True)
    assert (again.saved, again.kernels[0]) == (False, state)


def test_a_limit_that_ends_calibration_leaves_the_default():
    (state,) = kernels.calibrate("strassen", threads=1, memory_mb=1).kernels
    assert (state.source, state.crossover.complete) == ("default", False)


def test_compare_times_every_set_and_changes_no_cache(tmp_path):
    sets = ("--parameter", "min_size=default,1,100000", "--parameter", "tile=default,4")
    picks = ("--cases", r"\* (16|32)x", "--criterion", "sum", "--output", tmp_path / "sets.csv")
    found = run_json("kernels", "compare", "toom_cook", *sets, *picks, *ONE)
    assert len(found["sets"]) == 6
    assert all(len(each["latencies"]) == len(found["cases"]) > 0 for each in found["sets"])
    assert found["sets"][0]["scores"]["max_speedup"] == 1
    assert min(found["sets"], key=lambda each: each["scores"]["sum"])["selected"]
    with (tmp_path / "sets.csv").open() as file:
        assert [row["min_size"] for row in csv.DictReader(file)][2:] == ["1"] * 2 + ["100000"] * 2
    assert not kernels.cache_path().exists()


def test_compare_counts_time_outs():
    values = {"min_size": ["default", 1]}
    found = kernels.compare("toom_cook", values, cases=r"\* 32x", criterion="sum", timeout=1e-6)
    assert [each.timeouts for each in found.sets] == [len(found.cases)] * 2
    assert found.selected_index is None


@pytest.mark.parametrize(
    ("kernel", "parameters", "settings", "named"),
    [
        ("threads.native", {"minimum_tasks": ["default", 4]}, {}, "cannot be compared"),
        ("tomcook", {}, {}, "Did you mean 'toom_cook'"),
        ("toom_cook", {"min_size": [1, 2]}, {}, "default,a,b"),
        ("toom_cook", {"min_size": ["default", *range(1, 257)]}, {}, "limit is 256"),
        ("toom_cook", {"tile": ["default", 4], "variant": ["default", 6]}, {}, "twice"),
        ("toom_cook", {"min_size": ["default", 1]}, {"criterion": "mean"}, "Unknown criterion"),
        ("toom_cook", {"min_size": ["default", 1]}, {"cases": "Gemm"}, "No case matches"),
    ],
)
def test_bad_comparisons(kernel, parameters, settings, named):
    with pytest.raises(InputError, match=named):
        kernels.compare(kernel, parameters, **{"cases": ".", "criterion": "sum"} | settings)
