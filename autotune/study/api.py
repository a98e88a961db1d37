"""The Python calls, and the starting and resuming of studies behind them."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from autotune.configs.exchange import check_document
from autotune.disk import is_full
from autotune.errors import InputError, Interrupted, Stalled, quoted, resume_command, unknown_name
from autotune.evidence.contents import LOCKED, read_recipe
from autotune.evidence.judge import Validation
from autotune.evidence.replay import Replay, replay_bundle
from autotune.evidence.report import Report
from autotune.evidence.validate import validate_models
from autotune.measure.client import Unreachable
from autotune.objective.ceilings import read_ceilings
from autotune.objective.objective import objectives_of
from autotune.objective.task import Task
from autotune.space.assemble import check_names
from autotune.space.catalog import read_catalog
from autotune.spec import Spec
from autotune.store.address import Address, database_at, holds_study
from autotune.store.crew import Crew
from autotune.store.store import SPEC, Store
from autotune.study import folder as folders
from autotune.study.budget import Budget
from autotune.study.progress import Progress
from autotune.study.run import Run
from autotune.study.state import GIVEN, HINTS, SEARCHED
from autotune.study.study_file import build_spec, find_model, make_spec, relocated
from autotune.study.warm_start import winning_knobs
from autotune.targets.target import Target
from autotune.trial.lab import Lab

_PLACES = ("model", "inputs", "dataset", "custom_ops", "runner")
_RESUMABLE = (*_PLACES, "budget", "trials", "leave_out", "storage", "memory_limit")
_REPLAYABLE = (*_PLACES, "evaluator")
_JUDGING = LOCKED - {"leave_out", "context"} | {*_REPLAYABLE[1:], "max_drop", "lower_is_better"}


def tune(model: Path | str, *, quiet: bool = False, **settings: Any) -> Report:
    """Tune a model, or run a study file, and return the report.

    The settings are those of `autotune tune`, under the same names:

        report = autotune.tune("model.onnx", inputs="feeds", threads=1, budget="2m")
        print(report.verdict, report.speedup, report.bundle)

    Bad input raises `InputError`. Progress goes to standard error unless `quiet`.
    """
    return start(make_spec(model, settings), Progress(quiet=quiet), time.monotonic())


def resume(folder: Path | str, *, quiet: bool = False, **changes: Any) -> Report:
    """Go on with the study in a folder, on a new `budget`. `trials` is the study's total.

    `model`, `inputs`, `dataset`, `custom_ops`, `runner` and `storage` can be given anew, as after a
    move, and so can `leave_out` and `memory_limit`.
    """
    return go_on(Path(folder), changes, Progress(quiet=quiet), time.monotonic())


def build(model: Path | str, recipe: Path | str, *, quiet: bool = False, **settings: Any) -> Report:
    """Apply a recipe with no search, check the result as a study would, and write its bundle.

    `recipe` is a recipe.json, or a bundle, whose settings and feeds are then the defaults.
    """
    return start(build_spec(model, recipe, settings), Progress(quiet=quiet), time.monotonic())


def validate(
    baseline: Path | str, candidate: Path | str, *, quiet: bool = False, **settings: Any
) -> Validation:
    """Judge any two models: structure, interface, numerics, then paired timing."""
    _only(settings, _JUDGING, "setting of validate")
    Progress(quiet=quiet).say(f"Checking and timing {candidate} against {baseline}")
    return validate_models(make_spec(baseline, settings), find_model(candidate, Path.cwd()))


def replay(
    bundle: Path | str, *, validate_only: bool = False, quiet: bool = False, **settings: Any
) -> Replay:
    """Check a bundle's hashes, rebuild its champion, and check quality and speed here."""
    _only(settings, _REPLAYABLE, "setting of replay")
    Progress(quiet=quiet or validate_only).say(f"Rebuilding, checking and timing {bundle}")
    return replay_bundle(Path(bundle), settings, validate_only=validate_only)


