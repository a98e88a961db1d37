"""What a study's folder has published, for the commands that run several studies."""

from __future__ import annotations

from pathlib import Path

from autotune.bundle.contents import BUNDLE
from autotune.report.schema import Report
from autotune.store.address import holds_study
from autotune.store.store import Store
from autotune.study import state


def published(folder: Path) -> tuple[Report | None, bool]:
    """Give a study's last report, and whether that is its answer."""
    if not holds_study(folder):
        return None, False
    with Store.open(folder, read_only=True) as store:
        report, done = store.get(state.REPORT), state.stage_of(store) == "done"
    if report is None:
        return None, False
    answered = done and report.verdict != "unconfirmed"
    return report.model_copy(update={"bundle": folder / BUNDLE}), answered
