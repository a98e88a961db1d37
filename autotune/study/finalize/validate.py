"""The two tests that a finalist takes once: the final check, and confirmation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from autotune.evaluate.protocol import FinalEvaluator
from autotune.evaluate.records import Finalist
from autotune.measure.child import ChildError
from autotune.objective.objective import settled
from autotune.objective.resource_limits import over_resource_limit
from autotune.store.records import Trial
from autotune.study.context import Study
from autotune.targets.readback import plain_error


def as_finalist(trial: Trial) -> Finalist:
    """Start from a trial that was right."""
    result = trial.result
    assert result.errors is not None
    return Finalist(trial.number, trial.recipe, result.errors, {}, placement=result.placement)


def validate(study: Study[FinalEvaluator], new: Finalist, others: Sequence[Finalist]) -> Finalist:
    """Give a new finalist its final check, unless it is the same as one that has passed."""
    try:
        new = replace(new, fingerprint=study.evaluator.build(new.recipe, final=True).fingerprint)
    except ChildError as error:
        return _failed(new, error)
    twins = (each for each in others if each.fingerprint == new.fingerprint and not each.breach)
    if twin := next(twins, None):
        # An early finalist stays as it is, and passes its tests on.
        known = {name: getattr(new, name) for name in ("trial", "recipe", "worth", "early")}
        return replace(twin, **known) if twin.early else twin
    new = study.evaluator.compile(new)
    if new.uncompiled:
        study.progress.say(f"It stays a plain model: {new.uncompiled}")
    return _checked(study, new)


def confirm(
    study: Study[FinalEvaluator], finalist: Finalist, *, quick: bool = False
) -> Iterator[Finalist]:
    """Measure a finalist afresh until the result is settled, and yield it after each reading."""
    readings, conditions = finalist.confirmation, study.conditions
    done = partial(settled, study.objectives, quick=quick or study.spec.quick)
    if finalist.breach or done(readings):
        return
    study.progress.stage(f"Confirming #{finalist.trial} in fresh processes", study.clock.left)
    try:
        candidate = study.evaluator.shipped(finalist)
        if any(objective.metric == "compile" for objective in study.objectives):
            candidate = replace(candidate, compiled=None)
        for reading in study.evaluator.confirm(candidate, finalist.vetting, len(readings)):
            readings = (*readings, reading)
            finalist = replace(finalist, confirmation=readings, cpu_notice=conditions.cpu_notice)
            breach = finalist.confirmed and over_resource_limit(
                conditions.resource_limits, readings
            )
            yield replace(finalist, breach=breach or "")
            if breach or done(readings):
                return
    except ChildError as error:
        yield _failed(finalist, error)


def rechecked(study: Study[FinalEvaluator], trial: Trial) -> Finalist:
    """Start from a trial. One that was pruned is first checked on all search feeds."""
    finalist = as_finalist(trial)
    if not trial.result.pruned:
        return finalist
    try:
        result = study.evaluator.check(study.evaluator.build(trial.recipe))
    except ChildError as error:
        return _failed(finalist, error)
    return replace(finalist, errors=result.errors or finalist.errors, breach=result.reason)


def finalize_as_it_is(
    study: Study[FinalEvaluator], trial: Trial, finalists: Sequence[Finalist]
) -> Iterator[Finalist]:
    """Yield a trial that the user chose as a finalist, after each of its tests."""
    finalist = next((each for each in finalists if each.key == (trial.number, False)), None)
    if finalist is None and not (finalist := rechecked(study, trial)).breach:
        finalist = validate(study, finalist, finalists)
    yield finalist
    yield from confirm(study, finalist)


def revalidate(study: Study[FinalEvaluator], finalists: Sequence[Finalist]) -> Iterator[Finalist]:
    """Check the finalists of an earlier release again, and finish any confirmation that was cut."""
    for finalist in finalists:
        if finalist.outdated:
            yield (checked := _checked(study, finalist))
            yield from confirm(study, checked)
        elif finalist.confirmation:
            yield from confirm(study, finalist, quick=True)


def _checked(study: Study[FinalEvaluator], finalist: Finalist) -> Finalist:
    limits, left = study.conditions.limits, study.clock.left
    study.progress.stage(f"Checking #{finalist.trial} on held-out feeds and stress inputs", left)
    try:
        check = study.evaluator.final_check(study.evaluator.shipped(finalist))
    except ChildError as error:
        return _failed(finalist, error)
    breach = check.violation(limits)
    if finalist.recipe.rounds and study.spec.searches and not breach:
        # The search chose it for doing well on its own feeds, so those understate its tail.
        tail = replace(check.held_out, reach=check.held_out.far_reach)
        breach = limits.with_tail().violation(tail)
    return replace(finalist, vetting=check, breach=breach, confirmation=())


def _failed(finalist: Finalist, error: ChildError) -> Finalist:
    return replace(finalist, breach=plain_error(str(error)))
