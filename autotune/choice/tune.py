"""`tune` and `resume` for several targets, on one budget."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optuna.samplers import BaseSampler

from autotune.builder.processes import open_processes
from autotune.bundle.contents import BUNDLE, PAGE, REPORT, json_bytes, read
from autotune.choice.confirm import against_baseline
from autotune.choice.plan import DATABASE, Plan
from autotune.disk import write_whole
from autotune.errors import InputError, Interrupted, Unavailable
from autotune.measure.clock import Clock
from autotune.report.choice import NOT_TIMED, ChoiceReport, Standing, choose, own_standing
from autotune.report.html.page import render_choice_page
from autotune.spec import Spec, as_given, seconds
from autotune.store.address import holds_study
from autotune.store.store import Store
from autotune.study import folder as folders
from autotune.study import state
from autotune.study.folder import TARGETS_PLAN
from autotune.study.launch import check_settings, resume_study, start
from autotune.study.progress import Progress, duration_text
from autotune.study.published import published
from autotune.study.several import LEAST_SECONDS, require_common
from autotune.targets.target import Target

# Of the budget, for the confirmation against the one baseline.
_CONFIRMING_SHARE = 0.2


def tune_targets(
    spec: Spec,
    progress: Progress,
    started: float,
    absolute: Sequence[str] = (),
    sampler: BaseSampler | None = None,
) -> ChoiceReport:
    """Tune a model on each of the targets that `spec.ep` stands for, and choose one."""
    folder = folders.choose(spec)
    folders.require_unused(folder)
    plan = Plan.of(spec)
    for name in plan.tuned:
        folders.require_unused(folder / name)
        check_settings(own := plan.spec(spec, folder, name))
        if own.ep_library:  # Starting its processes checks the library.
            with open_processes(Target.of(own)):
                pass
    if (folder / DATABASE).exists():
        raise InputError(
            f"{folder / DATABASE} exists and could be overwritten. Choose another --out."
        )
    studies = _Studies(plan, folder, Clock(spec.budget, started), progress, sampler)
    with folders.tentative(folder), folders.hold(folder):
        plan.write(folder)
        try:
            return studies.run(spec, {}, absolute)
        finally:
            if not holds_study(folder / plan.baseline):  # The corrected command can use the folder.
                for name in (TARGETS_PLAN, DATABASE, f".{DATABASE}-lock"):
                    (folder / name).unlink(missing_ok=True)


def resume_targets(
    folder: Path,
    changes: Mapping[str, Any],
    progress: Progress,
    started: float,
    sampler: BaseSampler | None = None,
) -> ChoiceReport:
    """Go on with whatever has no answer yet or, if all has one, with every study."""
    folder, given = folder.expanduser().resolve(), as_given(changes)
    plan = Plan.read(folder)
    require_common(given, folder / plan.baseline, "target")
    clock = Clock(seconds("budget", given.pop("budget", plan.budget)), started)
    with folders.hold(folder):
        common = _stored_spec(folder / plan.baseline)
        return _Studies(plan, folder, clock, progress, sampler).run(common, given)


def last_report(folder: Path) -> ChoiceReport | None:
    """Read the last report in a folder, unless a study has published another since."""
    if not (folder / REPORT).is_file():
        return None
    report = read(ChoiceReport, folder / REPORT)
    now = {name: published(folder / name)[0] for name in report.targets}
    if any(not own or own.date != report.targets[name].date for name, own in now.items()):
        return None
    where = {"folder": folder, "bundle": folder / report.target / BUNDLE, "targets": now}
    return report.model_copy(update=where)


class _Studies:
    """Runs the studies in turn, each on an equal share of the time that is left."""

    def __init__(
        self,
        plan: Plan,
        folder: Path,
        clock: Clock,
        progress: Progress,
        sampler: BaseSampler | None,
    ) -> None:
        self._plan, self._folder, self._clock = plan, folder, clock
        self._progress, self._sampler = progress, sampler

    def run(
        self, common: Spec, changes: Mapping[str, Any], absolute: Sequence[str] = ()
    ) -> ChoiceReport:
        plan, folder = self._plan, self._folder
        names = [name for name in plan.tuned if not published(folder / name)[1]]
        last = last_report(folder)
        if not names and last and NOT_TIMED not in last.standings.values():
            names = plan.tuned
        reserve = _CONFIRMING_SHARE * self._clock.budget * (len(plan.tuned) > 1)
        try:
            for index, name in enumerate(names):
                budget = round((self._clock.left - reserve) / (len(names) - index), 1)
                if budget >= LEAST_SECONDS or not holds_study(folder / plan.baseline):
                    self._study(name, common, {**changes, "budget": max(budget, 1)}, absolute)
            report = self._compare(common.objective[0])
            if self._can_use_the_reserve(report):
                rest = {**changes, "budget": round(self._clock.left, 1)}
                self._study(plan.baseline, common, rest, absolute)
                report = self._compare(common.objective[0])
        except KeyboardInterrupt:
            if holds_study(folder / plan.baseline):
                raise Interrupted(folder) from None
            raise
        write_whole(folder / REPORT, json_bytes(report.model_dump(mode="json")))
        write_whole(folder / PAGE, render_choice_page(report).encode())
        return report.model_copy(
            update={"folder": folder, "bundle": folder / report.target / BUNDLE}
        )

    def _can_use_the_reserve(self, report: ChoiceReport) -> bool:
        """Tell whether no other target needs time, while the first one's study lacks an answer."""
        others = [each for name, each in report.standings.items() if name != report.baseline]
        if any(each.gain or each == NOT_TIMED for each in others):
            return False
        return report.verdict == "unconfirmed" and self._clock.left >= LEAST_SECONDS

    def _study(
        self, name: str, common: Spec, changes: Mapping[str, Any], absolute: Sequence[str]
    ) -> None:
        plan, folder, progress, now = self._plan, self._folder, self._progress, time.monotonic()
        progress.begin(f"{name}: {duration_text(changes['budget'])} to tune it")
        try:
            if holds_study(folder / name):
                resume_study(folder / name, changes, progress, now, self._sampler)
            else:
                spec = plan.spec(common, folder, name, changes)
                start(spec, progress, now, absolute, self._sampler, shared=False)
        except InputError as error:
            if (
                isinstance(error, Unavailable)
                or name == plan.baseline
                or holds_study(folder / name)
            ):
                raise
            progress.note(f"{name} cannot be tuned. {error}")
            plan.skipped[name] = str(error).removesuffix(".")
            plan.write(folder)

    def _compare(self, objective: str) -> ChoiceReport:
        plan, folder = self._plan, self._folder
        reports = {name: own for name in plan.tuned if (own := published(folder / name)[0])}
        standings, others = dict.fromkeys(plan.tuned, NOT_TIMED), dict[str, Spec]()
        for name, own in reports.items():
            if own.verdict == "failed":
                standings[name] = Standing(reason=own.summary.removesuffix("."))
            elif own.placement.emulator:
                standings[name] = Standing(reason=f"it runs on {own.placement.emulator} here")
            elif breach := _breach(folder / name):
                standings[name] = Standing(reason=f"it fails its final check: {breach}", wrong=True)
            elif name == plan.baseline:
                standings[name] = own_standing(own)
            elif breach is not None:
                others[name] = _stored_spec(folder / name)
        if others:
            self._progress.begin("The champions against one baseline")
            baseline = _stored_spec(folder / plan.baseline)
            standings |= against_baseline(baseline, others, folder, self._clock, self._progress)
        standings |= {name: Standing(reason=why) for name, why in plan.skipped.items()}
        return choose(plan.baseline, objective, standings, reports)


def _stored_spec(folder: Path) -> Spec:
    with Store.open(folder, read_only=True) as store:
        return store.spec


def _breach(folder: Path) -> str | None:
    """Say how a study's champion failed its final check; "" if it passed, None if it had none.

    A study may keep the original without one, but another provider's session needs it too.
    """
    with Store.open(folder, read_only=True) as store:
        record = state.read_record(store)
    check = record.final_check
    return check.violation(record.conditions.limits) if check else None
