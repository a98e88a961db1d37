"""The two tests that a finalist takes once: the final check, and confirmation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune.evaluate.protocol import FinalEvaluator
from autotune.evaluate.records import Finalist
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.objective.resource_limits import over_resource_limit
from autotune.store.records import Trial
from autotune.study.budget import FinalTime
from autotune.study.context import Study
from autotune.targets.readback import plain_error

# The share of its estimate in which a confirmation could end, if the candidate is fast.
_BEST_CASE = 0.6


def as_finalist(trial: Trial) -> Finalist:
    """Start from a trial that was right."""
    result = trial.result
    assert result.errors is not None
    return Finalist(trial.number, trial.recipe, result.errors, {}, placement=result.placement)


def validate(study: Study[FinalEvaluator], new: Finalist, others: Sequence[Finalist]) -> Finalist:
    """Give a new finalist its final check, unless it is the same as one that has passed."""
    try:
        new = replace(new, fingerprint=study.evaluator.build(new.recipe).fingerprint)
    except ChildError as error:
        return _failed(new, error)
    twins = (each for each in others if each.fingerprint == new.fingerprint and not each.breach)
    if twin := next(twins, None):
        return twin
    new = study.evaluator.compile(new)
    if new.uncompiled:
        study.progress.say(f"It stays a plain model: {new.uncompiled}")
    return _checked(study, new)


def confirm(study: Study[FinalEvaluator], finalist: Finalist, trial: Trial) -> Finalist:
    """Measure a finalist afresh, unless it is out or was measured before."""
    if finalist.breach or finalist.confirmation:
        return finalist
    needed, clock = FinalTime.of(study.evaluator, trial), study.clock
    count = needed.process_pairs(clock)
    if count * needed.steps.reading * _BEST_CASE > clock.remaining():
        raise OutOfTime
    study.progress.stage(
        f"Confirming #{trial.number} in {count} fresh pairs of processes", clock.left
    )
    try:
        candidate = study.evaluator.shipped(finalist)
        if any(objective.metric == "compile" for objective in study.objectives):
            candidate = replace(candidate, compiled=None)
        readings = study.evaluator.confirm(candidate, finalist.vetting, count)
    except ChildError as error:
        return _failed(finalist, error)
    breach = over_resource_limit(study.conditions.resource_limits, readings)
    notice = study.conditions.cpu_notice
    return replace(finalist, confirmation=readings, breach=breach, cpu_notice=notice)


def finalize_as_it_is(
    study: Study[FinalEvaluator], trial: Trial, finalists: Sequence[Finalist]
) -> Iterator[Finalist]:
    """Yield a trial that the user chose as a finalist, after each of its tests."""
    known = next((each for each in finalists if each.trial == trial.number), None)
    yield (finalist := known or validate(study, as_finalist(trial), finalists))
    yield confirm(study, finalist, trial)


def revalidate(
    study: Study[FinalEvaluator], trials: Sequence[Trial], finalists: Sequence[Finalist]
) -> Iterator[Finalist]:
    """Yield the finalists of an earlier release, each once it has taken both of today's tests."""
    for finalist in finalists:
        if finalist.outdated:
            yield confirm(study, _checked(study, finalist), trials[finalist.trial])


def _checked(study: Study[FinalEvaluator], finalist: Finalist) -> Finalist:
    limits, left = study.conditions.limits, study.clock.left
    study.progress.stage(f"Checking #{finalist.trial} on held-out feeds and stress inputs", left)
    try:
        check = study.evaluator.final_check(study.evaluator.shipped(finalist))
    except ChildError as error:
        return _failed(finalist, error)
    breach = check.violation(limits)
    if finalist.recipe.lossy and study.spec.searches and not breach:
        # The search chose it for doing well on its own feeds, so those understate its tail.
        breach = replace(limits, reach=limits.error).violation(check.held_out)
    return replace(finalist, vetting=check, breach=breach, confirmation=())


def _failed(finalist: Finalist, error: ChildError) -> Finalist:
    return replace(finalist, breach=plain_error(str(error)))
