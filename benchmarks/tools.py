"""How each tool of the comparison is installed and run, and where it leaves its result."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from judge import LIMITS, Entry

PEER_SCRIPTS = Path(__file__).resolve().parent / "peers"
# A peer that has not ended at this multiple of the budget is stopped, and keeps what it has.
OVERRUN = 1.2
RUNTIME = f"onnxruntime=={metadata.version('onnxruntime')}"
ENVIRONMENTS = {
    "onnxslim": ["onnxslim", RUNTIME],
    "olive": [
        "torch==2.13.0",
        "olive-ai",
        "onnxoptimizer",
        "requests",
        "transformers",
        "onnxscript",
        "pillow",
        RUNTIME,
    ],
    "openvino": ["openvino", "nncf"],
    # TVM 0.27 crashes with later versions of its FFI package.
    "tvm": [
        "apache-tvm==0.27.*",
        "apache-tvm-ffi<0.1.15",
        "onnx",
        "xgboost-cpu",
        "psutil",
        "cloudpickle",
        "tornado",
    ],
}
STOCK = ("fusion", "dynamic", "careful-dynamic", "static", "careful-static")
PEERS = (*STOCK, "onnxslim", "openvino", "nncf", "olive", "tvm")
STUDIES = tuple(f"{kernels}-{quality}" for kernels in ("native", "standard") for quality in LIMITS)
QUIET = dict.fromkeys(
    (
        "ORT_DISABLE_TELEMETRY",
        "OLIVE_DISABLE_TELEMETRY",
        "HF_HUB_DISABLE_TELEMETRY",
        "DO_NOT_TRACK",
    ),
    "1",
) | {"CI": "true"}  # which is how OpenVINO is told


@dataclass(frozen=True)
class Job:
    """One tool's run on one model, whose result goes into a folder."""

    folder: Path
    command: Sequence[object]
    limit: float | None = None
    alone: bool = False

    def run(self) -> None:
        """Run it from an empty cache, and record its wall time."""
        if (self.folder / "seconds").exists():
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        start = time.monotonic()
        with (
            tempfile.TemporaryDirectory() as scratch,
            (self.folder / "log").open("w") as log,
            suppress(subprocess.TimeoutExpired),
        ):
            environment = os.environ | {"AUTOTUNE_CACHE_DIR": scratch, "TMPDIR": scratch}
            words = [*map(str, self.command)]
            subprocess.run(
                words, cwd=scratch, env=environment, stdout=log, stderr=log, timeout=self.limit
            )
        (self.folder / "seconds").write_text(f"{time.monotonic() - start:.1f}")
        print("ran", self.folder, flush=True)


@dataclass(frozen=True)
class Tools:
    """The tools' runs on one model. With `threads` 0, each chooses its own number."""

    work: Path
    name: str
    threads: int
    budget: int

    @property
    def model(self) -> Path:
        """The original."""
        return self.work / "models" / self.name / "model.onnx"

    def python(self, environment: str = "") -> list[str]:
        """Give the command of a peer's Python, or of this one, cut off from the network."""
        return ["unshare", "-rn", self._installed(environment) if environment else sys.executable]

    def job(self, tool: str) -> Job:
        """Give the run that makes a tool's result."""
        out, feeds, limit = (
            self._folder(tool),
            self.model.with_name("inputs"),
            OVERRUN * self.budget,
        )
        given = (self.model, feeds, out)
        if tool in STUDIES:
            kernels, quality = tool.split("-")
            tune = [*self.python(), "-m", "autotune", "tune", self.model, "--inputs", feeds]
            tune += ["--quality", quality, "--budget", self.budget, "--leave-out", "model"]
            tune += ["--allow", "native"] * (kernels == "native")
            tune += ["--threads", self.threads] * bool(self.threads)
            return Job(out, [*tune, "--out", out], alone=self.threads != 1)
        if tool in STOCK:
            return Job(out, [*self.python(), PEER_SCRIPTS / "stock.py", *given, tool], limit)
        if tool == "onnxslim":
            return Job(out, [*self.python(tool), "-m", tool, self.model, out / "model.onnx"], limit)
        if tool in ("openvino", "nncf"):
            script = PEER_SCRIPTS / "openvino_convert.py"
            return Job(out, [*self.python("openvino"), script, *given, tool], limit)
        search = [*self.python(tool), PEER_SCRIPTS / f"{tool}_search.py", *given, self.budget]
        # TVM compiles after its search, and has nothing to keep if it is stopped.
        return Job(out, search, limit if tool == "olive" else None)

    def entries(self, tools: Sequence[str]) -> dict[str, Entry]:
        """List what the judge can load, of these tools' results."""
        found, own = {}, self.python()
        for tool in tools:
            out = self._folder(tool)
            if tool in STUDIES:
                found[tool] = Entry(own, "bundle", out / "bundle")
            elif tool == "olive":
                found |= {f"olive-{q}": Entry(own, "onnx", out / f"{q}.onnx") for q in LIMITS}
            elif tool in ("openvino", "nncf"):
                found[tool] = Entry(self.python("openvino"), "openvino", out / "model.xml")
            elif tool == "tvm":
                found[tool] = Entry(self.python(tool), tool, out / "model.so")
            else:
                found[tool] = Entry(own, "onnx", out / "model.onnx")
        return {tool: entry for tool, entry in found.items() if entry.path.exists()}

    def finished(self) -> dict[str, float]:
        """Tell when each tool that has run ended, with a result or without."""
        files = {tool: self._folder(tool) / "seconds" for tool in (*STUDIES, *PEERS)}
        return {tool: file.stat().st_mtime for tool, file in files.items() if file.exists()}

    def _folder(self, tool: str) -> Path:
        """Give a tool's folder. A peer's model serves every thread count."""
        leaf = f"{tool}-{self.threads}" if tool in STUDIES else tool
        return self.work / "results" / self.name / leaf

    def _installed(self, environment: str) -> str:
        folder = self.work / "environments" / environment
        if not (folder / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            pip = [folder / "bin" / "python", "-m", "pip", "install", "-q"]
            subprocess.run([*map(str, pip), *ENVIRONMENTS[environment]], check=True)
            (folder / "ready").touch()
        return str(folder / "bin" / "python")
