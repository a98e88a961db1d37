"""Kills, a full disk and a worker that outgrows its memory lose nothing."""

import os
import random
import subprocess
import sys
import time

import psutil
import pytest

import autotune
from autotune.bundle import write as bundle
from autotune.bundle.manifest import check_manifest
from autotune.store.store import Store
from tests.nets import plain_mlp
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

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and mounts")
KILLS = int(os.environ.get("AUTOTUNE_TEST_KILLS", "9"))
MARK = "AUTOTUNE_TEST_MARK"
PUBLISH = """
import os, sys
from pathlib import Path
from autotune.bundle import write as bundle

def die_at_a_step(event, _, left=[int(sys.argv[2])]):
    if event in ("os.rename", "os.remove", "os.rmdir"):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), 9)

sys.addaudithook(die_at_a_step)
with bundle.staging(Path(sys.argv[1])) as staged:
    (staged / "champion.onnx").write_text("new")
"""


def finished(folder):
    with Store.open(folder) as store:
        return [trial for trial in store.trials() if trial.finished]


def left_behind(mark):
    def marked(process):
        return (process.info["environ"] or {}).get(MARK) == mark

    _, alive = psutil.wait_procs(filter(marked, psutil.process_iter(["environ"])), timeout=10)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_a_kill_at_any_step_of_publishing_leaves_one_whole_bundle(tmp_path):
    found = []
    for step in range(1, 20):
        with bundle.staging(tmp_path) as staged:
            (staged / "champion.onnx").write_text("old")
        done = subprocess.run([sys.executable, "-c", PUBLISH, tmp_path, str(step)], check=False)
        bundle.recover(tmp_path)
        assert [path.name for path in tmp_path.iterdir()] == ["bundle"]
        assert not check_manifest(tmp_path / "bundle")
        found.append((tmp_path / "bundle" / "champion.onnx").read_text())
        if found[-1] == "new":
            break
    assert done.returncode == -9 and found[:2] == ["old", "old"] and found[-1] == "new"


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(tmp_path):
    model, inputs = save(one_hot_model(), tmp_path), save_feeds(one_hot_feeds(), tmp_path / "in")
    out, moments, mark = tmp_path / "out", random.Random(0), str(tmp_path)
    run("tune", model, "--inputs", inputs, "--out", out, "--threads", 1, "--trials", 1)
    before = finished(out)
    for kill in range(KILLS):
        # Every third command has no trial left to run, and goes on to publish.
        stage, seconds = [("Running the ref", 3), ("Searching", 3), ("writing the", 4)][kill % 3]
        trials = len(before) + 50 * (kill % 3 != 2)
        with start("resume", out, "--trials", trials, env=os.environ | {MARK: mark}) as process:
            wait_for(process, stage)
            time.sleep(moments.uniform(0, seconds))
            process.kill()
        assert not left_behind(mark)
        after = finished(out)
        assert after[: len(before)] == before
        assert any(not check_manifest(out / name) for name in ("bundle", ".autotune-replaced"))
        before = after
    report = run_json("resume", out, "--trials", len(before) + 1)
    assert (report["verdict"], len(finished(out))) == ("improved", len(before) + 1)
    assert len({trial.result.fingerprint for trial in finished(out)}) == len(before) + 1
    assert autotune.replay(out, validate_only=True).passed
    assert not [path for path in out.iterdir() if path.is_dir() and path.name != "bundle"]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk], check=False)
    if mounted.returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def fill(disk, leaving):
    free = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(free.f_bavail * free.f_frsize - leaving))


@pytest.mark.slow
def test_a_full_disk_blames_no_trial_and_keeps_the_bundle(tmp_path, small_disk):
    model, out = save(one_hot_model(), tmp_path), small_disk / "out"
    run("tune", model, "--out", out, "--threads", 1, "--trials", 1)
    before, champion = finished(out), (out / "bundle" / "manifest.json").read_bytes()
    # Full for the database, for a build, and for the bundle.
    for leaving, trials in ((0, 2), (700_000, 2), (4_000_000, 1)):
        fill(small_disk, leaving)
        message = run("resume", out, "--trials", trials, status=2).stderr.splitlines()[-1]
        assert "is full" in message and "autotune resume" in message
        (small_disk / "filler").unlink()
        assert finished(out) == before
        assert (out / "bundle" / "manifest.json").read_bytes() == champion
        assert not check_manifest(out / "bundle")
    assert run_json("resume", out, "--trials", 2)["trials"]["measured"] == 2


def test_a_worker_that_outgrows_its_memory_costs_one_trial(tmp_path):
    (tmp_path / "own.toml").write_text(
        '[[knob]]\nname = "greedy"\ntype = "bool"\ndefault = false\noption = "enable_profiling"\n'
    )
    (tmp_path / "score.py").write_text(
        "import time\n"
        "def score(session):\n"
        "    if session.get_session_options().enable_profiling:\n"
        "        held = b'x' * 600_000_000\n"
        "        time.sleep(60)\n"
        "    return 1\n"
    )
    model, space = save(plain_mlp(), tmp_path), tmp_path / "own.toml"
    settings = {"out": tmp_path / "out", "threads": 1, "space": ["quantization", space]}
    with pytest.raises(autotune.InputError, match="exceeded the memory limit of 20 MB"):
        autotune.tune(model, **settings, memory_limit="20MB")
    evaluator = f"{tmp_path / 'score.py'}:score"
    (trial,) = autotune.tune(model, **settings, memory_limit="400MB", evaluator=evaluator).history
    assert trial.status == "crashed" and "exceeded the memory limit of 400 MB" in trial.reason
