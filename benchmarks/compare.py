"""Run autotune and its peers on the suite, judge them, and write the tables in docs/benchmarks.md.

Usage: python benchmarks/compare.py WORK [NAME ...] [--budget SECONDS] [--patience N] [--jobs N]

WORK gets the models, an environment for each peer, and every result. What is there already is
not done again, so delete a result's folder to repeat it. Tools run without a network, and Linux's
`unshare` sees to that. DistilBERT is exported in Olive's environment, which has torch.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import results
import suite
from judge import LIMITS, Entry, judge

HERE = Path(__file__).resolve().parent
THREADS = (1, 2)
UNSEEN_SEED, UNSEEN_FEEDS = 1, 32
# A tool that has not ended at this multiple of the budget is stopped, and keeps what it has.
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
    "openvino": ["openvino"],
}
STOCK = ("fusion", "dynamic", "careful dynamic", "static", "careful static")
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
    threads: int = 1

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


class Comparison:
    """The layout of the work folder, and the commands that fill it."""

    def __init__(self, work: Path, budget: int, patience: int | None) -> None:
        self._work, self._budget, self._patience = work, budget, patience

    def python(self, peer: str = "") -> list[str]:
        """Give the command of a peer's Python, or of this one, cut off from the network."""
        return ["unshare", "-rn", self._environment(peer) if peer else sys.executable]

    def fetch(self, name: str) -> None:
        """Write a model, its feeds, and other feeds for the judge."""
        models, unseen = self._work / "models", self._work / "unseen"
        if not (models / name / "inputs").exists():
            python = self._environment("olive") if name == "distilbert" else sys.executable
            subprocess.run([python, HERE / "suite.py", models, name], check=True)
        if not (unseen / name).exists():
            suite.write_feeds(name, unseen / name, UNSEEN_SEED, UNSEEN_FEEDS)

    def jobs(self, name: str) -> Iterator[Job]:
        """List every tool's runs on a model."""
        model, out = self._work / "models" / name / "model.onnx", self._work / "results" / name
        given, limit = (model, model.with_name("inputs")), OVERRUN * self._budget
        for recipe in STOCK:
            script = HERE / "peers" / "stock.py"
            yield Job(out / recipe, [*self.python(), script, *given, out / recipe, recipe], limit)
        slim = [*self.python("onnxslim"), "-m", "onnxslim", model, out / "onnxslim" / "model.onnx"]
        yield Job(out / "onnxslim", slim, limit)
        olive = [*self.python("olive"), HERE / "peers" / "olive_search.py", *given, out / "olive"]
        yield Job(out / "olive", [*olive, self._budget], limit)
        for threads in THREADS:
            for quality in LIMITS:
                folder = out / f"{quality} {threads}"
                tune = [*self.python(), "-m", "autotune", "tune", model, "--inputs", given[1]]
                tune += ["--quality", quality, "--threads", threads, "--budget", self._budget]
                tune += ["--patience", self._patience] if self._patience else []
                yield Job(folder, [*tune, "--out", folder, "--leave-out", "model"], None, threads)

    def judged(self, name: str, threads: int) -> dict[str, Any]:
        """Have the judge measure all results for a model in one run, unless it has."""
        out, own = self._work / "results" / name, self.python()
        if not (file := out / f"judged {threads}.json").exists():
            model = self._work / "models" / name / "model.onnx"
            entries = {"openvino": Entry(self.python("openvino"), "openvino", model)}
            for tool in (*STOCK, "onnxslim"):
                entries[tool] = Entry(own, "onnx", out / tool / "model.onnx")
            for quality in LIMITS:
                entries[f"olive {quality}"] = Entry(own, "onnx", out / "olive" / f"{quality}.onnx")
                entries[quality] = Entry(own, "bundle", out / f"{quality} {threads}" / "bundle")
            entries = {tool: entry for tool, entry in entries.items() if entry.path.exists()}
            scores = judge(
                Entry(own, "onnx", model), entries, threads, self._work / "unseen" / name
            )
            rows = {t: vars(s) | facts(entries[t], model) for t, s in scores.items()}
            file.write_text(json.dumps(rows, indent=2))
            print("judged", name, threads, flush=True)
        return dict(json.loads(file.read_text()))

    def _environment(self, peer: str) -> str:
        folder = self._work / "environments" / peer
        if not (folder / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            pip = [folder / "bin" / "python", "-m", "pip", "install", "-q"]
            subprocess.run([*map(str, pip), *ENVIRONMENTS[peer]], check=True)
            (folder / "ready").touch()
        return str(folder / "bin" / "python")


def facts(entry: Entry, model: Path) -> dict[str, Any]:
    """Give a result's size and wall time, and what autotune itself said of it."""
    file = entry.path / "champion.onnx" if entry.kind == "bundle" else entry.path
    found: dict[str, Any] = {"size": file.stat().st_size / model.stat().st_size, "seconds": None}
    if entry.kind != "openvino":
        found["seconds"] = float(entry.path.with_name("seconds").read_text())
    if entry.kind == "bundle":
        report = json.loads((entry.path / "report.json").read_text("utf-8"))
        found |= {"verdict": report["verdict"], "reported": report["speedup"]["estimate"]}
    return found


def main() -> None:
    """Do whatever is not done yet, and write the tables."""
    parser = argparse.ArgumentParser(description="Compare autotune with its peers.")
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(suite.SUITE))
    parser.add_argument("--budget", type=int, default=300, help="seconds, for each search")
    parser.add_argument("--jobs", type=int, default=1, help="one-thread tools that run at once")
    parser.add_argument("--patience", type=int, help="lets autotune end before its budget")
    args = parser.parse_args()
    os.environ.update(QUIET)
    comparison, names = (
        Comparison(args.work.resolve(), args.budget, args.patience),
        args.names or [*suite.SUITE],
    )
    for name in names:
        comparison.fetch(name)
    jobs, judged = [job for name in names for job in comparison.jobs(name)], {}
    for threads in THREADS:
        with ThreadPoolExecutor(max(args.jobs // threads, 1)) as pool:
            list(pool.map(Job.run, [job for job in jobs if job.threads == threads]))
        judged[threads] = {name: comparison.judged(name, threads) for name in names}
    tables = results.tables(judged)
    if args.names:
        print(tables)
    else:
        results.write(HERE.parent / "docs" / "benchmarks.md", tables)


if __name__ == "__main__":
    main()
