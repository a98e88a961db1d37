"""After the search: choose a trial, ablate it, check it and confirm it, until one holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from statistics import geometric_mean

from autotune.evaluate.protocol import FinalEvaluator
from autotune.evaluate.records import MAX_LOOKS, Finalist
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.native.settings import MARGIN, NATIVE, WHOLE_MARGIN
from autotune.objective.limits import Limits
from autotune.objective.metrics import EXACT
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import Recipe
from autotune.space.safer import more_in_float
from autotune.store.ranking import best_trial, promising, top_trials
from autotune.store.records import Trial
from autotune.study.budget import FinalTime
from autotune.study.context import Study
from autotune.study.finalize.ablate import ablate, repair, with_more_margin
from autotune.study.finalize.safer import is_finer, needed_share, quantizes_as_much, safer_values
from autotune.study.finalize.validate import confirm, rechecked, validate
from autotune.study.search.initial_recipes import Values

_RETIMED = 3
# A trial that is further behind the best than this is not timed again.
_CLOSE = 1.05
# The same where one of them lost a race, which ends after a few runs.
_ROUGHLY_CLOSE = 1.3
_MAX_REPAIRS = 3
# After each look at the held-out feeds, the next finalist's error should be this much smaller.
_SAFER = 0.9
# With time for one finalist only, an exact one needs this share of a lossy one's gain.
_SURE_SHARE = 0.5


def finalize(
    study: Study[FinalEvaluator],
    trials: Sequence[Trial],
    earlier: Sequence[Finalist],
    *,
    early: bool = False,
    add_trial: Callable[[Values], Sequence[Trial]] | None = None,
) -> Iterator[Finalist]:
    """Yield each finalist whenever it has taken a test, so that a resume cannot retake one.

    An `early` one keeps all settings but those that grow the file for nothing, and its
    confirmation ends at a win. If it stays the best, the last one narrows its interval.
    `add_trial` tries a safer recipe after a lossy finalist is out, and gives all trials.
    """
    finalists = {each.key: each for each in earlier}
    while top := _candidates(study, trials, finalists.values()):
        trial = _choose(study, top)
        finalist = finalists.get((trial.number, early))
        if finalist is None:
            for finalist in _checked(study, trial, trials, [*finalists.values()], early=early):
                yield finalist
        assert finalist is not None
        finalists[finalist.key] = finalist
        for measured in confirm(study, finalist, quick=early):
            yield (finalist := measured)
        finalists[finalist.key] = finalist
        if not finalist.breach or _looks(finalists.values()) > MAX_LOOKS:
            return
        safer = safer_values(study.space, finalist, study.conditions.limits)
        if safer and add_trial and _looks(finalists.values()) < MAX_LOOKS:
            wanted, count = _clearly_safer(study, finalists.values()), len(trials)
            trials = add_trial(safer)
            if len(trials) > count and (more := _safer_still(study, trials[-1], wanted)):
                trials = add_trial(more)


def ruled_out(finalists: Iterable[Finalist]) -> set[str]:
    """Name the knobs that failed on a stress input before the search.

    The first recipe rounds every native layer. A margin acts only once their errors are known.
    """
    removed = (key for each in _repaired_early(finalists) for key in each.removed)
    return {name for key in removed for name in key.split(", ")} - {MARGIN}


def known_wrong(trial: Trial, finalists: Collection[Finalist]) -> bool:
    """Tell whether a trial has what failed a final check before the search."""
    own = [each for each in finalists if each.early and each.trial == trial.number]
    rounded_less = any(each.confirmed and _rounds_less(each.recipe, trial.recipe) for each in own)
    shares_a_knob = ruled_out(finalists) & trial.recipe.knobs.keys()
    failed = any(each.breach and each.vetting for each in own)
    return bool(failed or _repaired_early(own) or rounded_less or shares_a_knob)


def _rounds_less(recipe: Recipe, than: Recipe) -> bool:
    """A larger margin that changes no layer does not count, since ablation drops such a one."""
    own, other = (int(each.knobs.get(MARGIN, WHOLE_MARGIN)) for each in (recipe, than))
    layers = recipe.transforms.get(NATIVE)
    return own > other and layers is not None and layers != than.transforms.get(NATIVE)


def _repaired_early(finalists: Iterable[Finalist]) -> list[Finalist]:
    return [f for f in finalists if f.early and f.removed and (f.confirmed or f.breach)]


def _candidates(
    study: Study[FinalEvaluator], trials: Sequence[Trial], finalists: Collection[Finalist]
) -> list[Trial]:
    """Give the best trial, and those close behind. Once one is out, those that it beat count."""
    eligible = [trial for trial in trials if _eligible(study, trial, finalists)]
    near = [t for t in eligible if _hardly_safer(study, t, _used(study, t), finalists)]
    if any(trial.recipe.lossy and trial not in near for trial in eligible):
        eligible = [trial for trial in eligible if trial not in near]
    if _failed_checks(finalists) and not any(each.confirmed for each in finalists):
        eligible = _with_time_for_a_result(study, eligible)
    top = top_trials(eligible, _RETIMED, pruned=any(each.breach for each in finalists))
    close = _ROUGHLY_CLOSE if any(trial.result.pruned for trial in top) else _CLOSE
    return [trial for trial in top if trial.gain * close >= top[0].gain]


def _with_time_for_a_result(study: Study[FinalEvaluator], eligible: list[Trial]) -> list[Trial]:
    """Leave out lossy trials if one more failure would cost an exact one its confirmation."""
    exact = [trial for trial in eligible if not trial.recipe.lossy]
    best, sure = (best_trial(each, pruned=True) for each in (eligible, exact))
    if not (best and sure) or sure.gain - 1 < _SURE_SHARE * (best.gain - 1):
        return eligible
    first, then = (FinalTime.of(study.evaluator, trial) for trial in (best, sure))
    return eligible if then.fits_after(first, study.clock) else exact


def _hardly_safer(
    study: Study[FinalEvaluator], trial: Trial, used: float, finalists: Collection[Finalist]
) -> bool:
    """Tell whether a lossy trial that `used` this share of the limits would fail as others did."""
    space, limits = study.space, study.conditions.limits
    finer = all(is_finer(space, trial, each, limits) for each in _failed_checks(finalists))
    return trial.recipe.lossy and not finer and used >= _clearly_safer(study, finalists)


def _clearly_safer(study: Study[FinalEvaluator], finalists: Collection[Finalist]) -> float:
    """Neighbours of a finalist that is out tend to fail alike, and only a few may try."""
    limits = study.conditions.limits
    shares = (needed_share(each, limits) for each in _failed_checks(finalists)[-1:])
    return _safest_out(study, finalists) * min([_SAFER ** _looks(finalists), *shares])


def _safer_still(study: Study[FinalEvaluator], trial: Trial, wanted: float) -> Values | None:
    """Keep more in float if the ranking promised a smaller error than the trial has."""
    if not trial.gains or (used := _used(study, trial)) <= wanted:
        return None
    return more_in_float(study.space, trial.recipe.knobs, _SAFER * wanted / used)


def _used(study: Study[FinalEvaluator], trial: Trial) -> float:
    assert trial.result.errors is not None
    return study.conditions.limits.used(trial.result.errors)


def _looks(finalists: Collection[Finalist]) -> int:
    """Count those that were chosen with the held-out feeds in view."""
    return sum(
        bool(each.breach and each.vetting) or each.confirmed
        for each in finalists
        if each.breach or not each.early
    )


def _checked(
    study: Study[FinalEvaluator],
    trial: Trial,
    trials: Sequence[Trial],
    others: Sequence[Finalist],
    *,
    early: bool,
) -> Iterator[Finalist]:
    """Ablate and check a trial. A setting that is wrong does not take the others with it."""
    whole = replace(rechecked(study, trial), early=early)
    if trial.result.pruned and trial.recipe.lossy and not whole.breach:
        # It was chosen by its error on a few feeds.
        near = _hardly_safer(study, trial, study.conditions.limits.used(whole.errors), others)
        whole = replace(whole, breach="it is hardly safer than a finalist that failed" * near)
    if whole.breach:
        yield whole
        return
    if secured := next((each for each in others if each.trial == trial.number), None):
        whole = replace(whole, recipe=secured.recipe, worth=secured.worth, removed=secured.removed)
    new: Finalist | None = whole
    if not early:
        study.progress.stage(f"Measuring each setting of #{trial.number}", study.clock.left)
    with suppress(OutOfTime), _spare_time(study, trial):
        for simpler in ablate(study, whole, trials, _safest_out(study, others)):
            new = simpler
    for repairs in range(_MAX_REPAIRS + 1):
        if new is None:
            return
        yield (finalist := validate(study, new, others))
        if repairs == _MAX_REPAIRS or not (finalist.vetting and finalist.breach):
            return
        if not finalist.vetting.failed_under_stress:
            # A short search may have no trial with a larger margin to offer.
            untuned = early and not study.kernels.schedules
            safer = _candidates(study, trials, [*others, finalist])
            if untuned or new.recipe.lossy or any(MARGIN in t.recipe.knobs for t in safer):
                return
            limits, errors = study.conditions.limits, finalist.vetting.held_out
            used = max(limits.used(errors), errors.far_reach / limits.error)
            new = with_more_margin(study, new, used=used)
            continue
        study.progress.stage(f"Finding the setting of #{trial.number} that fails", study.clock.left)
        new = repair(study, new, finalist.breach)
        if new and new.breach:
            yield replace(finalist, removed=new.removed)
            return


def _failed_checks(finalists: Collection[Finalist]) -> list[Finalist]:
    """Leave out a first native recipe, which says little of those with tuned layers."""
    failed = (each for each in finalists if each.breach and each.vetting)
    return [each for each in failed if not (each.early and MARGIN in each.recipe.knobs)]


def _safest_out(study: Study[FinalEvaluator], finalists: Collection[Finalist]) -> float:
    """Give the share of the limits that the next finalist has to stay below."""
    out = [
        f
        for f in _failed_checks(finalists)
        # An exact recipe fails under stress for a wrong assumption, not for a large error.
        if f.recipe.lossy or not (f.vetting and f.vetting.findings.failure)
    ]
    return min((study.conditions.limits.used(f.errors) for f in out), default=math.inf)


def _eligible(study: Study[FinalEvaluator], trial: Trial, finalists: Collection[Finalist]) -> bool:
    """After a finalist is out only safer trials remain, and after three, only strict ones."""
    conditions, errors = study.conditions, trial.result.errors
    if errors is None or not trial.gains or not (conditions.baseline.unfit or promising(trial)):
        return False
    if known_wrong(trial, finalists):
        return False
    if known := [each for each in finalists if each.trial == trial.number]:
        return not any(each.breach for each in known)
    if any(_rounds_as_much(study, trial, f) for f in _failed_checks(finalists)):
        return False
    strict = Limits.of("strict", conditions.model, conditions.baseline.errors).for_search()
    exact = not trial.recipe.lossy and not strict.violation(errors)
    used = _used(study, trial)
    safer = used < _safest_out(study, finalists) or (exact and not used)
    return safer and (exact or _looks(finalists) < MAX_LOOKS)


def _rounds_as_much(study: Study[FinalEvaluator], trial: Trial, failed: Finalist) -> bool:
    """With no larger a margin it would fail alike, though its few feeds show a smaller error."""
    if quantizes_as_much(study.space, trial, failed, study.conditions.limits):
        return True
    own, other = trial.recipe.knobs.get(MARGIN), failed.recipe.knobs.get(MARGIN)
    if own is None or other is None or failed.removed or QUANTIZE in failed.recipe.knobs:
        return False
    # Other lossy settings may be to blame, so the trial has to have all of them.
    lossy = {knob.name for knob in study.space.knobs if knob.lossy} & failed.recipe.knobs.keys()
    alike = all(trial.recipe.knobs.get(name) == failed.recipe.knobs[name] for name in lossy)
    return alike and int(own) <= int(other)


def _choose(study: Study[FinalEvaluator], top: Sequence[Trial]) -> Trial:
    """Time the top trials again: the best of many noisy figures is too high."""
    retimed = []
    if len(top) > 1 and not all(each.metric in EXACT for each in study.objectives):
        study.progress.stage(f"Timing the best {len(top)} again", study.clock.left)
        with suppress(OutOfTime), _spare_time(study, top[0], share=0.4):
            for trial in top:
                with suppress(ChildError):
                    again = study.gains(study.evaluator.time(trial.recipe))
                    both = zip(again if trial.result.pruned else trial.gains, again, strict=True)
                    retimed.append(replace(trial, gains=tuple(map(geometric_mean, both))))
    if retimed and all(trial.result.pruned for trial in retimed):
        # Those came first on a few runs. If time ran out, they still have to beat the others.
        timed = {trial.number for trial in retimed}
        retimed += [each for each in top if each.number not in timed and not each.result.pruned]
    return best_trial(retimed, pruned=True) or top[0]


def _spare_time(
    study: Study[FinalEvaluator], trial: Trial, share: float = 1
) -> AbstractContextManager[None]:
    """Limit a step to the time that checking and confirming the trial will not need."""
    spare = FinalTime.of(study.evaluator, trial).spare(study.clock)
    return study.clock.within(share * spare)
