"""The release's studies open and go on, with no trial lost."""

import csv
from urllib.request import ProxyHandler, build_opener

import pytest

import autotune
from tests.release.helpers import (
    BUNDLES,
    optuna_study,
    read_json,
    run_json,
    start,
    study_names,
    with_released_keys,
)

MOVED = {"model": "lookup/model.onnx", "inputs": "lookup/inputs"}
COLUMNS = ["trial", "status", "origin", "gain.latency", "error", "offload", "reason"]


def records(folder, name="autotune"):
    """What the first Optuna study of a folder, or the one named, holds of each trial."""
    trials = optuna_study(folder, name).trials
    return [(t.state, t.values, t.params, t.user_attrs["recipe"]) for t in trials]


def measured(folder):
    return [trial for trial in optuna_study(folder).trials if trial.values]


def assert_continued(folder, before, total):
    assert study_names(folder) == ["autotune"]
    assert records(folder)[: len(before)] == before
    recipes = [str(trial.user_attrs["recipe"]) for trial in measured(folder)]
    assert len(set(recipes)) == len(recipes) == total


def assert_begun_again(folder, before):
    _, second = study_names(folder)
    assert records(folder) == before
    assert records(folder, second)[0][-1]["knobs"]["one_hot_gather"]


def test_status_of_a_finished_study(project):
    status = run_json("status", "finished")
    stored = read_json(project / "finished" / "bundle" / "report.json")
    assert (status["state"], status["trials"]) == ("finished", {"measured": 4})
    for key in ("verdict", "speedup", "champion_sha256"):
        assert status["report"][key] == stored[key]
    assert stored["verdict"] == "improved"


def test_status_of_an_interrupted_study(project):
    status = run_json("status", "interrupted")
    assert (status["state"], status["report"]) == ("interrupted", None)
    assert status["trials"]["measured"] == len(measured("interrupted")) > 0
    assert status["leader"]["knobs"]["one_hot_gather"]


@pytest.mark.parametrize("name", [*BUNDLES, "interrupted"])
def test_every_trial_is_listed(project, name):
    before = records(name)
    table = autotune.trials(name)
    assert list(table["trial"]) == list(range(len(before)))
    gains = table["gain.size" if name == "quantized" else "gain.latency"].dropna()
    assert list(gains) == pytest.approx([trial.values[0] for trial in measured(name)])
    assert records(name) == before


def test_the_command_lists_and_writes_the_trials(project):
    rows = run_json("trials", "finished", "--csv", "trials.csv")["rows"]
    assert [row["knobs"] for row in rows] == [each[-1]["knobs"] for each in records("finished")]
    with (project / "trials.csv").open(encoding="utf-8-sig") as file:
        written = list(csv.DictReader(file))
    assert len(written) == len(rows)
    assert written[0].keys() >= {*COLUMNS, "knob.one_hot_gather"}


@pytest.mark.slow
def test_the_dashboard_shows_a_study(project):
    with start("dashboard", "finished", "--port", 0, "--no-browser") as process:
        try:
            host = process.stdout.readline().strip().split("/")[2]
            with build_opener(ProxyHandler({})).open(f"http://{host}/api/studies") as reply:
                assert b"autotune" in reply.read()
        finally:
            process.terminate()


@pytest.mark.slow
def test_an_interrupted_study_goes_on_where_it_was_made(as_if_made_here):
    as_if_made_here("interrupted")
    before, total = records("interrupted"), len(measured("interrupted")) + 1
    report = run_json("resume", "interrupted", "--trials", total, "--budget", "5m")
    assert (report["verdict"], report["trials"]["measured"]) == ("improved", total)
    assert_continued("interrupted", before, total)


@pytest.mark.slow
def test_a_finished_study_goes_on_where_it_was_made(as_if_made_here):
    as_if_made_here("finished")
    before = records("finished")
    report = with_released_keys("resume", autotune.resume("finished", trials=5, quiet=True))
    assert (report.verdict, report.trials["measured"]) == ("improved", 5)
    assert_continued("finished", before, 5)
    assert autotune.replay(report.bundle, validate_only=True).passed


@pytest.mark.slow
def test_a_study_resumes_as_it_was_stored(project, machine):
    before, identity = records("finished"), optuna_study("finished").user_attrs["identity"]
    flags = "--model", MOVED["model"], "--inputs", MOVED["inputs"]
    assert run_json("resume", "finished", *flags)["verdict"] == "improved"
    same_tools = machine["toolchain"].items() <= identity["toolchain"].items()
    if same_tools and machine["processor"] == identity["processor"]:
        assert_continued("finished", before, 4)
    else:
        assert_begun_again("finished", before)


@pytest.mark.slow
def test_a_study_of_another_processor_begins_again_and_keeps_its_trials(project):
    study, before = optuna_study("interrupted"), records("interrupted")
    study.set_user_attr("identity", study.user_attrs["identity"] | {"processor": "another"})
    assert autotune.resume("interrupted", trials=1, quiet=True, **MOVED).verdict == "improved"
    assert_begun_again("interrupted", before)


@pytest.mark.slow
def test_trials_are_exported(project, as_if_made_here):
    manifest = project / "finished" / "bundle" / "manifest.json"
    published = manifest.read_bytes()
    for name in ("finished", "interrupted"):
        as_if_made_here(name)
    before = records("finished"), records("interrupted")
    assert run_json("export", "finished", "--trial", 0, "--out", "one")["verdict"] == "improved"
    report = with_released_keys("export", autotune.export("interrupted", 0, "two", quiet=True))
    assert report.verdict == "improved"
    for out in ("one", "two"):
        assert read_json(project / out / "bundle" / "recipe.json")["knobs"]["one_hot_gather"]
    assert (records("finished"), records("interrupted")) == before
    assert manifest.read_bytes() == published


@pytest.mark.slow
def test_a_warm_start_tries_the_champion_first(project, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(project / "empty"))
    settings = {"threads": 1, "trials": 1, "space": ["flags", "fusion"], "quiet": True}
    report = autotune.tune(**MOVED, out="warm", warm_start="finished", **settings)
    champion = read_json(project / "finished" / "bundle" / "recipe.json")["knobs"]
    assert champion.items() <= with_released_keys("tune", report).history[0].knobs.items()
