"""Real providers and a real sshd. A missing one skips its tests, unless all are demanded."""

import contextlib
import getpass
import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

QNN = {"ep": "qnn", "ep_option": {"soc_model": 60}}
WEBGPU = {"ep": "webgpu"}
_OPENVINO = Path(__file__).parent.parent / ".venv-openvino" / "bin" / "python"
_GPU = Path(__file__).parent.parent / ".venv-gpu" / "bin" / "python"


def need(present, what):
    if not present and os.environ.get("AUTOTUNE_TEST_ALL") == "1":
        pytest.fail(f"{what} is missing")
    if not present:
        pytest.skip(f"{what} is missing: see `make providers` and .ci/system-packages")


def need_target(settings):
    plugin = {"qnn": "onnxruntime_qnn", "webgpu": "onnxruntime_ep_webgpu"}[settings["ep"]]
    need(importlib.util.find_spec(plugin), plugin)
    if settings["ep"] == "webgpu" and sys.platform == "linux":
        need(any(Path("/usr/share/vulkan/icd.d").glob("*.json")), "a Vulkan driver")
    return settings


def without_network():
    """Other makers' packages may have telemetry, so they get no network where that is permitted."""
    apart = ["unshare", "-rn"]
    return apart if shutil.which("unshare") and not subprocess.call([*apart, "true"]) else []


def openvino_runner():
    need(_OPENVINO.exists(), "the OpenVINO environment")
    return shlex.join([*without_network(), str(_OPENVINO)])


def gpu_python():
    """A Python with the real onnxruntime-gpu, and without CUDA's libraries."""
    need(_GPU.exists(), "the onnxruntime-gpu environment")
    return _GPU


@contextlib.contextmanager
def board(folder):
    """Serve ssh on loopback. Yield a runner whose Python cannot import autotune or onnx."""
    sshd = shutil.which("sshd", path="/usr/sbin:/usr/bin")
    need(sshd and shutil.which("ssh"), "OpenSSH")
    for key in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    for module in ("autotune", "onnx", "pydantic"):
        (folder / f"{module}.py").write_text("raise ImportError('not on the board')")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\n"
        f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nPasswordAuthentication no\n"
        f"UsePAM yes\nSetEnv PYTHONPATH={folder} XDG_CACHE_HOME={folder}/cache\n"
    )
    with subprocess.Popen([sshd, "-D", "-E", folder / "log", "-f", folder / "config"]) as server:
        try:
            while server.poll() is None and not _listens(port):
                time.sleep(0.05)
            need(server.poll() is None, f"a working sshd ({(folder / 'log').read_text().strip()})")
            options = ["BatchMode=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
            ssh = ["ssh", "-F", "none", "-p", str(port), "-i", str(folder / "user")]
            ssh += [word for option in (*options, "LogLevel=ERROR") for word in ("-o", option)]
            yield shlex.join([*ssh, f"{getpass.getuser()}@127.0.0.1", sys.executable])
        finally:
            server.terminate()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
