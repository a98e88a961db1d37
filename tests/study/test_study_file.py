"""Study files as people type them, `init`, and models on the hub."""

import hashlib
import re
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from autotune.errors import InputError
from autotune.study.study_file import make_spec
from tests.kinds import free_axes_written_every_way, outside
from tests.nets import plain_mlp
from tests.support import run, run_json

TYPED = """Model = "../mes modèles/m.onnx"
Quality = "Close"
EP = "CPU"
objective = "Latency"
budget = "1h30m"
trial-timeout = "5 min"
memory_limit = "1.5 GiB"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_any_editor(tmp_path, encoding):
    (folder := tmp_path / "mon étude").mkdir()
    (folder / "s.toml").write_text(TYPED, encoding, newline="\r\n")
    spec = make_spec(folder / "s.toml", {})
    assert spec.model == tmp_path / "mes modèles" / "m.onnx"
    assert (spec.quality, spec.ep, spec.objective) == ("close", "cpu", ("latency",))
    assert (spec.budget, spec.trial_timeout, spec.memory_limit) == (5400, 300, 3 << 29)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("treads = 2", "Did you mean 'threads'"),
        ("budget = 90s", 'as in budget = "90s"'),
        ("threads =\u00a01", "no-break"),
        ("approve = True", "lower case"),
        ('inputs = "C:\\Users\\feeds"', "single quotes"),
        ('inputs = "a\\u0000"', "null character"),
        ("batch-size = 1\nbatch_size = 2", "given twice"),
        ("memory_limit = 4", "with its unit"),
        ('storage = ["postgresql://me:hush@db/x"]', r"postgresql://me@db/x"),
        ("seed = " + "9" * 5000, "too many digits"),
        ("a" + ".a" * 300_000 + " = 1", "over 32 levels"),
        ("set = " + "[" * 40 + "]" * 40, "over 32 levels"),
        ("set = " + "[" * 100_000, "over 32 levels"),
        ("#" * 2**20, "over 1 MiB"),
    ],
    ids=lambda text: text[:12],
)
def test_a_mistake_is_named(tmp_path, line, message):
    (tmp_path / "s.toml").write_text(f'model = "m.onnx"\n{line}\n', "utf-8")
    with pytest.raises(InputError, match=message):
        make_spec(tmp_path / "s.toml", {})


def test_init_writes_a_file_whose_every_suggestion_is_valid(tmp_path):
    model, file = free_axes_written_every_way(tmp_path / "mes modèles"), tmp_path / "a" / "s.toml"
    run("init", model, "--out", file)
    written = file.read_text("utf-8")
    assert make_spec(file, {}).model == model
    assert tomllib.loads(written)["model"] == "../mes modèles/model.onnx"
    assert "exists" in run("init", model, "--out", file, status=2).stderr
    assert file.read_text("utf-8") == written

    file.write_text(re.sub(r'(?m)^# (?!dataset)(?=\[|(\w+|".*") = )', "", written), "utf-8")
    spec = make_spec(file, {})
    assert (spec.threads, spec.shape["größe"], spec.set) == (1, (64,), {"toom_cook": False})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve one repository on loopback, as the hub's client expects it."""
    outside(plain_mlp(), tmp_path / "repo" / "onnx", location="model.onnx_data")
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = tmp_path / "repo" / self.path.removeprefix("/me/net/resolve/main/").lstrip("/")
            data = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if data else 404)
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("Content-Length", str(len(data)))
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            if not data:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return data

        def do_GET(self):
            fetched.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        for name in ("OFFLINE", "DOWNLOAD_TIMEOUT", "ETAG_TIMEOUT"):
            monkeypatch.delenv(f"HF_HUB_{name}", raising=False)
        yield fetched
        server.shutdown()


def test_a_model_comes_from_the_hub_once_with_its_weights(hub, tmp_path):
    address = "hf://me/net/onnx/model.onnx"
    run("init", address, "--out", tmp_path / "s.toml")
    assert f'model = "{address}"' in (tmp_path / "s.toml").read_text()
    found = run_json("inspect", tmp_path / "s.toml", "--space", "flags")
    assert not found["problem"] and found["size"] > 2 * 4 * 128 * 128
    assert [name for name in hub if "onnx" in name] == ["model.onnx", "model.onnx_data"]
    assert "no such file" in run("init", "hf://me/net/other.onnx", status=2).stderr
    assert "tune hf://me/net --samples" in run("tune", "hf://me/net", status=2).stderr
