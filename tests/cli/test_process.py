"""Closed pipes, signals, and paths that are not UTF-8."""

import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import typer

import autotune
from autotune.cli.output import handled
from autotune.model.census import census
from autotune.model.gather import load_feeds
from autotune.spec import Spec
from tests.support import COMMAND, one_hot_feeds, one_hot_model, save, save_feeds, start, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="POSIX signals, pipes and names")

LATIN = b"caf\xe9".decode(errors="surrogateescape")


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def tune(tmp_path):
    model, inputs = save(one_hot_model(), tmp_path), save_feeds(one_hot_feeds(), tmp_path / "in")
    return ["tune", model, "--inputs", inputs, "--out", tmp_path / "out", "--threads", "1"]


@pytest.mark.parametrize("words", [["--help"], ["kernels", "cache", "path"]])
def test_a_closed_pipe_is_no_error(closed_pipe, words):
    done = subprocess.run(
        [*COMMAND, *words], stdout=closed_pipe, stderr=subprocess.PIPE, check=True
    )
    assert not done.stderr


@pytest.mark.slow
def test_a_study_outlives_its_reader_and_an_ignored_hangup(tune, tmp_path):
    words = ["nohup", *COMMAND, *tune, "--trials", "1", "--space", "flags"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert any(line.startswith(b"Study folder") for line in process.stdout)
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 0
    assert (tmp_path / "out" / "bundle" / "champion.onnx").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_a_signal_leaves_no_file_and_no_process(tune, tmp_path, name):
    with start(*tune, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as process:
        wait_for(process, "Finding the knobs")
        children = psutil.Process(process.pid).children(recursive=True)
        while process.poll() is None and (tmp_path / "out" / ".autotune-scratch").exists():
            process.send_signal(signal.Signals[name])
        assert "autotune resume" in process.stderr.read()
    assert children and not any(child.is_running() for child in children)
    left = {path.name for path in (tmp_path / "out").iterdir() if "lock" not in path.name}
    assert left == {"study.db"}


@pytest.mark.parametrize("where", ["model", "inputs", "out", "working folder", "cache", "study"])
def test_a_path_that_is_not_utf8_is_refused_before_anything_runs(tmp_path, monkeypatch, where):
    (odd := tmp_path / LATIN).mkdir()
    monkeypatch.chdir(odd if where == "working folder" else tmp_path)
    if where == "cache":
        monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(odd))
    settings = {"model": tmp_path / "absent.onnx"}
    if where in Spec.model_fields:
        settings[where] = odd / "x"
    with pytest.raises(autotune.InputError, match=r"caf\\xe9.* is not UTF-8"):
        autotune.resume(odd) if where == "study" else autotune.tune(**settings)
    assert [*tmp_path.rglob("*")] == [odd]


def test_a_feed_may_have_any_name(tmp_path):
    model = save(one_hot_model(8), tmp_path)
    np.savez(tmp_path / f"{LATIN}.npz", **one_hot_feeds(words=8)[0])
    feeds = load_feeds(Spec(model=model, inputs=tmp_path), census(model))
    assert feeds.search[0].name == r"caf\xe9.npz"


def test_a_lack_of_memory_is_a_message(capsys):
    with pytest.raises(typer.Exit) as stop, handled():
        np.empty(1 << 60, np.uint8)
    assert stop.value.exit_code == 2
    assert "ran out of memory (Unable to allocate" in capsys.readouterr().err


@pytest.mark.parametrize("place", ["exec('press()')", "weakref.finalize(set(), press)"])
def test_ctrl_c_inside_generated_code_or_a_finalizer_stops_the_command(place, tmp_path):
    (tmp_path / "command.py").write_text(
        "import signal, time, typer, weakref\n"
        "from autotune.cli import output, process\n"
        "def press():\n"
        "    signal.raise_signal(signal.SIGINT)\n"
        "def command():\n"
        "    with output.handled():\n"
        f"        {place}\n"
        "        for _ in range(600): time.sleep(0.05)\n"
        "process.stop_on_signals()\n"
        "typer.run(command)\n"
    )
    ended = subprocess.run([sys.executable, "-m", "command"], cwd=tmp_path, capture_output=True)
    assert (ended.returncode, ended.stderr.strip()) == (130, b"Interrupted.")
