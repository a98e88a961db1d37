"""`init`, `tune`, `resume`, `worker`, `status`, `export` and `build`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options
from autotune.cli.options import flag
from autotune.cli.output import print_notes, print_result
from autotune.errors import InputError, quoted
from autotune.settings import BUILD_SETTINGS, FEEDS, QUALITY, TARGET

if TYPE_CHECKING:
    from autotune.api import AnyReport


def init(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="A file, or hf://...")],
    out: Annotated[Path, flag("FILE.toml", "Default: study.toml.")] = Path("study.toml"),
) -> None:
    """Write a commented study file for a model."""
    from autotune.commands.init import write_template

    write_template(model, out.expanduser())
    print(f"Wrote {out}. Edit it, then run: {quoted(['autotune', 'tune', str(out)])}")


@options.takes(
    *("out", *TARGET, "config", "freeze_shapes", "require_offload", "context"),
    *(*FEEDS, "distribution", *QUALITY, "objective", "limit", "criterion"),
    *("space", "set", "allow", "exclude", "load_calibration", "save_calibration"),
    *("budget", "quick", "trials", "patience", "goal", "trial_timeout", "memory_limit", "storage"),
    *("approve", "max_changes", "sampler", "warm_start", "leave_out", "seed"),
    *("samples", "task", "trust_remote_code"),
    repeats=["ep"],
    ep="The target. Repeat it, or give auto, to find the fastest. Default: cpu.",
)
def tune(source: options.Source, settings: options.Given, json: options.Json = False) -> None:
    """Search for a faster form of a model, or of a recording's models, and confirm it."""
    from autotune.apps.recording import is_recording

    if is_recording(source):
        from autotune.apps.tune import tune_recording
        from autotune.cli.live import shown_progress

        with shown_progress() as progress:
            whole = tune_recording(source, settings, progress)
        _finish(whole, json=json)
        return
    from autotune.study.study_file import given_as_absolute, make_spec

    spec = make_spec(source, settings, print_notes, new_study=True)
    started = time.monotonic()  # A download is not the study's doing.

    from autotune.choice.tune import tune_targets
    from autotune.cli.live import shown_progress
    from autotune.study.launch import start
    from autotune.targets.profile import is_several

    begin = tune_targets if is_several(spec.ep) else start
    with shown_progress() as progress:
        report = begin(spec, progress, started, given_as_absolute(source, settings))
    _finish(report, json=json)


@options.takes(
    *("budget", "trials", "runner", "ep_library", "custom_ops", "leave_out", "memory_limit"),
    *("storage", "model", "inputs", "dataset", "sampler"),
    budget="Wall time. Default: what `tune` had.",
    storage="The database, with its password or moved.",
    model="The model, if it was moved.",
    inputs="The feeds, if they were moved.",
    dataset="The samples, if they were moved.",
)
def resume(folder: options.Folder, settings: options.Given, json: options.Json = False) -> None:
    """Continue a study, interrupted or finished, on a new budget."""
    started = time.monotonic()
    from autotune.api import resume_any
    from autotune.cli.live import shown_progress

    with shown_progress() as progress:
        report = resume_any(folder, settings, progress, started)
    _finish(report, json=json)


@options.takes(
    *("model", "inputs", "dataset", "evaluator", "custom_ops", "load_calibration", "runner"),
    "ep_library",
    model="The model. Default: where `tune` had it.",
    inputs="The feeds, likewise.",
    load_calibration="The saved ranges, likewise.",
)
def worker(
    *,
    folder: Annotated[
        str | None, typer.Argument(metavar="[DIR]", help="The study's folder, if it is here.")
    ] = None,
    storage: Annotated[str | None, flag("URL", "The database that `tune` was given.")] = None,
    study: Annotated[str | None, flag("NAME", "Default: the one that is running there.")] = None,
    settings: options.Given,
    wait: Annotated[str, flag("TIME", "For the study to start. Default: 30s.")] = "30s",
    json: options.Json = False,
) -> None:
    """Run trials for a study that `tune` or `resume` is running, here or on another machine."""
    if (folder is None) == (storage is None):
        raise InputError("Give either the study's folder or --storage.")
    from autotune.spec import seconds
    from autotune.study.progress import Progress
    from autotune.study.worker import work

    place = folder or storage or ""
    where = place if storage is not None or "://" in place else Path(place).expanduser()
    done = work(where, study, settings, seconds("wait", wait), Progress())
    text = f"The search of {done.study} has ended. Trials run here: {done.trials}."
    print_result(done, lambda _: print(text), json=json)


def status(folder: options.Folder, json: options.Json = False) -> None:
    """Show where a study stands, also while it runs."""
    from autotune.apps.plan import is_program
    from autotune.choice.plan import is_choice
    from autotune.cli.choice_summary import print_choice_status
    from autotune.cli.program_summary import print_program_status
    from autotune.cli.summary import print_status
    from autotune.commands.choice_status import choice_status
    from autotune.commands.program_status import program_status
    from autotune.commands.status import status

    if is_program(folder):
        print_result(
            program_status(folder), lambda all: print_program_status(all, folder), json=json
        )
        return
    if is_choice(folder):
        print_result(choice_status(folder), lambda all: print_choice_status(all, folder), json=json)
        return
    found = status(folder)
    print_notes(*(f"Note: {notice}" for notice in found.notices))
    print_result(found, lambda found: print_status(found, folder), json=json)


def export(
    folder: options.Folder,
    trial: Annotated[int, flag("N", "The trial's number, such as a point on the front.")],
    out: Annotated[Path, flag("DIR", "Where its bundle goes.")],
    json: options.Json = False,
) -> None:
    """Check and confirm another trial of a study, and write a bundle of it."""
    from autotune.api import export

    _finish(export(folder, trial, out), json=json)


@options.takes(*BUILD_SETTINGS)
def build(
    source: options.Source,
    recipe: Annotated[
        Path, flag("FILE.json|BUNDLE", "A recipe. A bundle also gives its settings and feeds.")
    ],
    settings: options.Given,
    json: options.Json = False,
) -> None:
    """Apply a recipe with no search, to its model or a retrained one, and check the result."""
    from autotune.api import build

    _finish(build(source, recipe, **settings), json=json)


def _finish(report: AnyReport, *, json: bool) -> None:
    from autotune.cli.choice_summary import print_choice_report
    from autotune.cli.program_summary import print_program_report
    from autotune.cli.summary import print_report
    from autotune.report.choice import ChoiceReport
    from autotune.report.program import ProgramReport

    if isinstance(report, ProgramReport):
        print_result(report, lambda own: print_program_report(own, own.folder or Path()), json=json)
    elif isinstance(report, ChoiceReport):
        print_result(report, print_choice_report, json=json)
    else:
        assert report.bundle is not None
        folder = report.bundle.parent
        print_result(report, lambda own: print_report(own, folder), json=json)
    if report.verdict == "failed":
        raise typer.Exit(1)
