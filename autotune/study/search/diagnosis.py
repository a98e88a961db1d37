"""Once in a study: find where the first exact model that the target ruins goes wrong."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from autotune.evaluate.divergence import find_divergence, grossly_wrong
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.space.recipe import Recipe
from autotune.store.records import Trial
from autotune.study.context import Context
from autotune.study.state import DIAGNOSIS, Diagnosis

_SHARE = 0.2


def diagnose(study: Context, trials: Sequence[Trial]) -> None:
    """Look at the baseline or a trial, unless there is none to look at or that was done."""
    bench = study.bench
    if not bench.processes.target.offloads or study.store.get(DIAGNOSIS) is not None:
        return
    wrong = [("the baseline", Recipe())] * grossly_wrong(bench.baseline.errors)
    exact = (trial for trial in trials if not trial.recipe.lossy)
    wrong += [(f"trial {t.number}", t.recipe) for t in exact if grossly_wrong(t.result.errors)]
    if not wrong:
        return
    study.announcer.progress.say("Looking for the node at which the outputs go wrong")
    found, (whose, recipe) = None, wrong[0]
    with (
        suppress(ChildError, OutOfTime),
        bench.processes.clock.within(_SHARE * study.budget.seconds),
    ):
        found = find_divergence(bench.processes, study.build(recipe), bench.feeds.typical, whose)
    study.store.put(DIAGNOSIS, Diagnosis(found))
    study.announcer.progress.say(found.text if found else "No one node was found to be the cause.")
