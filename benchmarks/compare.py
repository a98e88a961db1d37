"""Run autotune and its peers on the suite, judge them, and write the tables in docs/benchmarks.md.

Usage: python benchmarks/compare.py WORK [NAME ...] [--tools TOOL ...] [--threads N] [--jobs N]

WORK gets the models, an environment for each peer, and every result. What is there already is
not done again, so delete a result's folder to repeat it. The judge's figures for each model are
added to benchmarks/judged, from which the tables are written. Tools run without a network, and
Linux's `unshare` sees to that.
"""

from __future__ import annotations

import argparse
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx
import results
import suite
from judge import Entry, judge
from tools import PEERS, QUIET, STUDIES, Job, Tools

UNSEEN_SEED, UNSEEN_FEEDS = 1, 32
# TVM needs fixed shapes and a budget of its own for every model, so it runs only when named.
USUAL_TOOLS = [tool for tool in (*STUDIES, *PEERS) if tool != "tvm"]


def fetch(work: Path, name: str) -> None:
    """Write a model, its feeds, and other feeds for the judge."""
    if not (work / "unseen" / name).exists():
        suite.write(name, work / "models")
        suite.write_feeds(name, work / "unseen" / "draft", UNSEEN_SEED, UNSEEN_FEEDS)
        (work / "unseen" / "draft").rename(work / "unseen" / name)


def is_original(entry: Entry, model: Path) -> bool:
    """Tell whether a tool returned the model as it was, whose speed-up is 1 by definition."""
    if entry.kind == "bundle":
        return _report(entry)["verdict"] not in ("improved", "corrected")
    if entry.kind != "onnx":
        return False
    before, after = onnx.load(model).graph, onnx.load(entry.path).graph
    return bool(before.node == after.node and before.initializer == after.initializer)


def facts(entry: Entry) -> dict[str, Any]:
    """Give a result's wall time, and what autotune itself said of it."""
    found: dict[str, Any] = {"seconds": float(entry.path.with_name("seconds").read_text())}
    if entry.kind == "bundle":
        report = _report(entry)
        claimed = (report["speedup"] or {}).get("estimate")
        found |= {"verdict": report["verdict"], "reported": claimed}
    return found


def judge_model(tools: Tools) -> None:
    """Have the judge measure a model's new results in one run."""
    mark = tools.work / "results" / tools.name / f"judged-{tools.threads}"
    judged, ended = json.loads(mark.read_text()) if mark.exists() else {}, tools.finished()
    if not (new := [tool for tool in ended if judged.get(tool) != ended[tool]]):
        return
    entries = tools.entries(new)
    same = {tool for tool, entry in entries.items() if is_original(entry, tools.model)}
    changed = {tool: entry for tool, entry in entries.items() if tool not in same}
    default, feeds = Entry(tools.python(), "onnx", tools.model), tools.work / "unseen" / tools.name
    scores = {tool: vars(s) for tool, s in judge(default, changed, tools.threads, feeds).items()}
    scores |= {tool: {"speedup": 1.0, "error": 0.0} for tool in same}
    rows = {tool: scores[tool] | facts(entries[tool]) for tool in entries if tool in scores}
    results.store(tools.name, tools.threads, new, rows)
    mark.write_text(json.dumps(ended))
    print("judged", tools.name, {tool: round(row["speedup"], 2) for tool, row in rows.items()})


def _report(entry: Entry) -> dict[str, Any]:
    return dict(json.loads((entry.path / "report.json").read_text("utf-8")))


def main() -> None:
    """Do whatever is not done yet, and write the tables."""
    parser = argparse.ArgumentParser(description="Compare autotune with its peers.")
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(suite.SUITE))
    parser.add_argument("--tools", nargs="*", choices=(*STUDIES, *PEERS), default=USUAL_TOOLS)
    parser.add_argument("--threads", type=int, default=1, help="0 leaves the number to each tool")
    parser.add_argument("--budget", type=int, default=300, help="seconds, for each search")
    parser.add_argument("--jobs", type=int, default=1, help="one-thread tools that run at once")
    parser.add_argument("--no-judge", action="store_true", help="for when the machine is busy")
    args = parser.parse_args()
    os.environ.update(QUIET)
    work, names = args.work.resolve(), args.names or [*suite.SUITE]
    for name in names:
        fetch(work, name)
    models = [Tools(work, name, args.threads, args.budget) for name in names]
    jobs = [tools.job(tool) for tools in models for tool in args.tools]
    for alone, workers in ((False, args.jobs), (True, 1)):
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(Job.run, [job for job in jobs if job.alone == alone]))
    if not args.no_judge:
        for tools in models:
            judge_model(tools)
        results.write()


if __name__ == "__main__":
    main()
