"""The report's account of the search: every trial, what mattered, and what was never tried."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import median

from autotune.objective.objective import MIN_GAIN
from autotune.report.schema import TrialRow, Untried
from autotune.space.recipe import Recipe, digest
from autotune.space.space import Space
from autotune.spec import Value
from autotune.store.records import Trial

NOT_REACHED = "the search ended before a trial that it would change"
NEGLIGIBLE = "it touches under 1% of the run, or lost when its layers were timed"
# How far apart two trials can be by chance: timed apart, and timed against each other.
_NOISE, _PAIRED_NOISE = 1.1, 1.04
# A race that is lost ends after a few runs, so it takes several such trials to show less than this.
_ROUGH_NOISE, _ROUGH_PAIRS = 1.3, 3


def history(trials: Sequence[Trial], objectives: Sequence[str]) -> tuple[TrialRow, ...]:
    """List every trial."""
    rows = []
    for trial in trials:
        errors, placement = trial.result.errors, trial.result.placement
        compared = errors and not errors.fault and math.isfinite(errors.error)
        rows.append(
            TrialRow(
                trial=trial.number,
                status=trial.result.status,
                origin=trial.origin,
                gains=dict(zip(objectives, trial.gains, strict=False)),
                error=errors.error if errors and compared else None,
                offload=placement.offload if placement else None,
                reason=trial.result.reason,
                knobs=trial.recipe.knobs,
            )
        )
    return tuple(rows)


def worth_in_search(space: Space, trials: Sequence[Trial], names: Sequence[str]) -> float | None:
    """Give the factor lost without these knobs, wherever two trials differ in just them.

    One pair of trials shows nothing unless they differ by more than two processes can.
    """
    measured = [trial for trial in trials if trial.gains and not trial.result.unrepeated]
    by_knobs = {digest(trial.recipe.knobs): trial for trial in measured}
    factors, rough, noise = list[float](), list[float](), _NOISE
    for trial in measured:
        if set(names) <= trial.recipe.knobs.keys():
            rest = space.changed({k: v for k, v in trial.recipe.knobs.items() if k not in names})
            other = by_knobs.get(digest(rest))
            without = (other and other.gains) if rest else (1.0,) * len(trial.gains)
            if without and rest != trial.recipe.knobs:
                lost = trial.result.pruned or bool(other and other.result.pruned)
                factor = max(a / b for a, b in zip(trial.gains, without, strict=True))
                (rough if lost else factors).append(factor)
                if other and not lost and other.result.against == trial.number:
                    noise = _PAIRED_NOISE
    if len(rough) >= _ROUGH_PAIRS:
        return median(factors + rough)
    if len(factors) > 1:
        return median(factors)
    found, noise = (factors, noise) if factors else (rough, _ROUGH_NOISE)
    return median(found) if found and not 1 / noise < median(found) < noise else None


def comparable(
    space: Space, trials: Sequence[Trial], own: Recipe, names: Sequence[str]
) -> Sequence[Trial]:
    """Give the trials that can show what some knobs are worth in this recipe.

    That of a lossy knob depends on the others, such as on how many layers stay in float.
    """
    lossy = {knob.name for knob in space.knobs if knob.lossy}
    if not lossy.intersection(own.knobs, names):
        return trials

    def rounding(knobs: Mapping[str, Value]) -> dict[str, Value]:
        return {key: value for key, value in knobs.items() if key in lossy}

    rest = space.changed({key: value for key, value in own.knobs.items() if key not in names})
    return [t for t in trials if rounding(t.recipe.knobs) in map(rounding, (own.knobs, rest))]


def is_misleading(trial: Trial, confirmed: float) -> bool:
    """Tell whether a trial's gain was so far from the confirmed one that it distorts any worth."""
    return not 1 / _ROUGH_NOISE < trial.gain / confirmed < _ROUGH_NOISE


def importance(worth: Mapping[str, float]) -> dict[str, float]:
    """Share the measured gains out among their knobs. A worth within the noise counts as none."""
    logs = {name: math.log(factor) if factor > MIN_GAIN else 0 for name, factor in worth.items()}
    total = sum(logs.values()) or 1
    return {name: round(log / total, 4) for name, log in logs.items()}


def untried(space: Space, trials: Sequence[Trial]) -> tuple[Untried, ...]:
    """Say of each knob that no trial changed why none did."""
    tried = {name for trial in trials if trial.finished for name in trial.recipe.knobs}
    reasons = {}
    for name, finding in space.findings.items():
        if name in space.pinned:
            reasons[name] = "it was pinned"
        elif finding.holds and space.negligible(name):
            reasons[name] = NEGLIGIBLE
        else:
            reasons[name] = NOT_REACHED if finding.holds else finding.text
    return tuple(
        Untried(knob=name, reason=why) for name, why in reasons.items() if name not in tried
    )
