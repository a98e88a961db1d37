"""What may follow a lossy finalist that failed its final check."""

from __future__ import annotations

from autotune.evaluate.records import Finalist
from autotune.native.settings import LOSSY, MARGIN, WHOLE_MARGIN
from autotune.objective.errors import LONG_TAIL
from autotune.objective.limits import SEARCH_SHARE, Limits
from autotune.space.precision import DOUBLED, KEEP_FLOAT, QUANTIZE
from autotune.space.safer import doubled, fastest_safer, larger_margins
from autotune.space.space import Space
from autotune.store.records import Trial
from autotune.study.search.initial_recipes import Values

# A stress input ends the check at the first breach, so the worst error is taken to be this large.
_UNDER_STRESS = 1.5
# The tail is itself far beyond the errors that were seen, so it may come nearer to the limit.
_TAIL_SHARE = 0.92


def needed_share(failed: Finalist, limits: Limits) -> float:
    """Give the share of a finalist's error with which the next one is likely to pass."""
    if failed.vetting is None or not failed.recipe.knobs.keys() & {QUANTIZE, LOSSY}:
        return 1
    errors = failed.vetting.held_out
    stressed = _UNDER_STRESS * bool(failed.vetting.findings.failure)
    over = max(limits.used(errors), stressed) / SEARCH_SHARE
    return 1 / max(over, errors.far_reach / limits.error / _TAIL_SHARE, 1 / _TAIL_SHARE)


def safer_values(space: Space, failed: Finalist, limits: Limits) -> Values | None:
    """Round less by enough to reach that share, if there is a knob for it."""
    knobs, share = failed.recipe.knobs, needed_share(failed, limits)
    if failed.vetting is None:
        return None
    if QUANTIZE in knobs:
        long_tail = failed.vetting.held_out.tail_ratio > LONG_TAIL
        return fastest_safer(space, _in_ranked_form(space, knobs), share, long_tail=long_tail)
    margins = [each for each in larger_margins(space, knobs, share) if int(each) < WHOLE_MARGIN]
    return knobs | {MARGIN: margins[0]} if margins and LOSSY in knobs else None


def _in_ranked_form(space: Space, knobs: Values) -> Values:
    """Quantize as the ranking did. In a faster form, other layers may cause the error."""
    if (ranking := space.rankings.get(str(knobs[QUANTIZE]))) is None:
        return knobs
    form = {knob.name for knob in space.free if knob.transform == QUANTIZE}
    form -= {QUANTIZE, KEEP_FLOAT, DOUBLED}
    others = {name: value for name, value in knobs.items() if name not in form}
    return others | {name: value for name, value in ranking.knobs.items() if name in form}


def is_finer(space: Space, trial: Trial, failed: Finalist, limits: Limits) -> bool:
    """Tell whether doubling makes a trial safe enough, whatever its few feeds have shown."""
    own, other = trial.recipe.knobs, failed.recipe.knobs
    if DOUBLED not in own or DOUBLED in other or QUANTIZE not in other:
        return False
    if space.settled(own) != space.settled(_in_ranked_form(space, own)):
        return False  # Without its safeguards, a form loses much of what doubling gives.
    enough = doubled(space, _in_ranked_form(space, other), needed_share(failed, limits))
    counts = (int(each.get(KEEP_FLOAT, 0)) for each in (other, enough or other))
    return int(own.get(KEEP_FLOAT, 0)) >= min(counts)


def quantizes_as_much(space: Space, trial: Trial, failed: Finalist, limits: Limits) -> bool:
    """Tell whether a trial keeps too little in float.

    The least of many trials' errors is partly luck, so they count only where keeping more in float
    leaves no gain. Even then they do not from a few feeds, for a stress input, or in the same form.
    """
    own, other, mode = trial.recipe.knobs, failed.recipe.knobs, failed.recipe.knobs.get(QUANTIZE)
    if mode not in space.rankings or own.get(QUANTIZE) != mode:
        return False
    if is_finer(space, trial, failed, limits):
        return False
    if safer := safer_values(space, failed, limits):
        coarser = DOUBLED in safer.keys() - own.keys()
        return coarser or int(own.get(KEEP_FLOAT, 0)) < int(safer[KEEP_FLOAT])
    form = (knob.name for knob in space.knobs if knob.lossy and knob.name != KEEP_FLOAT)
    alike = all(own.get(name) == other.get(name) for name in form)
    return alike or trial.result.pruned or bool(failed.vetting and failed.vetting.findings.failure)
