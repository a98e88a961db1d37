"""The report and the status of a choice among targets, as a person reads them."""

from __future__ import annotations

from pathlib import Path

from autotune.bundle.contents import BUNDLE, PAGE
from autotune.cli.output import print_table
from autotune.cli.summary import quality_rows, state_text
from autotune.commands.choice_status import ChoiceStatus
from autotune.errors import resume_command
from autotune.report.choice import NOT_TIMED, ChoiceReport
from autotune.space.recipe import Recipe


def print_choice_report(report: ChoiceReport) -> None:
    """Print the verdict, how each target stands, and what to ship."""
    folder = report.folder or Path()
    print(f"\n{report.verdict.upper()}: {report.summary}")
    rows = [(name, str(standing)) for name, standing in report.standings.items()]
    print_table(f"Against the original on {report.baseline}", rows)
    if report.verdict in ("improved", "corrected"):
        own, bundle = report.targets[report.target], folder / report.target / BUNDLE
        knobs = {change.knob: change.value for change in own.changes}
        rows = [("Changes", str(Recipe(knobs)) if knobs else "none: the original, as it is")]
        rows += [*quality_rows(own.quality), *(("Warning", each) for each in own.warnings)]
        rows.append(("Use it", f"{bundle / 'load.py'}: load() returns the tuned session"))
        print_table(f"The champion of {report.target}", rows)
    steps = [("Report", str(folder / PAGE))]
    verdicts = [each.verdict for each in report.targets.values()]
    if "unconfirmed" in verdicts or NOT_TIMED in report.standings.values():
        steps.append(("Go on", resume_command(folder)))
    print_table("Next", steps)


def print_choice_status(status: ChoiceStatus, folder: Path) -> None:
    """Print where each study stands, and the last result."""
    rows: list[tuple[str, str]] = [("State", status.state)]
    rows += [
        (name, state_text(own) if own else "not begun") for name, own in status.targets.items()
    ]
    print_table("", rows + [("Go on", resume_command(folder))] * (status.state == "interrupted"))
    if status.report:
        print_choice_report(status.report)
