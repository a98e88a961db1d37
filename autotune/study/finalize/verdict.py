"""From a study's finalists to its verdict. Pure, so it is tested on simulated times."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.evaluate.records import Baseline, Finalist
from autotune.objective.objective import Objective, first_won
from autotune.report.schema import StopReason, Verdict
from autotune.store.records import QUEUED, Trial

# A finalist of the whole search has lost its idle settings, so an early one has to be this better.
_EARLY_DISCOUNT = 1.04
# A search that has timed so many informed recipes has gone far enough, though it has more.
_ENOUGH = 5


@dataclass(frozen=True)
class Decision:
    """The verdict, the objective that it speaks of, and the champion unless it is the original."""

    verdict: Verdict
    objective: Objective
    finalist: Finalist | None = None


def searched_enough(trials: Sequence[Trial], reasons: Sequence[StopReason]) -> bool:
    """Tell whether a search went far enough for "nothing is better" to be an answer."""
    judged = [trial for trial in trials if trial.result.status in ("measured", "rejected")]
    measured = [trial for trial in judged if trial.result.status == "measured"]
    if reasons == ["user"] and not measured:
        return False
    if reasons == ["budget"]:
        return len(measured) >= _ENOUGH or any(trial.origin != QUEUED for trial in measured)
    # With nothing timed, a rejection is an answer only if the others did not crash.
    return bool(measured) or len(judged) == sum(trial.finished for trial in trials)


def decide(
    finalists: Sequence[Finalist],
    objectives: Sequence[Objective],
    baseline: Baseline,
    *,
    finished: bool,
    given: bool = False,
) -> Decision:
    """Judge the finalists. `finished` says that the study had the time that it needed.

    A recipe that was `given` is the champion if it is right, faster or not.
    """
    right = [finalist for finalist in finalists if not finalist.breach]
    confirmed = [finalist for finalist in right if finalist.confirmed]
    confirmed.sort(
        key=lambda f: [-each.gain(f.confirmation) / _EARLY_DISCOUNT**f.early for each in objectives]
    )
    if not baseline.fault:
        for finalist in confirmed:
            if won := first_won(objectives, finalist.confirmation):
                return Decision("improved", won, finalist)
    if given:
        return Decision("built" if right else "failed", objectives[0], next(iter(right), None))
    if baseline.unfit:
        champion = next(iter(confirmed or right), None)
        return Decision("corrected" if champion else "failed", objectives[0], champion)
    return Decision("tie" if finished else "unconfirmed", objectives[0])
