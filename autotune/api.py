"""The Python calls that `autotune` exports."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from optuna.samplers import BaseSampler

from autotune.apps.plan import is_program
from autotune.apps.recording import is_recording
from autotune.apps.tune import resume_recording, tune_recording
from autotune.bundle.compare import Validation
from autotune.bundle.contents import LOCKED
from autotune.bundle.replay import Replay, replay_bundle
from autotune.bundle.validate import validate_models
from autotune.choice.plan import is_choice
from autotune.choice.tune import resume_targets, tune_targets
from autotune.errors import unknown_name
from autotune.report.choice import ChoiceReport
from autotune.report.program import ProgramReport
from autotune.report.schema import Report
from autotune.study.launch import export_trial, resume_study, start
from autotune.study.progress import Progress
from autotune.study.study_file import build_spec, find_model, given_as_absolute, make_spec
from autotune.targets.profile import is_several

AnyReport = Report | ProgramReport | ChoiceReport

_PLACES = ("model", "inputs", "dataset", "custom_ops", "runner", "ep_library")
_RESUMABLE = (*_PLACES, "budget", "trials", "leave_out", "storage", "memory_limit", "sampler")
_REPLAYABLE = (*_PLACES, "evaluator")
_JUDGING = LOCKED - {"leave_out", "context"} | {*_REPLAYABLE[1:], "max_drop", "lower_is_better"}


def tune(model: Path | str, *, quiet: bool = False, **settings: Any) -> AnyReport:
    """Tune a model or a recording, or run a study file, and return the report.

    The settings are those of `autotune tune`, under the same names:

        report = autotune.tune("model.onnx", inputs="feeds", threads=1, budget="2m")
        print(report.verdict, report.speedup, report.bundle)

    With several targets, as in `ep=["cpu", "openvino"]`, `report.target` is the one to use.
    `sampler` may also be any Optuna sampler itself, which `resume` has to be given again.
    Bad input raises `InputError`. Progress goes to standard error unless `quiet`.
    """
    sampler, progress = _instance(settings), Progress(quiet=quiet)
    if is_recording(model):
        return tune_recording(Path(model), settings, progress, sampler)
    spec = make_spec(model, settings, progress.say, new_study=True)
    absolute = given_as_absolute(model, settings)
    begin = tune_targets if is_several(spec.ep) else start
    return begin(spec, progress, time.monotonic(), absolute, sampler)


def resume(folder: Path | str, *, quiet: bool = False, **changes: Any) -> AnyReport:
    """Go on with the study in a folder, on a new `budget`. `trials` is the study's total.

    `model`, `inputs`, `dataset`, `custom_ops`, `runner` and `storage` can be given anew, as after a
    move, and so can `leave_out`, `memory_limit` and `sampler`.
    """
    sampler = _instance(changes)
    _only(changes, _RESUMABLE, "setting of resume")
    return resume_any(Path(folder), changes, Progress(quiet=quiet), time.monotonic(), sampler)


def resume_any(
    folder: Path,
    changes: Mapping[str, Any],
    progress: Progress,
    started: float,
    sampler: BaseSampler | None = None,
) -> AnyReport:
    """Resume whatever `tune` wrote: a study, a recording's studies, or those of several targets."""
    if is_program(folder):
        return resume_recording(folder, changes, progress, sampler)
    go_on = resume_targets if is_choice(folder) else resume_study
    return go_on(folder, changes, progress, started, sampler)


def build(model: Path | str, recipe: Path | str, *, quiet: bool = False, **settings: Any) -> Report:
    """Apply a recipe with no search, check the result as a study would, and write its bundle.

    `recipe` is a recipe.json, or a bundle, whose settings and feeds are then the defaults.
    """
    spec = build_spec(model, recipe, settings)
    return start(spec, Progress(quiet=quiet), time.monotonic(), given_as_absolute(model, settings))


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
    return export_trial(Path(folder), trial, Path(out), Progress(quiet=quiet))


def _instance(settings: dict[str, Any]) -> BaseSampler | None:
    """Take a sampler object out of the settings, since only its name could be stored."""
    return settings.pop("sampler") if isinstance(settings.get("sampler"), BaseSampler) else None


def _only(settings: Mapping[str, Any], known: Collection[str], kind: str) -> None:
    for name in settings:
        if name not in known:
            raise unknown_name(kind, name, known)
