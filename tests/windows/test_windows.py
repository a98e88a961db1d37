"""The product on Windows' Python. `make test-windows` runs these under Wine."""

import json
import subprocess
import sys

import numpy as np
import psutil
import pytest

from autotune.measure.child import Crashed
from autotune.measure.client import WorkerClient
from autotune.measure.clock import Clock
from autotune.model.facts import ModelFile
from autotune.targets.target import Target
from tests.native import layers
from tests.native.test_study import assert_right, small_network
from tests.support import (
    load_champion,
    one_hot_feeds,
    one_hot_model,
    optuna_study,
    reference_session,
    run,
    run_json,
    save,
    save_feeds,
    wait_for,
)

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="`make test-windows` runs it")

PLAN = Target.named("cpu", {}, 1).plan().data()
# The command in a console of its own, in which Ctrl-C is pressed once a file appears.
IN_A_CONSOLE = """
import ctypes, pathlib, sys, threading, time
from autotune.cli.main import main

def press(cue):
    while not cue.exists():
        time.sleep(0.05)
    ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)

ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
threading.Thread(target=press, args=[pathlib.Path(sys.argv.pop(1))], daemon=True).start()
main()
"""


def test_a_study_survives_ctrl_c_and_is_resumed_to_its_bundle(tmp_path):
    model, inputs = save(one_hot_model(), tmp_path), save_feeds(one_hot_feeds(), tmp_path / "in")
    out, cue = tmp_path / "my study größe", tmp_path / "cue"
    words = ["tune", model, "--inputs", inputs, "--out", out, "--threads", 1, "--trials", 3]
    with subprocess.Popen(
        [sys.executable, "-c", IN_A_CONSOLE, cue, *map(str, words)],
        stderr=subprocess.PIPE,
        text=True,
        creationflags=subprocess.CREATE_NO_WINDOW,
    ) as process:
        wait_for(process, "best #")
        family = psutil.Process(process.pid).children(recursive=True)
        cue.touch()
        said = process.stderr.read()
    assert (process.returncode, "autotune resume" in said) == (130, True), said
    assert not psutil.wait_procs(family, 10)[1]
    first = optuna_study(out).trials[0].user_attrs["result"]

    report = run_json("resume", out)
    assert report["verdict"] == "improved"
    # A process that Ctrl-C met while it started can hold its log for longer than the command waits.
    assert not (out / ".autotune-scratch").exists()
    assert optuna_study(out).trials[0].user_attrs["result"] == first
    feed = one_hot_feeds()[0]
    actual = load_champion(out / "bundle").run(None, feed)[0]
    np.testing.assert_allclose(actual, reference_session(model).run(None, feed)[0], atol=1e-5)


def test_an_evaluator_may_import_scipy_and_the_runtime_may_log(tmp_path):
    (tmp_path / "score.py").write_text(
        "def score(session):\n    import scipy.linalg\n    return scipy.linalg.norm([3, 4])\n"
    )
    model = ModelFile.read(save(one_hot_model(), tmp_path))
    with WorkerClient(tmp_path, Clock(), 60) as worker:
        worker.open(model, PLAN | {"options": {"log_severity_level": 0, "enable_profiling": True}})
        assert "GraphTransformer" in worker.log()
        worker.open(model, PLAN)  # The profile of the last session was still open.
        assert worker.evaluate(tmp_path / "score.py", "score", tmp_path)[0] == 5


def test_the_memory_limit_holds_the_python_behind_the_launcher(tmp_path):
    assert sys.prefix != sys.base_prefix, "this needs a virtual environment"
    (tmp_path / "grow.py").write_text(
        "import time\ndef score(session):\n    held = b'x' * 600_000_000\n    time.sleep(600)\n"
    )
    before = {*psutil.Process().children(recursive=True)}
    with WorkerClient(tmp_path, Clock(), 60, memory=400_000_000) as worker:
        worker.ready()
        family = {*psutil.Process().children(recursive=True)} - before
        with pytest.raises(Crashed, match="memory limit"):
            worker.evaluate(tmp_path / "grow.py", "score", tmp_path)
    assert len(family) >= 2
    assert not psutil.wait_procs(family, 5)[1]


@layers.needs_kernels
def test_a_native_champion_is_a_dll_that_replays(tmp_path):
    net, out = small_network(), tmp_path / "study"
    feeds = save_feeds([net.feed() for _ in range(12)], tmp_path / "in")
    given = "--threads", 1, "--allow", "native", "--set", "native=true", "--trials", 1
    run("tune", save(net.proto(), tmp_path), "--inputs", feeds, "--out", out, *given)
    run("export", out, "--trial", 0, "--out", tmp_path / "first")
    bundle = tmp_path / "first/bundle"
    (library,) = json.loads((bundle / "session.json").read_text())["libraries"]
    assert (library[-4:], (bundle / library).read_bytes()[:2]) == (".dll", b"MZ")
    assert_right(load_champion(bundle), net)
    report = json.loads((bundle / "report.json").read_text())
    assert any("native" in spot["op_type"].lower() for spot in report["hotspots"]["after"])
