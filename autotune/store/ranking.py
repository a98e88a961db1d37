"""Which trials are the best."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from autotune.objective.objective import MIN_GAIN
from autotune.space.recipe import Recipe
from autotune.store.records import Trial

# Most flags do nothing, and noise alone would add them to the best recipe.
_COST_OF_A_FLAG = 1.006
# Of two recipes that gain the same, as on a counted objective, the simpler one is better.
_COST_OF_A_KNOB = 1.0002
# Below this in the search, a confirmation could only end in a tie.
WORTH_CONFIRMING = 1.015


def discounted_gain(gain: float, recipe: Recipe) -> float:
    """Discount a gain for the settings that it took, and for giving up accuracy."""
    # Nodes that are kept on the CPU are one setting, however many they are.
    flag_count = len({"" if each.place == "cpu_node" else each.key for each in recipe.session})
    flags = _COST_OF_A_FLAG ** (flag_count + recipe.lossy)
    return gain / flags / _COST_OF_A_KNOB ** len(recipe.knobs)


def promising(trial: Trial) -> bool:
    """Tell whether the first objective on which a trial does not tie is a gain."""
    return next((g > 1 for g in trial.gains if not 1 / MIN_GAIN <= g <= WORTH_CONFIRMING), False)


def best_trial(trials: Iterable[Trial], *, pruned: bool = False) -> Trial | None:
    """Return the best trial on the first objective. Later objectives settle its ties.

    A trial that was pruned has not passed on all feeds, and counts only if `pruned` is set.
    """
    pool = [trial for trial in trials if trial.gains and (pruned or not trial.result.pruned)]
    if not pool:
        return None
    for index in range(len(pool[0].gains) - 1):
        best = max(trial.gains[index] for trial in pool)
        pool = [trial for trial in pool if trial.gains[index] * MIN_GAIN >= best]
    return max(pool, key=lambda trial: discounted_gain(trial.gains[-1], trial.recipe))


def top_trials(trials: Iterable[Trial], count: int, *, pruned: bool = False) -> list[Trial]:
    """Return the best trial, then the best of the rest, and so on."""
    rest, found = list(trials), list[Trial]()
    while len(found) < count and (top := best_trial(rest, pruned=pruned)):
        found.append(top)
        rest = [trial for trial in rest if trial is not top]
    return found


def pareto_front(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that no other beats on one objective without losing on another."""
    kept: list[Trial] = []
    whole = (trial for trial in trials if trial.gains and not trial.result.pruned)
    for trial in sorted(whole, key=lambda trial: trial.gains, reverse=True):
        if not any(all(a >= b for a, b in zip(k.gains, trial.gains, strict=True)) for k in kept):
            kept.append(trial)
    return kept
