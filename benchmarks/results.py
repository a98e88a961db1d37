"""The judge's stored figures, and the tables and chart made of them for docs/benchmarks.md."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from judge import LIMITS
from tools import STUDIES

JUDGED = Path(__file__).resolve().parent / "judged"
PAGE = JUDGED.parents[1] / "docs" / "benchmarks.md"
_PEERS = {
    "openvino": "OpenVINO",
    "nncf": "NNCF int8",
    "fusion": "Fusion",
    "onnxslim": "onnxslim",
    "dynamic": "Dynamic int8",
    "careful-dynamic": "Careful dynamic int8",
    "static": "Static int8",
    "careful-static": "Careful static int8",
    "olive-strict": "Olive strict",
    "olive-close": "Olive close",
    "tvm": "TVM",
}
_GENERATED = re.compile(r"(<!-- compare.py -->\n).*(<!-- end -->)", re.DOTALL)
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Judged:
    """The `tools` that have run on a model, and the judge's row for each result."""

    model: str
    threads: int
    processor: str
    tools: Sequence[str]
    rows: Mapping[str, Row]

    def usable(self, tool: str, quality: str) -> float:
        """Give a tool's speed-up. A result beyond the limit leaves the user the default session."""
        row = self.rows.get(tool)
        return row["speedup"] if row and row["error"] <= LIMITS[quality] else 1.0

    def best_peer(self, quality: str) -> tuple[float, str]:
        """Give the fastest peer within a limit, of which the default session is always one."""
        peers = [(self.usable(tool, quality), name) for tool, name in _PEERS.items()]
        return max([(1.0, "Default session"), *peers], key=lambda peer: peer[0])


def store(model: str, threads: int, tools: Sequence[str], rows: Mapping[str, Row]) -> None:
    """Keep these tools' figures, beside other tools' from the same kind of processor."""
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    vnni = "VNNI" if "vnni" in info.get("flags", "") else "no VNNI"
    processor = f"{info.get('model name')} (family {info.get('cpu family')}, {vnni})"
    for old in stored():
        if (old.model, old.threads, old.processor) == (model, threads, processor):
            kept = {tool: row for tool, row in old.rows.items() if not _made_by(tool, tools)}
            tools, rows = sorted({*old.tools, *tools}), {**kept, **rows}
    folder = JUDGED / "-".join(re.findall(r"[a-z0-9]+", processor.lower()))
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(vars(Judged(model, threads, processor, tools, rows)), indent=1)
    (folder / f"{model}-{threads}.json").write_text(text + "\n")


def stored() -> list[Judged]:
    """Read every model's figures, from every kind of processor."""
    return [Judged(**json.loads(file.read_text())) for file in sorted(JUDGED.glob("*/*.json"))]


def tables(judged: Sequence[Judged]) -> str:
    """Write one processor's table for each kind of study that has run, and the peers' figures."""
    parts = [f"### {judged[0].processor}"]
    for threads in sorted({each.threads for each in judged}, key=lambda n: (n == 0, n)):
        models = [each for each in judged if each.threads == threads]
        on = {0: "threads left free", 1: "one thread"}.get(threads, f"{threads} threads")
        for study in STUDIES:
            if ran := [each for each in models if study in each.tools]:
                kernels, quality = study.split("-")
                parts += [f"#### {kernels.capitalize()} kernels, `{quality}`, {on}"]
                parts += [_study_table(ran, study, quality)]
        parts += [f"#### The peers, {on}", _peer_table(models)]
    return "\n\n".join(parts) + "\n\n"


def write() -> None:
    """Replace the generated part of the page, and chart the processor with the most models."""
    groups = [list(group) for _, group in groupby(stored(), lambda each: each.processor)]
    charted = {
        group[0].processor: [m for m in group if m.threads == 1 and STUDIES[0] in m.tools]
        for group in groups
    }
    groups.sort(key=lambda g: (len(charted[g[0].processor]), g[0].processor), reverse=True)
    text = "".join(map(tables, groups))
    PAGE.write_text(_GENERATED.sub(lambda m: m[1] + text + m[2], PAGE.read_text("utf-8")), "utf-8")
    _draw(charted[groups[0][0].processor])


def _made_by(result: str, tools: Sequence[str]) -> bool:
    """Tell whether a result is one of these tools'. Olive has one for each limit."""
    return result in tools or result.split("-")[0] in tools


def _study_table(models: Sequence[Judged], study: str, quality: str) -> str:
    rows, figures = [], []
    for each in models:
        own, (peer, name) = each.usable(study, quality), each.best_peer(quality)
        figures.append((own, peer, own / peer))
        row = each.rows.get(study)
        cells = ["no result", "", ""]
        if row:
            claim = f"{row['reported']:.2f}" if row["verdict"] == "improved" else row["verdict"]
            cells = [claim, f"{row['error']:.1e}", f"{row['seconds']:.0f}"]
        rows.append([each.model, f"{own:.2f}", *cells, name, f"{peer:.2f}", f"{own / peer:.2f}"])
    means = [f"**{geometric_mean(column):.2f}**" for column in zip(*figures, strict=True)]
    rows.append(["Geometric mean", means[0], "", "", "", "", *means[1:]])
    header = ["Model", "Speed-up", "Claimed", "Error", "Seconds"]
    return _table([*header, "Best peer", "Its speed-up", "Lead"], rows)


def _peer_table(models: Sequence[Judged]) -> str:
    def cell(each: Judged, tool: str) -> str:
        if (row := each.rows.get(tool)) is None:
            return "fails" if _made_by(tool, each.tools) else ""
        broken = sum(row["error"] > limit for limit in LIMITS.values())
        return f"{row['speedup']:.2f}{'†' * broken}"

    peers = [tool for tool in _PEERS if any(cell(each, tool) for each in models)]
    rows = ([each.model, *(cell(each, tool) for tool in peers)] for each in models)
    return _table(["Model", *(_PEERS[tool] for tool in peers)], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _draw(models: Sequence[Judged]) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "autotune", "font.size": 9})
    models = sorted(models, key=lambda each: each.usable(STUDIES[0], "strict"))
    figure = Figure(figsize=(7, 1 + 0.32 * len(models)), layout="constrained")
    axes = figure.subplots()
    for offset, label, color, speeds in (
        (
            0.2,
            "autotune, native kernels",
            "#1f66d0",
            [m.usable(STUDIES[0], "strict") for m in models],
        ),
        (-0.2, "best peer", "#8d98a7", [m.best_peer("strict")[0] for m in models]),
    ):
        places = [index + offset for index in range(len(models))]
        axes.bar_label(axes.barh(places, speeds, 0.4, label=label, color=color), fmt=" %.2f")
    axes.set_title(models[0].processor, loc="left")
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(models)), [each.model for each in models])
    axes.set_xlabel("Speed-up over a default ONNX Runtime session, one thread, error within 0.1%")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
