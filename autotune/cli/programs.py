"""`record` and `run`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options
from autotune.cli.options import flag
from autotune.cli.output import duration, print_notes, print_result, print_table
from autotune.errors import AutotuneError, InputError, quoted

if TYPE_CHECKING:
    from autotune.apps.run import Comparison

Program = Annotated[
    list[str],
    typer.Argument(metavar="-- COMMAND ...", help="A Python program that uses onnxruntime."),
]
_PAIRS = 5
_NOT_SEEN = (
    "The program is seen only through PYTHONPATH, so not under python -I, -E or -S, in a "
    "container, or where it calls the runtime from another language or by run_async."
)
_SLOW = (
    "It could not be cut into smaller batches, so it is tuned whole. Give `tune` a "
    "long --budget, or record smaller calls."
)
_NEAR_TIES = "Outputs change within the quality limit, so nearly equal scores can change places."
_OUTPUT = {
    "same": "the same in every run",
    "different": "DIFFERENT with the champions",
    "varies": "not compared: it differs between runs without the champions too",
    "empty": "not compared: the program printed nothing on standard output",
}


def record(
    command: Program,
    out: Annotated[Path, flag("RECORDING", "A new folder. Default: recording.")] = Path(
        "recording"
    ),
) -> None:
    """Run a program unchanged, and keep its models with samples of their inputs."""
    from autotune.apps.record import record
    from autotune.apps.recording import SLOW_CALL
    from autotune.report.wording import count

    recording = record(command, out)
    if not recording.models:
        print_notes(f"Error: No model was run, so nothing is recorded. {_NOT_SEEN}")
        raise typer.Exit(recording.status or InputError.exit_status)
    total = recording.model_seconds
    print_notes(
        f"\nRecorded {duration(total)} in models, of a run of {duration(recording.seconds)}:"
    )
    for name, model in recording.models.items():
        facts = [f"{model.seconds / total:.0%} of that", count(model.calls, "call")]
        kept = "kept as {} feeds in smaller batches" if model.in_parts else "{} kept"
        facts.append(kept.format(model.feeds))
        facts += ["feeds its state back"] * bool(model.sequences)
        facts += [f"cannot be tuned: {model.unusable}"] * bool(model.unusable)
        print_notes(f"  {name}: {', '.join(facts)}")
        if model.slowest_call > SLOW_CALL and not (model.in_parts or model.unusable):
            print_notes(f"    A call takes up to {duration(model.slowest_call)}. {_SLOW}")
    print_notes(
        f"{out} holds your models and your data: samples of what the program gave them.",
        f"Next: {quoted(['autotune', 'tune', str(out), '--out', 'tuned'])}",
    )
    raise typer.Exit(recording.status)


def run(
    folder: options.Folder,
    command: Program,
    compare: Annotated[
        bool, typer.Option("--compare", help="Time it in turns with and without the champions.")
    ] = False,
    pairs: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, help=f"Of runs, for --compare. Default: {_PAIRS}."),
    ] = None,
    json: options.Json = False,
) -> None:
    """Run a program unchanged, with each champion in place of its original."""
    from autotune.apps import run as runs
    from autotune.apps.champions import read_champions

    if not compare and (pairs or json):
        raise InputError("--pairs and --json need --compare. The program's own flags go after --.")
    if not (champions := read_champions(folder)):
        print_notes(f"Note: No model in {folder} was improved, so the program runs as it is.")
    if compare:
        result = runs.compare(command, champions, pairs or _PAIRS, print_notes)
        status, used = (
            AutotuneError.exit_status * (result.output == "different"),
            result.champions_used,
        )
    else:
        done = runs.run_with(command, champions)
        status, used = done.status, runs.champions_used([done])
    if champions and not used:
        print_notes(
            "Note: No champion was used. Unless a reason is given above, the program ran none of "
            f"their originals. {_NOT_SEEN}"
        )
    if compare:
        print_result(result, _print_comparison, json=json)
    raise typer.Exit(status)


def _print_comparison(result: Comparison) -> None:
    rows = [
        (label, f"{duration(times.before)} -> {duration(times.after)}: {times.speedup}")
        for label, times in (("End to end", result.end_to_end), ("In models", result.models))
        if times
    ]
    rows.append(("Output", _OUTPUT[result.output]))
    if result.difference:
        labels = ("Without", "With") if result.output == "different" else ("Once", "Then")
        rows.append(("", f"Lines that differ: {result.differing_lines:,}. The first of them:"))
        rows += zip(labels, map(repr, result.difference), strict=True)
        rows += [("", _NEAR_TIES)] * (result.output == "different")
    rows.append(("Champions", ", ".join(result.champions_used) or "none"))
    print_table(f"{result.pairs} pairs of runs, without and with the champions", rows)
