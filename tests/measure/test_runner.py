"""Workers on a board, which here is a real sshd on loopback."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import autotune
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.measure import client
from autotune.measure.client import Unreachable, WorkerClient
from autotune.measure.clock import Clock
from autotune.model.census import census
from autotune.model.facts import ModelFile
from autotune.model.feeds import Feed
from autotune.targets.target import Target
from tests.providers import board
from tests.support import one_hot_feeds, one_hot_model, save, save_feeds, write_case


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    folder = tmp_path_factory.mktemp("board")
    with board(folder) as runner:
        yield runner, folder / "cache" / "autotune" / "received"


def test_a_model_and_its_weights_travel_once(remote, tmp_path):
    runner, received = remote
    facts = census(write_case("external_data", tmp_path)["model"])
    assert facts.file.weights
    feed = Feed("", {p.name: np.ones(p.shape, p.dtype) for p in facts.inputs})
    plan, outputs = Target.named("cpu", {}, 1).plan().data(), []
    for each in (None, runner, runner):
        with WorkerClient(tmp_path, Clock(), 60, each) as worker:
            worker.open(facts.file, plan)
            outputs.append(worker.run(feed))
        if each:
            facts.file.path.unlink(missing_ok=True)  # The next worker cannot be sent it.
    assert (received / facts.file.sha256 / facts.file.weights[0]).is_file()
    np.testing.assert_equal(outputs[0], outputs[2])


def test_a_library_that_was_renamed_travels_again(remote, tmp_path):
    with WorkerClient(tmp_path, Clock(), 60, remote[0]) as worker:
        for name in ("first.so", "second.so"):
            (tmp_path / name).write_bytes(b"the same")
            assert Path(worker._path(ModelFile.read(tmp_path / name), name)).is_file()


@pytest.mark.slow
def test_a_dropped_connection_costs_one_trial(remote, tmp_path, monkeypatch):
    trial, calls = TargetEvaluator._race, []

    def dropping(evaluator, timing, candidate, worker, best):
        calls.append(worker.ready())
        if len(calls) == 2:
            for child in psutil.Process().children():
                if child.name() == "ssh":
                    child.kill()
        return trial(evaluator, timing, candidate, worker, best)

    monkeypatch.setattr(TargetEvaluator, "_race", dropping)
    model, inputs = save(one_hot_model(), tmp_path), save_feeds(one_hot_feeds(2), tmp_path / "in")
    settings = {"runner": remote[0], "threads": 1, "trials": 3, "space": "fusion,flags"}
    report = autotune.tune(model, inputs=inputs, out=tmp_path / "out", **settings)
    assert [row.status for row in report.history] == ["measured", "crashed", "measured"]
    assert report.verdict == "improved"
    assert not any(b"127.0.0.1" in file.read_bytes() for file in report.bundle.glob("*.json"))


@pytest.mark.parametrize(
    ("runner", "cause"),
    [
        ("no-such-python", "Cannot start the runner"),
        (f"{sys.executable} -S", "No module named 'numpy'"),
        ("ssh 'board", "cannot be read"),
    ],
    ids=["missing", "bare", "unquoted"],
)
def test_a_runner_is_checked_before_anything_is_written(runner, cause, tmp_path):
    with pytest.raises(autotune.InputError, match=cause):
        autotune.tune(save(one_hot_model(), tmp_path), runner=runner, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_runner_that_stays_down_is_no_trials_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_PAUSES", (0, 0))
    runner = f"{sys.executable} -c exit(255)"
    with WorkerClient(tmp_path, Clock(), 60, runner) as worker, pytest.raises(Unreachable):
        worker.ready()
