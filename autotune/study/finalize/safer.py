"""What may follow a quantized finalist that failed its final check."""

from __future__ import annotations

from autotune.evaluate.records import Finalist
from autotune.objective.limits import SEARCH_SHARE, Limits
from autotune.space.precision import KEEP_FLOAT, QUANTIZE
from autotune.space.space import Space
from autotune.store.records import Trial
from autotune.study.search.initial_recipes import Values

# A stress input ends the check at the first breach, so the worst error is taken to be this large.
_UNDER_STRESS = 1.5


def needed_share(failed: Finalist, limits: Limits) -> float:
    """Give the share of a quantized finalist's error with which the next one is likely to pass."""
    if failed.vetting is None or QUANTIZE not in failed.recipe.transforms:
        return 1
    errors = failed.vetting.held_out
    stressed = _UNDER_STRESS * bool(failed.vetting.findings.failure)
    return SEARCH_SHARE / max(limits.used(errors), errors.reach / limits.error, stressed, 1)


def more_in_float(space: Space, failed: Finalist, limits: Limits) -> Values | None:
    """Go as far down the ranking as it takes to reach that share."""
    knobs = failed.recipe.knobs
    ranking = space.rankings.get(str(knobs.get(QUANTIZE)))
    if not (ranking and failed.vetting) or KEEP_FLOAT in space.pinned:
        return None
    count = ranking.safer(int(knobs.get(KEEP_FLOAT, 0)), needed_share(failed, limits))
    return knobs | {KEEP_FLOAT: count} if count else None


def quantizes_as_much(space: Space, trial: Trial, failed: Finalist, limits: Limits) -> bool:
    """Tell whether a trial keeps too little in float. Its few feeds cannot show otherwise."""
    own, mode = trial.recipe.knobs, failed.recipe.knobs.get(QUANTIZE)
    if not trial.result.pruned or mode not in space.rankings or own.get(QUANTIZE) != mode:
        return False
    safer = more_in_float(space, failed, limits)
    return safer is None or int(own.get(KEEP_FLOAT, 0)) < int(safer[KEEP_FLOAT])
