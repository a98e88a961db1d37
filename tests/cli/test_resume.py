"""Stopping a running command, and going on."""

import signal
import sys

import psutil
import pytest
from optuna.trial import TrialState

from tests.support import (
    one_hot_feeds,
    one_hot_model,
    optuna_study,
    run,
    run_json,
    save,
    save_feeds,
    start,
    wait_for,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals"),
]


def finished(folder):
    return {t.number: t.user_attrs["result"] for t in optuna_study(folder).trials if t.values}


def test_neither_ctrl_c_nor_kill_loses_or_repeats_a_trial(tmp_path):
    model, inputs = save(one_hot_model(), tmp_path), save_feeds(one_hot_feeds(), tmp_path / "in")
    out = tmp_path / "my study"
    with start("tune", model, "--inputs", inputs, "--out", out, "--threads", 1) as process:
        wait_for(process, "best #")
        status = run_json("status", out)
        assert (status["state"], status["leader"]["search_gain"] > 0) == ("running", True)
        assert "Another autotune command" in run("resume", out, status=2).stderr
        process.send_signal(signal.SIGINT)
        assert f"autotune resume '{out}'" in process.stderr.read()
    assert process.returncode == 130
    assert not optuna_study(out).get_trials(states=[TrialState.RUNNING])
    assert "autotune resume" in run("status", out).stdout

    with start("resume", out) as process:
        wait_for(process, "best #")
        while not optuna_study(out).get_trials(states=[TrialState.RUNNING]):
            assert process.poll() is None
        children = psutil.Process(process.pid).children()
        process.kill()
    _, alive = psutil.wait_procs(children, timeout=10)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)

    before = finished(out)
    report = run_json("resume", out, "--trials", len(before) + 2)
    after = finished(out)
    assert before.items() <= after.items()
    assert len({result["fingerprint"] for result in after.values()}) == len(before) + 2
    assert not optuna_study(out).get_trials(states=[TrialState.RUNNING])
    assert (report["verdict"], report["stop_reasons"]) == ("improved", ["trials"])
    assert run_json("status", out)["report"] == report

    # With no time and no trial to run, the confirmed result and the user's own files stay.
    (out / "bundle" / "notes.txt").write_text("mine")
    assert run_json("resume", out, "--budget", 1)["speedup"] == report["speedup"]
    assert (out / "bundle.1" / "notes.txt").read_text() == "mine"

    # Other feeds are another identity: the old trials stay, but no longer count.
    save_feeds(one_hot_feeds(8), inputs)
    report = run_json("resume", out, "--trials", 1, "--budget", 1)
    assert "The feeds changed" in " ".join(report["notices"])
    assert optuna_study(out, "autotune-2").user_attrs["inheritance"]["knobs"]
    assert (out / "bundle.2" / "champion.onnx").exists()
    assert finished(out) == after
