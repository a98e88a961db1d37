"""`trials` and `dashboard`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options
from autotune.cli.options import flag
from autotune.cli.output import print_json, print_notes, print_table

if TYPE_CHECKING:
    from autotune.commands.trials import Table
    from autotune.report.schema import TrialRow

_LATEST = 20
_BEST = 5
_TEXT = 90


def trials(
    folder: options.Folder,
    csv: Annotated[Path | None, flag("FILE", "Write every trial for a spreadsheet.")] = None,
    json: options.Json = False,
) -> None:
    """List a study's trials, also while it runs, or export them."""
    from autotune.commands.trials import read_table, write_csv

    table = read_table(folder)
    if csv:
        write_csv(table, csv)
        print_notes(f"Wrote {csv}, with a row for each trial ({len(table.rows)}).")
    if json:
        print_json(table)
    elif not csv:
        _print_trials(table)


def dashboard(
    folder: options.Folder,
    port: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=65535, help="Default: 8080, or else a free one."),
    ] = None,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the address.")
    ] = False,
) -> None:
    """Watch a study in optuna-dashboard, read-only."""

    def ready(url: str) -> None:
        print(url, flush=True)
        print_notes("The dashboard is read-only. Ctrl-C ends it.")
        if not no_browser:
            import threading
            import webbrowser

            # A browser in the terminal would not return until it had been served.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    with suppress(KeyboardInterrupt):
        from autotune.commands.dashboard import serve

        serve(folder, port, ready)


def _print_trials(table: Table) -> None:
    if not table.rows:
        print("No trials yet.")
        return
    shown = table.excerpt(best=_BEST, latest=_LATEST)
    header = ("trial", "status", *table.objectives, "error", "reason, or else knobs")
    best = table.best
    print_table("", (_cells(row, table, best) for row in shown), header)
    print("\nThese are the search's own gains over the baseline, not the result.")
    if best and len(shown) > 1:
        print(f"+ and - show how a trial differs from #{best.trial}.")
    if len(shown) < len(table.rows):
        print(f"Shown: the best and the latest of {len(table.rows)}. --csv and --json have all.")


def _cells(row: TrialRow, table: Table, best: TrialRow | None) -> list[str]:
    from autotune.space.recipe import Recipe
    from autotune.targets.placement import percent

    figures = {name: f"{gain:.2f}x" for name, gain in row.gains.items()}
    figures["offload"] = "" if row.offload is None else percent(row.offload)
    own = Recipe(row.knobs)
    text = row.reason or (own.against(Recipe(best.knobs)) if best and row != best else str(own))
    return [
        f"#{row.trial}",
        row.status,
        *(figures.get(name, "") for name in table.objectives),
        "" if row.error is None else f"{row.error:.1e}",
        text if len(text) <= _TEXT else f"{text[: _TEXT - 3]}...",
    ]
