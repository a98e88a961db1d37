"""What may follow a lossy finalist that failed its final check."""

from __future__ import annotations

from autotune.evaluate.records import Finalist
from autotune.native.settings import LOSSY, MARGIN, WHOLE_MARGIN
from autotune.objective.limits import SEARCH_SHARE, Limits
from autotune.space.precision import KEEP_FLOAT, QUANTIZE
from autotune.space.space import Space
from autotune.store.records import Trial
from autotune.study.search.initial_recipes import Values

# A stress input ends the check at the first breach, so the worst error is taken to be this large.
_UNDER_STRESS = 1.5


def needed_share(failed: Finalist, limits: Limits) -> float:
    """Give the share of a finalist's error with which the next one is likely to pass."""
    if failed.vetting is None or not failed.recipe.knobs.keys() & {QUANTIZE, LOSSY}:
        return 1
    errors = failed.vetting.held_out
    stressed = _UNDER_STRESS * bool(failed.vetting.findings.failure)
    return SEARCH_SHARE / max(limits.used(errors), errors.reach / limits.error, stressed, 1)


def safer_values(space: Space, failed: Finalist, limits: Limits) -> Values | None:
    """Round less by enough to reach that share, if there is a knob for it."""
    step = _more_in_float if QUANTIZE in failed.recipe.knobs else _more_margin
    return step(space, failed, limits)


def _more_margin(space: Space, failed: Finalist, limits: Limits) -> Values | None:
    knobs = failed.recipe.knobs
    if not (failed.vetting and {LOSSY, MARGIN} <= knobs.keys()):
        return None
    left = needed_share(failed, limits) * (WHOLE_MARGIN - int(knobs[MARGIN]))
    margins = (int(each) for knob in space.free if knob.name == MARGIN for each in knob.choices)
    larger = [each for each in margins if 0 < WHOLE_MARGIN - each <= left]
    return knobs | {MARGIN: min(larger)} if larger else None


def _more_in_float(space: Space, failed: Finalist, limits: Limits) -> Values | None:
    knobs = failed.recipe.knobs
    ranking = space.rankings.get(str(knobs.get(QUANTIZE)))
    if not (ranking and failed.vetting) or KEEP_FLOAT in space.pinned:
        return None
    count = ranking.safer(int(knobs.get(KEEP_FLOAT, 0)), needed_share(failed, limits))
    return knobs | {KEEP_FLOAT: count} if count else None


def quantizes_as_much(space: Space, trial: Trial, failed: Finalist, limits: Limits) -> bool:
    """Tell whether a trial keeps too little in float.

    Its own errors can show otherwise, but not from a few feeds, and not for a stress input.
    """
    own, mode = trial.recipe.knobs, failed.recipe.knobs.get(QUANTIZE)
    unknown = trial.result.pruned or (failed.vetting and failed.vetting.findings.failure)
    if not unknown or mode not in space.rankings or own.get(QUANTIZE) != mode:
        return False
    safer = _more_in_float(space, failed, limits)
    return safer is None or int(own.get(KEEP_FLOAT, 0)) < int(safer[KEEP_FLOAT])
