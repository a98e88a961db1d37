"""Tune models with native kernels, one at a time, and have the judge measure each result.

Usage: python benchmarks/native.py MODELS UNSEEN WORK [NAME ...] [--quality Q] [--threads N]

MODELS/NAME and UNSEEN/NAME are folders as suite.py writes them, with different seeds. The budget
is the default one. What is in WORK already is not done again.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from compare import QUIET, Comparison, Job, facts
from judge import Entry, judge


def row(name: str, args: argparse.Namespace) -> str:
    """Give one model's line of the table."""
    model, out = args.models.resolve() / name / "model.onnx", args.work.resolve()
    comparison, folder = Comparison(out, 0, None), out / f"{name} {args.quality} {args.threads}"
    tune = [*comparison.python(), "-m", "autotune", "tune", model, "--allow", "native"]
    tune += ["--inputs", model.with_name("inputs"), "--quality", args.quality, "--out", folder]
    Job(folder, [*tune, "--threads", args.threads, "--leave-out", "model"]).run()
    if not (file := folder / "judged.json").exists():
        entries = {
            "autotune": Entry([sys.executable], "bundle", folder / "bundle"),
            "openvino": Entry(comparison.python("openvino"), "openvino", model),
        }
        default, feeds = Entry([sys.executable], "onnx", model), args.unseen / name / "inputs"
        scores = {k: vars(s) for k, s in judge(default, entries, args.threads, feeds).items()}
        file.write_text(json.dumps(scores | facts(entries["autotune"], model)))
    found = json.loads(file.read_text())
    own, peer = found["autotune"], found.get("openvino", {"total": float("nan")})
    cells = [name, *(f"{x:.2f}" for x in (own["total"], found["reported"], peer["total"]))]
    cells += [f"{own['error']:.0e}", f"{found['size']:.0%}", f"{found['seconds']:.0f} s"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    """Print the table, a row as soon as it is known."""
    parser = argparse.ArgumentParser(description="Benchmark native kernels.")
    for folder in ("models", "unseen", "work"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="Default: all in MODELS.")
    parser.add_argument("--quality", default="strict")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    os.environ.update(QUIET)
    print(
        "| Model | Judged | Reported | OpenVINO | Error | Size | Wall time |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for name in args.names or sorted(path.name for path in args.models.iterdir()):
        print(row(name, args), flush=True)


if __name__ == "__main__":
    main()
