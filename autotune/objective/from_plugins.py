"""The objectives of plugins. Each is also a metric, of the same name."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from autotune.errors import InputError
from autotune.plugins import Measurement, Objective
from autotune.plugins.discovery import parts

if TYPE_CHECKING:
    from autotune.objective.metrics import Footprint


def plugin_presets() -> dict[str, dict[str, Any]]:
    """Describe each one as the files in objectives/ describe ours."""
    fields = ("about", "better", "min_runs", "fresh_pairs")
    return {
        name: {"metric": name} | {field: getattr(part, field) for field in fields}
        for name, (part, _) in parts(Objective).items()
    }


def plugin_figure(metric: str, blocks: Iterable[tuple[float, ...]], side: Footprint) -> float:
    """Give one side's amount, from the seconds of its runs and its footprint."""
    part, package = parts(Objective)[metric]
    seconds = tuple(each for block in blocks for each in block)
    measured = Measurement(seconds, side.size, side.memory, side.startup, side.compile)
    with package.blamed(f"its objective {metric}"):
        if not 0 < (figure := float(part.figure(measured))) < math.inf:
            raise InputError(f"it gave {figure}, and a gain is a ratio of finite amounts above 0")
    return figure


def show_figure(metric: str, amount: float) -> str:
    """Write an amount in the plugin's unit. A stored report may outlive the plugin."""
    found = parts(Objective).get(metric)
    return f"{amount:.3g} {found[0].unit if found else ''}".strip()
