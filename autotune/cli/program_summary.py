"""The report and the status of a recording's studies, as a person reads them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from autotune.bundle.contents import PAGE
from autotune.cli.output import print_table
from autotune.cli.summary import amount_rows, quality_rows, state_text
from autotune.commands.program_status import ProgramStatus
from autotune.errors import quoted, resume_command
from autotune.objective.metrics import by_step
from autotune.report.program import ProgramReport
from autotune.report.schema import Report
from autotune.report.wording import has_own_champion


def print_program_report(report: ProgramReport, folder: Path) -> None:
    """Print the verdict of the whole, then each model's."""
    print(f"\n{report.verdict.upper()}: {report.summary}")
    for name, share in report.shares.items():
        own = report.models.get(name)
        rows = _model_rows(own) if own else [("Not tuned", report.skipped[name])]
        print_table(f"{name}, {share:.0%} of the time in models", rows)
    steps = [("Report", str(folder / PAGE))] * (folder / PAGE).exists()
    if any(each.changes for each in report.models.values()):
        run = quoted(["autotune", "run", str(folder)])
        steps += [("Check it", f"{run} --compare -- COMMAND"), ("Use it", f"{run} -- COMMAND")]
    if "unconfirmed" in (report.verdict, *(each.verdict for each in report.models.values())):
        steps.append(("Go on", resume_command(folder)))
    print_table("Next", steps)


def print_program_status(status: ProgramStatus, folder: Path) -> None:
    """Print where each study stands, and the results so far."""
    rows: list[tuple[str, str]] = [("State", status.state)]
    rows += [(name, state_text(own) if own else "not begun") for name, own in status.models.items()]
    print_table("", rows + [("Go on", resume_command(folder))] * (status.state == "interrupted"))
    if status.report.models:
        print_program_report(status.report, folder)


def _model_rows(report: Report) -> Iterator[tuple[str, str]]:
    yield report.verdict.capitalize(), report.summary
    if has_own_champion(report):
        strata = report.confirmation.amounts.get("latency", ()) if report.confirmation else ()
        rows = [*amount_rows("latency", strata, report.criterion)]
        yield from rows if by_step(strata) else rows[:1]
        yield from (row for row in quality_rows(report.quality) if row[0] != "Not checked")
    else:
        yield from (("Try", advice) for advice in report.advice[:1])
    yield from (("Warning", warning) for warning in report.warnings)
