"""`autotune dashboard`, beside a study that runs."""

import http.client
import importlib.util
import json
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

import autotune
from autotune.commands import dashboard
from autotune.errors import InputError
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.store.records import Result
from autotune.store.store import Store
from autotune.study.state import REPLAYED
from tests.browser import chromium
from tests.providers import need
from tests.support import COMMAND, one_hot_feeds, one_hot_model, save, save_feeds

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

CATALOG = """
[[knob]]
name = "level"
type = "choice"
default = "usual"
values = ["refused", "none"]
first = "refused"
option = "graph_optimization_level"
writes = { refused = "NO_SUCH", none = "ORT_DISABLE_ALL" }
"""


@contextmanager
def started(*words):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *map(str, words)], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def served(folder):
    need(importlib.util.find_spec("optuna_dashboard"), "the dashboard extra")
    with started("dashboard", folder, "--port", 0, "--no-browser") as process:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), process.stderr.read()
        assert psutil.Process(process.pid).nice() == 19
        yield url
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 0
        assert "Traceback" not in process.stderr.read()


def ask(url, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode(), reply.headers


@pytest.fixture
def folder(tmp_path):
    Store.create(tmp_path, Spec(model=tmp_path / "model.onnx"))
    with Store.open(tmp_path) as store:
        claim = store.claim(Recipe({"fuse": True}), "queued", {}, {})
        store.finish(claim, Result("rejected", "=1+1 is wrong"))
        store.claim(Recipe(), "tpe", {}, {})
    (tmp_path / ".study.db-lock").unlink(missing_ok=True)
    return tmp_path


@pytest.mark.slow
def test_a_browser_watches_a_study_to_its_end(tmp_path):
    model, inputs = save(one_hot_model(), tmp_path), save_feeds(one_hot_feeds(), tmp_path / "in")
    catalog, out = tmp_path / "own.toml", tmp_path / "out"
    catalog.write_text(CATALOG)
    words = ["--inputs", inputs, "--out", out, "--threads", 1, "--space", "quantization"]
    # --approve holds the study before its second trial, until the page has shown the first.
    with (
        chromium() as browser,
        started("tune", model, *words, "--space", catalog, "--approve") as study,
    ):
        print("y", file=study.stdin, flush=True)
        assert any("NO_SUCH" in line for line in study.stderr)
        with served(out) as url:
            page, requests = browser.new_page(), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(f"{url}/trials?numbers=0")
            page.get_by_text("NO_SUCH").first.wait_for()
            page.get_by_text("recipe-0.json").wait_for()
            with page.expect_download() as download:
                page.get_by_label("download artifact").click()
            assert json.loads(download.value.path().read_text())["knobs"] == {"level": "refused"}
            assert "fingerprint" not in page.inner_text("body") and study.poll() is None

            _, progress = study.communicate("a\n", timeout=120)
            assert study.returncode == 0, progress
            page.goto(f"{url}/trials?numbers=1")
            page.get_by_text("level=none").wait_for()
            assert {urlsplit(each).hostname for each in requests} == {"127.0.0.1"}
    assert list(autotune.trials(out)["status"]) == ["rejected", "measured"]
    assert not list(out.glob("study.db-*"))


def test_it_only_reads_and_only_for_this_machine(folder):
    before = (folder / "study.db").read_bytes()
    with served(folder) as url:
        (study,) = json.loads(ask(url, "/api/studies")[1])["study_summaries"]
        assert [each["key"] for each in study["user_attrs"]] == ["model", "target", "values"]
        for method, path in [
            ("DELETE", "/api/studies/1"),
            ("POST", "/api/studies/1/rename"),
            ("POST", "/api/trials/2/tell"),
            ("PUT", "/api/studies/1/note"),
        ]:
            status, body, _ = ask(url, path, method)
            assert status == 403 and "read-only" in body
        assert ask(url, "/api/studies", Host="elsewhere.invalid")[0] == 403
        status, body, headers = ask(url, "/artifacts/1/1/1")
        assert json.loads(body)["knobs"] == {"fuse": True}
        assert "Access-Control-Allow-Origin" not in headers
        assert ",'=1+1 is wrong" in ask(url, "/csv/1")[1]
    assert [path.name for path in folder.iterdir()] == ["study.db"]
    assert (folder / "study.db").read_bytes() == before


def test_the_database_itself_refuses_a_reader_that_writes(folder):
    with (
        Store.open(folder, read_only=True) as store,
        pytest.raises(InputError, match="readonly"),
    ):
        store.put(REPLAYED, "changed")


@pytest.fixture
def in_process(monkeypatch):
    """Keep the test run's own priority."""
    monkeypatch.setattr(dashboard, "_lower_priority", lambda: None)


def test_a_busy_port_is_left_unless_it_was_asked_for(folder, monkeypatch, in_process):
    need(importlib.util.find_spec("optuna_dashboard"), "the dashboard extra")

    def stop(url):
        raise KeyboardInterrupt(url)

    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        monkeypatch.setattr(dashboard, "DEFAULT_PORT", port)
        with pytest.raises(KeyboardInterrupt) as stopped:
            dashboard.serve(folder, None, stop)
        assert urlsplit(str(stopped.value)).port != port
        with pytest.raises(autotune.InputError, match=f"port {port}.*--port"):
            dashboard.serve(folder, port, stop)


def test_a_missing_extra_or_study_is_explained(folder, monkeypatch, in_process):
    with pytest.raises(autotune.InputError, match=r"holds no study\.db"):
        dashboard.serve(folder / "other", 0, print)
    monkeypatch.setitem(sys.modules, "optuna_dashboard", None)
    with pytest.raises(autotune.InputError, match=r"pip install .*\[dashboard\]"):
        dashboard.serve(folder, 0, print)
