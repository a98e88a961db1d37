"""From the judge's figures to the tables of docs/benchmarks.md."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from judge import LIMITS

Row = Mapping[str, Any]
# By model, then by contender.
Judged = Mapping[str, Mapping[str, Row]]
_NAMES = {
    "strict": "**autotune** `strict`",
    "close": "**autotune** `close`",
    "fusion": "Transformer fusion",
    "dynamic": "Dynamic int8",
    "careful dynamic": "Dynamic int8, careful",
    "static": "Static int8",
    "careful static": "Static int8, careful",
    "onnxslim": "onnxslim",
    "olive strict": "Olive `strict`",
    "olive close": "Olive `close`",
    "openvino": "OpenVINO",
}
_GENERATED = re.compile(r"(<!-- compare.py -->\n).*(<!-- end -->)", re.DOTALL)


def tables(judged: Mapping[int, Judged]) -> str:
    """Write the summary, and then every contender's figures for each thread count."""
    parts = [_summary(judged)]
    for threads, models in judged.items():
        rows = [
            [name, *(_cell(m.get(tool)) for m in models.values())] for tool, name in _NAMES.items()
        ]
        title = f"### Every result, {threads} thread{'s' * (threads > 1)}"
        parts += [title, _table(["", *models], rows)]
    return "\n\n".join(parts) + "\n"


def write(page: Path, text: str) -> None:
    """Replace the generated part of a page."""
    page.write_text(_GENERATED.sub(lambda m: m[1] + text + m[2], page.read_text("utf-8")), "utf-8")


def _summary(judged: Mapping[int, Judged]) -> str:
    settings = [(quality, threads) for threads in judged for quality in LIMITS]
    columns = [list(_column(judged[threads], quality)) for quality, threads in settings]
    names = [*next(iter(judged.values())), "Geometric mean"]
    header = ["", *(f"`{q}`, {n} thread{'s' * (n > 1)}" for q, n in settings)]
    return _table(header, [*zip(names, *columns, strict=True)])


def _column(models: Judged, quality: str) -> Iterator[str]:
    """Give the lead over the best peer within the limit. The default session is always one."""
    leads, limit = [], LIMITS[quality]
    for rows in models.values():
        peers = {
            _NAMES[t]: r["speedup"]
            for t, r in rows.items()
            if t not in LIMITS and r["error"] <= limit
        }
        speed, peer = max((speed, name) for name, speed in (peers | {"default": 1.0}).items())
        own = rows.get(quality)
        # A result that breaks the limit cannot be used, which leaves the default session.
        right = own["speedup"] if own and own["error"] <= limit else None
        leads.append((right or 1) / speed)
        shown = f"{right:.2f}" if right else "wrong"
        yield f"**{leads[-1]:.2f}** ({shown} / {speed:.2f} {peer.split(' `')[0].split(',')[0]})"
    yield f"**{geometric_mean(leads):.2f}**"


def _cell(row: Row | None) -> str:
    if row is None:
        return "none"
    speed = f"{row['speedup']:.2f}x"
    if "verdict" in row:
        speed += (
            f" ({row['reported']:.2f})" if row["verdict"] == "improved" else f" ({row['verdict']})"
        )
    seconds = "" if row["seconds"] is None else f", {row['seconds']:.0f} s"
    return f"{speed}<br>{row['error']:.1g}, {row['size']:.0%}{seconds}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
