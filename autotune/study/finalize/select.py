"""After the search: choose a finalist, simplify it, try it on held-out feeds, confirm it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.objective.limits import Limits
from autotune.objective.metrics import EXACT
from autotune.store.ranking import best, leader, promising
from autotune.store.records import Trial
from autotune.study.budget import Costs
from autotune.study.context import Context
from autotune.study.finalize.ablate import Ablated, simplify
from autotune.study.finalize.repair import repair
from autotune.study.finalize.validate import MAX_LOOKS, Examiner
from autotune.study.state import Finalist

_RETIMED = 3
_MAX_REPAIRS = 3


class Finals:
    """Adds to the study's finalists until one is confirmed, or none is left to try."""

    def __init__(self, study: Context) -> None:
        self._study = study
        self._examiner = Examiner(study)

    def run(self) -> None:
        """Run the finals. OutOfTime leaves what was done in the database."""
        examiner = self._examiner
        while top := best(filter(self._eligible, self._study.store.trials()), _RETIMED):
            trial = self._choose(top)
            finalist = examiner.known(trial) or self._vetted(trial)
            if not examiner.confirm(finalist).breach or len(examiner.finalists) > MAX_LOOKS:
                return

    @property
    def _safest_out(self) -> float:
        """The share of the limits that the next finalist has to stay below."""
        out = [
            f
            for f in self._examiner.finalists
            # An exact recipe fails under stress for a wrong assumption, not for a large error.
            if f.breach and f.vetting and (f.recipe.lossy or not f.vetting.findings.failure)
        ]
        used = self._study.bench.limits.used
        return min((used(finalist.errors) for finalist in out), default=math.inf)

    def _eligible(self, trial: Trial) -> bool:
        """After a finalist is out only safer trials remain, and after three, only strict ones."""
        bench, errors = self._study.bench, trial.result.errors
        if errors is None or not trial.gains or not (bench.baseline.unfit or promising(trial)):
            return False
        if known := self._examiner.known(trial):
            return not known.breach
        strict = Limits.of("strict", bench.model, bench.baseline.errors).for_search()
        exact = not trial.recipe.lossy and not strict.breach(errors)
        used = bench.limits.used(errors)
        safer = used < self._safest_out or (exact and not used)
        return safer and (exact or len(self._examiner.finalists) < MAX_LOOKS)

    def _choose(self, top: Sequence[Trial]) -> Trial:
        """Time the top trials again: the best of many noisy figures flatters its trial."""
        study, retimed = self._study, []
        if len(top) > 1 and not all(each.metric in EXACT for each in study.objectives):
            study.announcer.stage(f"Timing the best {len(top)} again")
            with suppress(OutOfTime), self._spare_time(top[0], share=0.6):
                for trial in top:
                    with suppress(ChildError):
                        again = study.bench.look(study.build(trial.recipe))
                        gains = study.gains(trial.result.readings + again)
                        retimed.append(replace(trial, gains=gains))
        return leader(retimed) or top[0]

    def _vetted(self, trial: Trial) -> Finalist:
        """Simplify and vet a trial. A setting that is wrong does not take the others with it."""
        study, simple = self._study, self._simplified(trial)
        finalist = self._examiner.vet(trial, simple)
        for _ in range(_MAX_REPAIRS):
            if not (
                finalist.breach and finalist.vetting and study.bench.checker.failed_under_stress
            ):
                break
            study.announcer.stage(f"Finding the setting of #{trial.number} that is to blame")
            if (repaired := repair(study, simple, finalist.breach)) is None:
                break
            simple, finalist = repaired, self._examiner.vet(trial, repaired)
        return finalist

    def _simplified(self, trial: Trial) -> Ablated:
        self._study.announcer.stage(f"Simplifying #{trial.number}")
        simple = Ablated.of(trial)
        with suppress(OutOfTime), self._spare_time(trial):
            simplify(self._study, trial, simple, safer_than=self._safest_out)
        return simple

    def _spare_time(self, trial: Trial, share: float = 1) -> AbstractContextManager[None]:
        """Limit a step to the time that vetting and confirming the trial will not need."""
        study = self._study
        spare = study.budget.left - Costs.of(study.bench, trial).essential
        return study.bench.processes.clock.within(share * spare)
