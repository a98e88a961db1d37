"""`init`, `tune`, `resume`, `status`, `export` and `build`."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options
from autotune.cli.options import flag
from autotune.cli.output import handled, print_json

if TYPE_CHECKING:
    from autotune.report.schema import Report


def init(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="A file, or hf://...")],
    out: Annotated[Path, flag("FILE.toml", "Default: study.toml.")] = Path("study.toml"),
) -> None:
    """Write a commented study file for a model."""
    with handled():
        from autotune.commands.init import write_template
        from autotune.errors import quoted

        write_template(model, out.expanduser())
        print(f"Wrote {out}. Edit it, then run: {quoted(['autotune', 'tune', str(out)])}")


def tune(
    invocation: typer.Context,
    source: options.Source,
    out: options.Out = None,
    ep: options.Ep = None,
    ep_option: options.EpOption = None,
    threads: options.Threads = None,
    runner: options.Runner = None,
    custom_ops: options.CustomOps = None,
    config: options.Config = None,
    freeze_shapes: options.FreezeShapes = None,
    require_offload: options.RequireOffload = None,
    context: options.Context = None,
    inputs: options.Inputs = None,
    dataset: options.Dataset = None,
    batch_size: options.BatchSize = None,
    shape: options.Shape = None,
    distribution: Annotated[
        str | None, flag("normal|uniform", "Of made-up floats. Default: normal.")
    ] = None,
    quality: options.Quality = None,
    measure: options.Measure = None,
    mask: options.Mask = None,
    state: options.State = None,
    evaluator: options.Evaluator = None,
    max_drop: options.MaxDrop = None,
    lower_is_better: options.LowerIsBetter = None,
    objective: options.Objective = None,
    limit: Annotated[
        list[str] | None, flag("NAME=AMOUNT", "A constraint, such as size=25MB or tail=10ms.")
    ] = None,
    criterion: Annotated[
        str | None, flag("NAME", "Combines several timed shapes. Default: sum.")
    ] = None,
    space: options.Space = None,
    set: options.Set = None,
    allow: options.Allow = None,
    exclude: Annotated[list[str] | None, flag("NODE", "Keep a node in float. Repeatable.")] = None,
    load_calibration: Annotated[
        Path | None, flag("FILE.json", "Use saved activation ranges in place of collecting them.")
    ] = None,
    save_calibration: Annotated[
        Path | None, flag("FILE.json", "Write the activation ranges that the study collects.")
    ] = None,
    budget: options.Budget = None,
    trials: options.Trials = None,
    patience: Annotated[int | None, flag("N", "Stop after this many trials with no gain.")] = None,
    goal: Annotated[str | None, flag("X", "Stop at this gain, or this share for offload.")] = None,
    trial_timeout: Annotated[
        str | None, flag("TIME", "When a build, load or run counts as hung. Default: measured.")
    ] = None,
    memory_limit: options.MemoryLimit = None,
    storage: options.Storage = None,
    approve: Annotated[
        bool | None, typer.Option("--approve", help="Show each proposal and wait for an answer.")
    ] = None,
    max_changes: Annotated[
        int | None, flag("N", "Keep proposals within this many knobs of the leader.")
    ] = None,
    warm_start: Annotated[
        list[Path] | None, flag("DIR", "Try the winning knobs of a study or bundle first.")
    ] = None,
    leave_out: options.LeaveOut = None,
    seed: options.Seed = None,
    json: options.Json = False,
) -> None:
    """Search for a faster form of a model, confirm it, and write it to DIR/bundle."""
    with handled():
        from autotune.study.study_file import given_as_absolute, make_spec

        settings = options.settings(invocation)
        spec = make_spec(source, settings)
        started = time.monotonic()  # A download is not the study's doing.

        from autotune.cli.live import shown_progress
        from autotune.study.launch import start

        with shown_progress() as progress:
            report = start(spec, progress, started, given_as_absolute(source, settings))
        _finish(report, json=json)


def resume(
    invocation: typer.Context,
    folder: options.Folder,
    budget: Annotated[str | None, flag("TIME", "Wall time. Default: what `tune` had.")] = None,
    trials: options.Trials = None,
    runner: options.Runner = None,
    custom_ops: options.CustomOps = None,
    leave_out: options.LeaveOut = None,
    memory_limit: options.MemoryLimit = None,
    storage: Annotated[str | None, flag("URL", "The database, with its password or moved.")] = None,
    model: Annotated[Path | None, flag("FILE", "The model, if it was moved.")] = None,
    inputs: Annotated[Path | None, flag("FILE.npz|DIR", "The feeds, if they were moved.")] = None,
    dataset: Annotated[Path | None, flag("FILE.npz", "The samples, if they were moved.")] = None,
    json: options.Json = False,
) -> None:
    """Go on with a study, interrupted or finished, on a new budget."""
    started = time.monotonic()
    with handled():
        from autotune.cli.live import shown_progress
        from autotune.study.launch import resume_study

        with shown_progress() as progress:
            changes = options.settings(invocation, "folder")
            report = resume_study(folder, changes, progress, started)
        _finish(report, json=json)


def status(folder: options.Folder, json: options.Json = False) -> None:
    """Show where a study stands, also while it runs."""
    with handled():
        from autotune.cli.summary import print_status
        from autotune.commands.status import status

        found = status(folder)
        for notice in found.notices:
            print(f"Note: {notice}", file=sys.stderr)
        if json:
            print_json(found)
        else:
            print_status(found, folder)


def export(
    folder: options.Folder,
    trial: Annotated[int, flag("N", "The trial's number, such as a point on the front.")],
    out: Annotated[Path, flag("DIR", "Where its bundle goes.")],
    json: options.Json = False,
) -> None:
    """Check and confirm another trial of a study, and write a bundle of it."""
    with handled():
        from autotune.api import export

        _finish(export(folder, trial, out), json=json)


def build(
    invocation: typer.Context,
    source: options.Source,
    recipe: Annotated[
        Path, flag("FILE.json|BUNDLE", "A recipe. A bundle also gives its settings and feeds.")
    ],
    out: options.Out = None,
    ep: options.Ep = None,
    ep_option: options.EpOption = None,
    threads: options.Threads = None,
    runner: options.Runner = None,
    custom_ops: options.CustomOps = None,
    context: options.Context = None,
    inputs: options.Inputs = None,
    dataset: options.Dataset = None,
    batch_size: options.BatchSize = None,
    shape: options.Shape = None,
    quality: options.Quality = None,
    measure: options.Measure = None,
    mask: options.Mask = None,
    state: options.State = None,
    evaluator: options.Evaluator = None,
    max_drop: options.MaxDrop = None,
    lower_is_better: options.LowerIsBetter = None,
    objective: options.Objective = None,
    leave_out: options.LeaveOut = None,
    json: options.Json = False,
) -> None:
    """Apply a recipe with no search, to its model or a retrained one, and check the result."""
    with handled():
        from autotune.api import build

        _finish(build(source, **options.settings(invocation)), json=json)


def _finish(report: Report, *, json: bool) -> None:
    from autotune.cli.summary import print_report

    assert report.bundle is not None
    if json:
        print_json(report)
    else:
        print_report(report, report.bundle.parent)
    if report.verdict == "failed":
        raise typer.Exit(1)
