"""Once in a study: find where the first exact model that the target ruins goes wrong."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from autotune.evaluate.divergence import find_divergence, grossly_wrong
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.space.recipe import Recipe
from autotune.store.records import Trial
from autotune.study.context import Study
from autotune.study.state import Diagnosis

_SHARE = 0.2


def diagnose(study: Study[TargetEvaluator], trials: Sequence[Trial]) -> Diagnosis | None:
    """Look at the baseline or a trial, if one of them is grossly wrong on a provider."""
    wrong = [("the baseline", Recipe())] * grossly_wrong(study.conditions.baseline.errors)
    exact = (trial for trial in trials if not trial.recipe.lossy)
    wrong += [(f"trial {t.number}", t.recipe) for t in exact if grossly_wrong(t.result.errors)]
    if not (wrong and study.conditions.offloads):
        return None
    study.progress.say("Looking for the node at which the outputs go wrong")
    found, (whose, recipe), builds = None, wrong[0], study.evaluator.builds
    with suppress(ChildError, OutOfTime), study.clock.within(_SHARE * study.clock.budget):
        found = find_divergence(builds.processes, builds.build(recipe), builds.feeds.typical, whose)
    study.progress.say(found.text if found else "No one node was found to be the cause.")
    return Diagnosis(found)
