"""The report's account of the search: every trial, what mattered, and what was never tried."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from statistics import median

from autotune.objective.objective import MIN_GAIN
from autotune.report.schema import TrialRow, Untried
from autotune.space.recipe import digest
from autotune.space.space import Space
from autotune.store.records import Trial

NOT_REACHED = "the search ended before a trial that it would change"
NEGLIGIBLE = "it touches under 1% of the run, or lost when its layers were timed"
# How far apart two trials can be by chance: timed apart, and timed against each other.
_NOISE, _PAIRED_NOISE = 1.1, 1.04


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
    gains = {digest(trial.recipe.knobs): trial.gains for trial in measured}
    by_knobs = {digest(trial.recipe.knobs): trial for trial in measured}
    factors, noise = [], _NOISE
    for trial in measured:
        if set(names) <= trial.recipe.knobs.keys():
            rest = space.changed({k: v for k, v in trial.recipe.knobs.items() if k not in names})
            without = gains.get(digest(rest)) if rest else (1.0,) * len(trial.gains)
            if without and rest != trial.recipe.knobs:
                factors.append(max(a / b for a, b in zip(trial.gains, without, strict=True)))
                if (other := by_knobs.get(digest(rest))) and other.result.against == trial.number:
                    noise = _PAIRED_NOISE
    if len(factors) == 1 and 1 / noise < factors[0] < noise:
        return None
    return median(factors) if factors else None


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
