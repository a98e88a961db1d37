"""`tune` and `resume` for a recording: a study for each model, on one budget."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optuna.samplers import BaseSampler

from autotune.apps.plan import IN_PARTS, ModelStudy, Plan, share_of_budget
from autotune.bundle.contents import PAGE, REPORT, json_bytes
from autotune.disk import write_whole
from autotune.errors import InputError, Interrupted, Unavailable
from autotune.report.html.page import render_program_page
from autotune.report.program import ProgramReport, combine
from autotune.spec import Spec, as_given, seconds
from autotune.store.address import holds_study
from autotune.study import folder as folders
from autotune.study.launch import check_settings, resume_study, start
from autotune.study.progress import Progress, duration_text
from autotune.study.published import published
from autotune.study.several import LEAST_SECONDS, require_common
from autotune.study.study_file import make_spec

# Of the later studies' time, what one may take to confirm a finalist that has passed its checks.
_OVERTIME_SHARE = 0.3


def tune_recording(
    source: Path,
    settings: Mapping[str, Any],
    progress: Progress,
    sampler: BaseSampler | None = None,
) -> ProgramReport:
    """Tune the models of a recording."""
    started, source = time.monotonic(), source.expanduser().resolve()
    folder = Path(as_given(settings).get("out") or folders.unused(source.name)).absolute()
    plan = Plan.of(source, folder, settings)
    folders.require_unused(folder)
    if folder.is_relative_to(source):
        raise InputError(f"--out {folder} is inside the recording. Choose a folder apart from it.")
    for name in plan.tuned:
        folders.require_unused(folder / name)
        check_settings(_spec(ModelStudy.of(plan, folder, name), plan.budget))
    with folders.hold(folder):
        plan.write(folder)
        return _tune(plan, folder, {}, started + plan.budget, progress, sampler)


def resume_recording(
    folder: Path, changes: Mapping[str, Any], progress: Progress, sampler: BaseSampler | None = None
) -> ProgramReport:
    """Go on with the studies that have no answer yet or, if all have one, with all."""
    started, folder, given = time.monotonic(), folder.expanduser().resolve(), as_given(changes)
    plan = Plan.read(folder)
    require_common(given, folder / next(iter(plan.seconds)), "model")
    budget = seconds("budget", given.pop("budget", plan.budget))
    Spec.parse(given | {"model": folder})
    with folders.hold(folder):
        return _tune(plan, folder, given, started + budget, progress, sampler)


def program_report(plan: Plan, folder: Path) -> ProgramReport:
    """Put together what the models' studies have published so far."""
    reports = {name: report for name in plan.tuned if (report := published(folder / name)[0])}
    waiting = {name: "its study has no result yet" for name in plan.tuned if name not in reports}
    whole = combine(
        plan.seconds, plan.program_seconds, reports, plan.skipped | waiting, waiting=bool(waiting)
    )
    summary = f"{whole.summary} {IN_PARTS}" if reports.keys() & plan.in_parts else whole.summary
    return whole.model_copy(update={"folder": folder, "summary": summary})


def _tune(
    plan: Plan,
    folder: Path,
    changes: Mapping[str, Any],
    deadline: float,
    progress: Progress,
    sampler: BaseSampler | None,
) -> ProgramReport:
    """Run the studies in turn, the slowest model's first. What one leaves goes to the next."""
    earlier = {name: published(folder / name) for name in plan.tuned}
    names = [name for name, (_, answered) in earlier.items() if not answered] or plan.tuned
    gains = {n: r.speedup.estimate for n, (r, _) in earlier.items() if r and r.speedup}
    weights = [plan.seconds[name] / gains.get(name, 1) for name in names]
    for index, name in enumerate(names):
        started = time.monotonic()
        if (budget := share_of_budget(deadline - started, weights[index:])) < LEAST_SECONDS:
            continue
        share = plan.seconds[name] / sum(plan.seconds.values())
        progress.begin(
            f"{name}: {share:.0%} of the time in models, {duration_text(budget)} to tune it"
        )
        overtime = _OVERTIME_SHARE * (deadline - started - budget)
        study = None if holds_study(folder / name) else ModelStudy.of(plan, folder, name)
        try:
            if study is None:
                own = {**changes, "budget": budget}
                resume_study(folder / name, own, progress, started, sampler, overtime=overtime)
            else:
                progress.notice(*study.notices)
                spec = _spec(study, budget, changes)
                start(spec, progress, started, (), sampler, shared=False, overtime=overtime)
        except KeyboardInterrupt:
            raise Interrupted(folder) from None
        except InputError as error:
            if isinstance(error, Unavailable) or holds_study(folder / name):
                raise
            progress.note(f"{name} cannot be tuned. {error}")
            plan.skipped[name] = str(error).removesuffix(".")
            plan.write(folder)
    report = program_report(plan, folder)
    write_whole(folder / REPORT, json_bytes(report.model_dump(mode="json")))
    write_whole(folder / PAGE, render_program_page(report).encode())
    return report


def _spec(study: ModelStudy, budget: float, changes: Mapping[str, Any] = {}) -> Spec:
    return make_spec(study.model, study.settings | {**changes, "budget": round(budget, 1)})
