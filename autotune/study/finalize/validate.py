"""The two tests that a recipe takes once: the held-out feeds, and confirmation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from autotune.builder.processes import Candidate
from autotune.errors import AutotuneError, Unavailable
from autotune.evaluate.compile import compile_context, stored_context
from autotune.evaluate.evaluator import Bench
from autotune.measure.child import ChildError, Crashed
from autotune.measure.clock import OutOfTime
from autotune.objective.resource_limits import over_resource_limit
from autotune.store.records import Trial
from autotune.study.budget import Costs
from autotune.study.context import Context
from autotune.study.finalize.ablate import Ablated
from autotune.study.gates import seal
from autotune.study.state import FINALISTS, Finalist
from autotune.targets.readback import plain_error

T = TypeVar("T")

# Each look at the held-out feeds makes them a little less held out.
MAX_LOOKS = 3
# The share of its estimate in which a confirmation could end, if the candidate is fast.
_BEST_CASE = 0.6


def shipped(bench: Bench, finalist: Finalist) -> Candidate:
    """Return a finalist as it is tested and published: the very same bytes each time."""
    candidate = bench.processes.build(bench.model, finalist.recipe)
    if finalist.compiled:
        candidate = stored_context(bench.processes, candidate)
    compiled = candidate.compiled.sha256 if candidate.compiled else ""
    if (candidate.fingerprint, compiled) != (finalist.fingerprint, finalist.compiled):
        raise AutotuneError(
            "The finalist's files are no longer those that were checked, so nothing was "
            "published. Start a new study with `autotune tune`."
        )
    return candidate


def still_builds(bench: Bench, finalist: Finalist) -> bool:
    """Tell whether a finalist's recipe gives the bytes that were checked."""
    try:
        return bool(shipped(bench, finalist))
    except AutotuneError as error:
        if isinstance(error, Unavailable):
            raise
        return False


class Examiner:
    """Keeps its results in the database, so that a resume cannot retake a test."""

    def __init__(self, study: Context) -> None:
        self._study = study
        self.finalists = study.store.get(FINALISTS) or []

    def known(self, trial: Trial) -> Finalist | None:
        """Return the finalist that a trial became, if it did."""
        return next((f for f in self.finalists if f.trial == trial.number), None)

    def vet(self, trial: Trial, simple: Ablated) -> Finalist:
        """Check a trial's simplified recipe on the held-out feeds and at other sizes."""
        study = self._study
        finalist = Finalist(trial.number, simple.recipe, simple.errors, simple.worth)
        finalist = replace(finalist, removed=simple.removed)
        try:
            candidate = study.build(simple.recipe)
            for twin in self.finalists:
                if twin.fingerprint == candidate.fingerprint and not twin.breach:
                    return twin
            finalist = replace(finalist, fingerprint=candidate.fingerprint)
            finalist = self._compile(replace(finalist, placement=simple.placement), candidate)
            finalist = self._record(self._vetted(finalist))
        except ChildError as error:
            return self._record(replace(finalist, breach=plain_error(str(error))))
        if not finalist.breach:
            seal(study.store, "correctness")
        return finalist

    def confirm(self, finalist: Finalist) -> Finalist:
        """Measure a finalist afresh, unless it is out or was measured before."""
        if finalist.breach or finalist.confirmation:
            return finalist
        try:
            return self._record(self._confirmed(finalist))
        except ChildError as error:
            return self._record(replace(finalist, breach=plain_error(str(error))))

    def update(self) -> None:
        """Examine the finalists of an earlier release again. Until that is done, theirs stands."""
        for finalist in [each for each in self.finalists if each.outdated]:
            try:
                new = self._vetted(finalist)
                self._record(new if new.breach else self._confirmed(new))
            except ChildError as error:
                self._record(replace(finalist, breach=plain_error(str(error))))

    def _vetted(self, finalist: Finalist) -> Finalist:
        study, limits = self._study, self._study.bench.limits
        study.announcer.stage(f"Checking #{finalist.trial} on held-out feeds and stress inputs")
        candidate = shipped(study.bench, finalist)
        vetting = self._persist(lambda: study.bench.checker.vet(candidate, limits))
        breach = vetting.breach(limits)
        if finalist.recipe.lossy and study.spec.searches and not breach:
            # The search chose it for doing well on its own feeds, so those understate its tail.
            breach = replace(limits, reach=limits.error).breach(vetting.held_out)
        return replace(finalist, vetting=vetting, breach=breach, confirmation=())

    def _confirmed(self, finalist: Finalist) -> Finalist:
        study, bench = self._study, self._study.bench
        candidate = shipped(bench, finalist)
        if any(objective.metric == "compile" for objective in study.objectives):
            candidate = replace(candidate, compiled=None)
        trial = study.store.trials()[finalist.trial]
        costs = Costs.of(bench, trial)
        count = costs.process_pairs(study.budget, trial.gain)
        if count * costs.fresh_pair * _BEST_CASE > bench.processes.clock.remaining():
            raise OutOfTime
        study.announcer.stage(f"Confirming #{finalist.trial} in {count} fresh pairs of processes")
        timer = bench.final_timer(finalist.vetting, count)
        readings = self._persist(lambda: timer.fresh(bench.opponent, candidate, count))
        breach = over_resource_limit(bench.resource_limits, readings)
        return replace(finalist, confirmation=readings, breach=breach, cpu_notice=bench.cpu_notice)

    def _compile(self, finalist: Finalist, candidate: Candidate) -> Finalist:
        """A provider that cannot store its work still runs the model, and compiles at each load."""
        study, processes = self._study, self._study.bench.processes
        if not processes.target.profile.context or study.spec.context == "off":
            return finalist
        if "size" in study.spec.aims:
            return replace(finalist, uncompiled="the size that was searched is the plain model's")
        study.announcer.stage(f"Compiling #{finalist.trial}")
        embedded = study.spec.context == "embedded"
        try:
            compiled = self._persist(
                lambda: compile_context(processes, candidate, embedded=embedded)
            )
        except ChildError as error:
            study.announcer.progress.say(f"It stays a plain model: {plain_error(str(error))}")
            return replace(finalist, uncompiled=plain_error(str(error)))
        return replace(finalist, compiled=compiled.file.sha256)

    def _persist(self, test: Callable[[], T]) -> T:
        """A connection that drops is not the finalist's fault, and it took no result with it."""
        try:
            return test()
        except Crashed:
            if not self._study.spec.runner:
                raise
            return test()

    def _record(self, finalist: Finalist) -> Finalist:
        self.finalists = [
            *({f.trial: f for f in self.finalists} | {finalist.trial: finalist}).values()
        ]
        self._study.store.put(FINALISTS, self.finalists)
        if finalist.breach:
            self._study.announcer.progress.say(f"#{finalist.trial} is out: {finalist.breach}")
        return finalist