def export(folder: Path | str, trial: int, out: Path | str, *, quiet: bool = False) -> Report:
    """Check and confirm another trial of a study, such as a point on its Pareto front.

    Its bundle goes to `out`/bundle; the study's own stays as it is.
    """
    folder, out = (Path(path).expanduser().absolute() for path in (folder, out))
    Address.of(folder)
    folders.require_unused(out)
    with folders.hold(folder), Store.open(folder) as store:
        spec = store.spec
        with Lab(folder / folders.SCRATCH, Target.of(spec)) as lab:
            budget = Budget(spec.budget, time.monotonic())
            return Run(folder, store, lab, budget, Progress(quiet=quiet)).export(trial, out)


def start(spec: Spec, progress: Progress, started: float) -> Report:
    """Run a new study, whose budget counts from `started` on the monotonic clock."""
    target = Target.of(spec)
    check_document(target)
    check_names(read_catalog(target.name, spec.space), spec)
    # These raise for bad settings, before anything is written.
    objectives_of(spec)
    read_ceilings(spec.limit)
    Task.of(spec)
    if (file := spec.save_calibration) and (
        file.is_dir() or any(p.is_file() for p in file.parents)
    ):
        raise InputError(f"--save-calibration takes a file, and {file} cannot be one.")
    hints = [knobs for other in spec.warm_start for knobs in winning_knobs(other)]
    recipe = read_recipe(spec.recipe) if spec.recipe else None
    if spec.storage:
        database_at(spec.storage)
    folder = folders.choose(spec)
    with folders.tentative(folder), folders.hold(folder):
        folders.require_unused(folder)
        began = False
        try:
            with _resumable(folder), Lab(folder / folders.SCRATCH, target) as lab:
                Store.create(folder, spec, HINTS.entry(hints) | GIVEN.entry(recipe))
                with Store.open(folder, spec.storage) as store:
                    _announce(folder, store, progress, shared=bool(spec.storage))
                    began = True
                    try:
                        budget = Budget(spec.budget, started)
                        return Run(folder, store, lab, budget, progress).to_the_end()
                    except Exception as error:
                        began = isinstance(error, Stalled | OSError) or bool(store.trials())
                        raise
        except Exception:
            if not began:  # The corrected command can then use the same folder.
                Store.discard(folder, spec.storage)
            raise


def go_on(folder: Path, changes: Mapping[str, Any], progress: Progress, started: float) -> Report:
    """Resume a study, with those of its settings replaced that are not None in `changes`."""
    _only(changes, _RESUMABLE, "setting of resume")
    folder, url = folder.expanduser().absolute(), changes.get("storage")
    address = Address.of(folder, url)
    with folders.hold(folder), _resumable(folder), Store.open(folder, url) as store:
        before = store.spec
        spec = relocated(before, changes)
        Crew(store).require_vacant(folder)
        if url:
            address.point(folder)
        if spec.trials != before.trials:
            store.put(SEARCHED, None)
        store.put(SPEC, spec.model_copy(update={"budget": before.budget}))
        with Lab(folder / folders.SCRATCH, Target.of(spec)) as lab:
            return Run(folder, store, lab, Budget(spec.budget, started), progress).to_the_end()


def _announce(folder: Path, store: Store, progress: Progress, *, shared: bool) -> None:
    progress.say(f"Study folder: {folder}")
    if shared:
        words = ["autotune", "worker", "--storage", store.link.database.url, "--study", store.name]
        progress.say(f"Others can join with: {quoted(words)}")


def _only(settings: Mapping[str, Any], known: Collection[str], kind: str) -> None:
    for name in settings:
        if name not in known:
            raise unknown_name(kind, name, known)


@contextmanager
def _resumable(folder: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if holds_study(folder):
            raise Interrupted(folder) from None
        raise
    except Unreachable as error:
        raise Unreachable(f"{error} Once it is back: {resume_command(folder)}") from None
    except (Stalled, OSError) as error:
        if isinstance(error, OSError) and not is_full(folder, error):
            raise
        cause = error if isinstance(error, Stalled) else f"The disk that holds {folder} is full."
        then = f" No finished trial is lost. Once that is mended: {resume_command(folder)}"
        raise Stalled(f"{cause}{then * holds_study(folder)}") from None
