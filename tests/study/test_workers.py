"""One study on PostgreSQL, with three workers of which one is killed, and a restart."""

import json
import shutil
import sys
from contextlib import ExitStack

import pytest

from autotune.store.membership import Membership
from autotune.store.store import Store
from tests.postgres import PASSWORD, postgres
from tests.support import (
    one_hot_feeds,
    one_hot_model,
    run,
    run_json,
    save,
    save_feeds,
    start,
    wait_for,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="suspends")]
TRIALS = 14


def running_trial_of(store, process):
    own = [name for name, each in Membership(store).others().items() if each.pid == process.pid]
    return next((t for t in store.trials() if t.running and t.owner in own), None)


def test_three_workers_one_killed_one_result(tmp_path, monkeypatch):
    here, there, out = tmp_path / "here", tmp_path / "there", tmp_path / "out"
    model, inputs = save(one_hot_model(), here), save_feeds(one_hot_feeds(), here / "in")
    shutil.copytree(here, there)
    with postgres() as server, ExitStack() as stack:

        def launch(*words):
            process = stack.enter_context(start(*words, "--storage", server.url, "--json"))
            stack.callback(process.kill)
            return process

        copies = "--model", there / "model.onnx", "--inputs", there / "in", "--wait", "5m"
        doomed, *others = (launch("worker", *copies) for _ in range(3))
        limits = "--threads", 1, "--trials", TRIALS, "--budget", "10m"
        tune = launch("tune", model, "--inputs", inputs, "--out", out, *limits)
        said = wait_for(tune, "Others can join with: autotune worker --storage postgresql://")
        with Store.open(out, server.url) as store:
            while not (lost := running_trial_of(store, doomed)):
                assert doomed.poll() is None, doomed.stderr.read()
            doomed.kill()
            server.stop()
            server.start()
            outputs = [process.communicate() for process in (tune, *others)]
            assert [process.returncode for process in (tune, *others)] == [0, 0, 0], outputs
            trials = store.trials()

        report, *shifts = (json.loads(output) for output, _ in outputs)
        finished = [trial for trial in trials if trial.finished]
        assert len({trial.result.fingerprint for trial in finished}) == len(finished) == TRIALS
        assert not any(trial.running for trial in trials)
        assert lost.recipe in [trial.recipe for trial in finished]
        assert len({trial.owner for trial in finished}) >= 3
        assert 0 < sum(shift["trials"] for shift in shifts) < TRIALS
        assert (report["verdict"], report["stop_reasons"]) == ("improved", ["trials"])
        assert sum("Confirming" in progress for _, progress in outputs) == 1

        files = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
        texts = [said, *(text for pair in outputs for text in pair)]
        assert not any(PASSWORD.encode() in data for data in (*files, *map(str.encode, texts)))
        assert not any("Traceback" in text for text in texts)

        monkeypatch.setenv("PGPASSWORD", PASSWORD)
        assert run_json("status", out)["report"] == report
        assert len(run_json("trials", out)["rows"]) == len(trials)
        save(one_hot_model(2049), there)
        save_feeds(one_hot_feeds(7), there / "in")
        refusal = run("worker", out, *copies[:-1], "0.1s", status=2).stderr
        assert "its model is another file; its feeds have other contents" in refusal
