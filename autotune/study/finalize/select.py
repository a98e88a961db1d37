"""After the search: choose a trial, ablate it, check it and confirm it, until one holds."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from autotune.evaluate.protocol import FinalEvaluator
from autotune.evaluate.records import MAX_LOOKS, Finalist
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.objective.limits import Limits
from autotune.objective.metrics import EXACT
from autotune.store.ranking import best_trial, promising, top_trials
from autotune.store.records import Trial
from autotune.study.budget import FinalTime
from autotune.study.context import Study
from autotune.study.finalize.ablate import ablate, repair
from autotune.study.finalize.validate import as_finalist, confirm, validate

_RETIMED = 3
_MAX_REPAIRS = 3


def finalize(
    study: Study[FinalEvaluator], trials: Sequence[Trial], earlier: Sequence[Finalist]
) -> Iterator[Finalist]:
    """Yield each finalist whenever it has taken a test, so that a resume cannot retake one."""
    finalists = {each.trial: each for each in earlier}
    while top := top_trials(
        (t for t in trials if _eligible(study, t, finalists.values())), _RETIMED
    ):
        trial = _choose(study, top)
        finalist = finalists.get(trial.number)
        if finalist is None:
            for finalist in _checked(study, trial, trials, [*finalists.values()]):
                yield finalist
        assert finalist is not None
        if not finalist.breach:
            yield (finalist := confirm(study, finalist, trials[finalist.trial]))
        finalists[finalist.trial] = finalist
        if not finalist.breach or len(finalists) > MAX_LOOKS:
            return


def _checked(
    study: Study[FinalEvaluator], trial: Trial, trials: Sequence[Trial], others: Sequence[Finalist]
) -> Iterator[Finalist]:
    """Ablate and check a trial. A setting that is wrong does not take the others with it."""
    study.progress.stage(f"Measuring each setting of #{trial.number}", study.clock.left)
    new: Finalist | None = as_finalist(trial)
    with suppress(OutOfTime), _spare_time(study, trial):
        for simpler in ablate(study, as_finalist(trial), trials, _safest_out(study, others)):
            new = simpler
    for repairs in range(_MAX_REPAIRS + 1):
        if new is None:
            return
        yield (finalist := validate(study, new, others))
        if repairs == _MAX_REPAIRS or not (
            finalist.vetting and finalist.vetting.failed_under_stress
        ):
            return
        study.progress.stage(f"Finding the setting of #{trial.number} that fails", study.clock.left)
        new = repair(study, new, finalist.breach)


def _safest_out(study: Study[FinalEvaluator], finalists: Collection[Finalist]) -> float:
    """Give the share of the limits that the next finalist has to stay below."""
    out = [
        f
        for f in finalists
        # An exact recipe fails under stress for a wrong assumption, not for a large error.
        if f.breach and f.vetting and (f.recipe.lossy or not f.vetting.findings.failure)
    ]
    return min((study.conditions.limits.used(f.errors) for f in out), default=math.inf)


def _eligible(study: Study[FinalEvaluator], trial: Trial, finalists: Collection[Finalist]) -> bool:
    """After a finalist is out only safer trials remain, and after three, only strict ones."""
    conditions, errors = study.conditions, trial.result.errors
    if errors is None or not trial.gains or not (conditions.baseline.unfit or promising(trial)):
        return False
    if known := next((each for each in finalists if each.trial == trial.number), None):
        return not known.breach
    strict = Limits.of("strict", conditions.model, conditions.baseline.errors).for_search()
    exact = not trial.recipe.lossy and not strict.violation(errors)
    used = conditions.limits.used(errors)
    safer = used < _safest_out(study, finalists) or (exact and not used)
    return safer and (exact or len(finalists) < MAX_LOOKS)


def _choose(study: Study[FinalEvaluator], top: Sequence[Trial]) -> Trial:
    """Time the top trials again: the best of many noisy figures flatters its trial."""
    retimed = []
    if len(top) > 1 and not all(each.metric in EXACT for each in study.objectives):
        study.progress.stage(f"Timing the best {len(top)} again", study.clock.left)
        with suppress(OutOfTime), _spare_time(study, top[0], share=0.6):
            for trial in top:
                with suppress(ChildError):
                    readings = trial.result.readings + study.evaluator.time(trial.recipe)
                    retimed.append(replace(trial, gains=study.gains(readings)))
    return best_trial(retimed) or top[0]


def _spare_time(
    study: Study[FinalEvaluator], trial: Trial, share: float = 1
) -> AbstractContextManager[None]:
    """Limit a step to the time that checking and confirming the trial will not need."""
    spare = study.clock.left - FinalTime.of(study.evaluator, trial).essential
    return study.clock.within(share * spare)
