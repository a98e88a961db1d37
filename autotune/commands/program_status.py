"""Where the studies of a recording stand."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from autotune.apps.plan import Plan
from autotune.apps.tune import program_report
from autotune.commands.status import Status, status
from autotune.report.program import ProgramReport
from autotune.store.address import holds_study


class ProgramStatus(BaseModel):
    """Each model's study, or None where it has not begun, and the report so far."""

    version: Literal[1] = 1
    state: Literal["running", "finished", "interrupted"]
    models: dict[str, Status | None]
    report: ProgramReport


def program_status(folder: Path) -> ProgramStatus:
    """Describe the studies in a folder, whether or not one is running."""
    plan = Plan.read(folder := folder.expanduser())
    models = {n: status(folder / n) if holds_study(folder / n) else None for n in plan.tuned}
    states = {each.state if each else "interrupted" for each in models.values()}
    return ProgramStatus(
        state="running"
        if "running" in states
        else "interrupted"
        if "interrupted" in states
        else "finished",
        models=models,
        report=program_report(plan, folder),
    )
