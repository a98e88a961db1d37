import io
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest

from autotune.measure.child import Crashed, RequestFailed, Stalled, Unanswered
from autotune.measure.client import WorkerClient
from autotune.measure.clock import Clock, OutOfTime
from autotune.measure.protocol import read_message, write_message
from autotune.model.facts import ModelFile
from autotune.model.feeds import Feed
from autotune.targets.target import Target
from tests.nets import INT64, Net, tensor
from tests.support import save

PLAN = Target.named("cpu", {}, 1).plan().data()


def counting_model():
    """Counts to `n` inside the runtime, which for a large `n` is a real hang."""
    body = Net("body_")
    body.op("Identity", "go", out="again")
    body.op("Add", "sum", "i", out="more")
    ports = [tensor("i", [], INT64), tensor("go", [], 9), tensor("sum", [], INT64)]
    loop = body.graph(ports, [tensor("again", [], 9), tensor("more", [], INT64)])
    net = Net()
    net.op("Loop", "n", net.const(True, bool), net.const(0, np.int64), out="y", body=loop)
    return net.model([tensor("n", [], INT64)], [tensor("y", [], INT64)])


def count_to(n):
    return Feed("count", {"n": np.array(n)})


@pytest.fixture
def model(tmp_path):
    return ModelFile.read(save(counting_model(), tmp_path))


def test_an_error_leaves_the_worker_usable(tmp_path, model):
    with WorkerClient(tmp_path, Clock(), 60) as worker:
        with pytest.raises(RequestFailed, match="NoSuchProvider is not part"):
            worker.open(model, PLAN | {"provider": "NoSuchProvider"})
        worker.open(model, PLAN)
        assert worker.run(count_to(5))["y"] == 10
        worker.keep(0, count_to(5))
        assert len(worker.block(0, runs=3, warm_up=1)) == 3


def test_a_hang_ends_at_the_time_limit(tmp_path, model):
    with WorkerClient(tmp_path, Clock(), 2) as worker:
        worker.open(model, PLAN)
        with pytest.raises(Crashed, match="no answer within 2 s"):
            worker.run(count_to(2**60))
        assert not worker.alive


def test_a_deadline_is_not_the_workers_fault(tmp_path, model):
    clock = Clock()
    with WorkerClient(tmp_path, clock, 60) as worker:
        worker.open(model, PLAN)
        with pytest.raises(OutOfTime), clock.within(0.2):
            worker.run(count_to(2**60))


def test_a_deadline_names_a_step_that_may_have_hung(tmp_path, model, monkeypatch):
    monkeypatch.setattr("autotune.measure.child._LONG_WAIT", 0)
    clock = Clock()
    with WorkerClient(tmp_path, clock, 60) as worker:
        worker.open(model, PLAN)
        with pytest.raises(Unanswered, match="the worker had been at 'run'"), clock.within(1):
            worker.run(count_to(2**60))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
@pytest.mark.parametrize("recovers", [True, False])
def test_a_stalled_load_is_begun_once_more(tmp_path, model, monkeypatch, recovers):
    monkeypatch.setattr("autotune.measure.client._IDLE_LOAD", 0.2)
    os.mkfifo(blocking := tmp_path / "blocking.onnx")
    with WorkerClient(tmp_path, Clock(), 60) as worker:
        restart = worker.restart

        def restarted():
            if recovers:
                model.path.replace(blocking)
            else:
                worker.limit = 1
            restart()

        worker.restart = restarted
        if recovers:
            worker.open(replace(model, path=blocking), PLAN)
            assert worker.run(count_to(5))["y"] == 10
        else:
            with pytest.raises(Crashed, match="no answer within 1 s"):
                worker.open(replace(model, path=blocking), PLAN)


def test_a_worker_that_computes_has_not_stalled(tmp_path, model):
    with WorkerClient(tmp_path, Clock(), 2) as worker:
        worker.open(model, PLAN)
        with pytest.raises(Crashed) as ended:
            worker._send({"do": "run"}, count_to(2**60).arrays, idle=0.7)
        assert not isinstance(ended.value, Stalled)


def test_only_keys_of_the_runtime_are_known(tmp_path):
    with WorkerClient(tmp_path, Clock(), 60) as worker:
        keys = ["session.disable_prepacking", "session.disable_prepack", "session.go_faster"]
        assert worker.known_keys(keys) == ("session.disable_prepacking",)


def test_a_busy_worker_ends_with_its_killed_parent(tmp_path, model):
    script = f"""
import os, threading
from pathlib import Path
from tests.measure.test_child import *
worker = WorkerClient(Path({str(tmp_path)!r}), Clock(), 600)
worker.open(ModelFile.read(Path({str(model.path)!r})), PLAN)
threading.Timer(0.3, lambda: print(flush=True)).start()
worker.run(count_to(2**60))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    _, alive = psutil.wait_procs([worker], timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end it")
def test_a_worker_that_holds_the_interpreters_lock_ends_with_its_parent_too(tmp_path, model):
    (tmp_path / "hang.py").write_text(
        "import ctypes, pathlib\n"
        "def score(session):\n"
        "    pathlib.Path('hanging').touch()\n"
        "    ctypes.PyDLL(None).sleep(600)\n"
    )
    script = f"""
from pathlib import Path
from tests.measure.test_child import *
here = Path({str(tmp_path)!r})
WorkerClient(here, Clock(), 600).evaluate(here / "hang.py", "score", here)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        while not (tmp_path / "hanging").exists():
            assert parent.poll() is None
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    _, alive = psutil.wait_procs([worker], timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_a_message_carries_every_kind_of_array():
    arrays = {
        "scalar": np.array(3),
        "empty": np.zeros((0, 2), np.float16),
        "strided": np.arange(6.0).reshape(2, 3).T,
        "text": np.array(["", "größe"]),
        "flags": np.array([True, False]),
    }
    write_message(stream := io.BytesIO(), {"do": "run"}, arrays)
    header, read = read_message(io.BytesIO(stream.getvalue()))
    assert header == {"do": "run"}
    np.testing.assert_equal(read, arrays)
    assert [(a.dtype, a.shape) for a in read.values()] == [
        (a.dtype, a.shape) for a in arrays.values()
    ]
