"""Where the studies of a choice among targets stand."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from autotune.choice.plan import Plan
from autotune.choice.tune import last_report
from autotune.commands.status import Status, status
from autotune.report.choice import ChoiceReport
from autotune.store.address import holds_study
from autotune.study.folder import is_held


class ChoiceStatus(BaseModel):
    """Each target's study, or None where it has not begun, and the report if it is current."""

    version: Literal[1] = 1
    state: Literal["running", "finished", "interrupted"]
    targets: dict[str, Status | None]
    report: ChoiceReport | None


def choice_status(folder: Path) -> ChoiceStatus:
    """Describe the studies in a folder, whether or not one is running."""
    plan, report = Plan.read(folder := folder.expanduser()), last_report(folder)
    targets = {n: status(folder / n) if holds_study(folder / n) else None for n in plan.tuned}
    done = report and all(each and each.state == "finished" for each in targets.values())
    return ChoiceStatus(
        state="running" if is_held(folder) else "finished" if done else "interrupted",
        targets=targets,
        report=report,
    )
