"""The search: propose, build, check and time, until a stop rule fires.

The command in charge of a study leads its search, and any number of workers may help.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from autotune.builder.processes import Candidate
from autotune.evaluate.evaluator import failure
from autotune.measure.child import ChildError
from autotune.measure.client import WorkerClient
from autotune.measure.clock import OutOfTime
from autotune.report.schema import StopReason
from autotune.space.recipe import Recipe
from autotune.store.ranking import leader, merit, promising
from autotune.store.records import Result, Trial
from autotune.study.budget import Costs
from autotune.study.context import Context
from autotune.study.prepare.warm_start import hints
from autotune.study.search.approval import Approval
from autotune.study.search.diagnosis import diagnose
from autotune.study.search.initial_recipes import initial_recipes, wants_time
from autotune.study.search.sampler import Proposal, Sampler
from autotune.study.search.stopping import StopRules
from autotune.study.state import EARLIER_RECIPES, HINTS, EarlierRecipes, dropped

# A lead of less than this may be one process's luck, so it is measured a second time.
_CLEAR_LEAD = 1.1
# Of the budget, kept back in case a finalist turns up in the last trials.
_LATE_SHARE = 0.25
# The first openings are worth more than simplifying the leader.
_BEFORE_POLISH = 4
_POLL = 0.3
_GIVEN = "given"
_OUT_OF_TIME = "the search's share of the budget ran out"


class Search:
    """Runs one command's trials."""

    def __init__(self, study: Context, seed: int = 0) -> None:
        self._study = study
        self._membership = study.membership
        self._clock = study.bench.processes.clock
        trials = study.store.trials()
        # With the same seed, a resumed sampler would draw its first recipes again.
        self._sampler = _sampler(study, study.spec.seed + len(trials) + seed)
        self._told = {trial.number: trial for trial in trials if not trial.running}
        self._dropped = dropped(study.store)
        self._approval = Approval(study)
        self._rules = StopRules(study)
        self.own_trials = 0

    def lead(self) -> list[StopReason]:
        """Search, and return the stop rules that fired. No trial is running afterwards."""
        study, reasons = self._study, list[StopReason]()
        try:
            while not reasons:
                trials = self._catch_up()
                best = leader(trials)
                seconds = study.budget.left - self._reserve(trials)
                self._membership.open(seconds)
                with self._clock.within(seconds):
                    diagnose(study, trials)
                    reasons = self._rules.fired(trials, best) or self._step(trials, best)
                    if reasons:
                        self._wait_for_the_others()
        except OutOfTime:
            reasons = reasons or ["budget"]
        self._membership.close()
        self._membership.release(_OUT_OF_TIME, everyone=True)
        self._catch_up()
        return reasons

    def help(self) -> None:
        """Run trials for as long as the search is open."""
        with suppress(OutOfTime):
            while seconds := self._membership.seconds_open():
                trials = self._catch_up()
                with self._clock.within(seconds):
                    if self._rules.has_its_trials(trials) or self._step(trials, leader(trials)):
                        return
        self._membership.release(_OUT_OF_TIME)

    def only(self, recipe: Recipe) -> Trial:
        """Try a recipe that the user gave, in place of a search."""
        if not any(trial.finished for trial in self._study.store.trials()):
            self._try(Proposal(recipe, _GIVEN, {}), None)
        trials = self._catch_up()
        diagnose(self._study, trials)
        return trials[-1]

    def _step(self, trials: Sequence[Trial], best: Trial | None) -> list[StopReason]:
        """Run a trial, or wait for those of others. Return a reason to stop, if there is one."""
        study = self._study
        limit, running = study.spec.trials, any(trial.running for trial in trials)
        building = {member.building for member in self._membership.others().values()} - {""}
        proposal = None
        if not limit or sum(trial.finished or trial.running for trial in trials) < limit:
            fit = not study.bench.baseline.unfit
            proposal = self._sampler.propose(trials, self._clock, building, baseline_fit=fit)
            if proposal is None and not (running or building):
                return ["exhausted"]
        if proposal is None:
            self._clock.check()
            time.sleep(_POLL)
        elif self._approval.granted(proposal.recipe, best):
            start = time.monotonic()
            self._membership.building(proposal.recipe.key)
            self._try(proposal, best)
            self._membership.building("")
            self._rules.took(time.monotonic() - start)
        return ["user"] if self._approval.stopped else []

    def _try(self, proposal: Proposal, best: Trial | None) -> None:
        """Run one trial: build it, claim it if it is new, measure it, and store the result."""
        study, start = self._study, time.monotonic()
        # The worker imports the runtime while the builder builds.
        with study.bench.processes.worker() as worker:
            try:
                candidate = study.build(proposal.recipe)
            except ChildError as error:
                if (number := self._claim(proposal, "")) is not None:
                    self._finish(number, failure(error, "in the build"))
                return
            built = time.monotonic() - start
            if (number := self._claim(proposal, candidate.fingerprint)) is None:
                return
            result = self._measure(candidate, worker, best)
        self._finish(number, replace(result, build_seconds=built))

    def _claim(self, proposal: Proposal, fingerprint: str) -> int | None:
        """Record the trial, unless it comes to the baseline or to an earlier trial."""
        study, recipe, distributions = self._study, proposal.recipe, self._sampler.distributions

        def record() -> int:
            origin, params, owner = proposal.origin, proposal.params, self._membership.name
            return study.store.claim(recipe, origin, params, distributions, owner, fingerprint)

        if proposal.origin == _GIVEN:
            return record()
        if fingerprint == study.bench.default.fingerprint:
            return None
        return self._membership.claim(recipe, fingerprint, study.spec.trials, record)

    def _measure(self, candidate: Candidate, worker: WorkerClient, best: Trial | None) -> Result:
        """Check and time a candidate, and time a narrow lead once more."""
        bench = self._study.bench
        bar = merit(best.gain, best.recipe) if best else 0
        result = bench.trial(candidate, worker, bar)
        if result.status != "measured":
            return result
        if bar < merit(self._study.gains(result.readings)[0], candidate.recipe) < bar * _CLEAR_LEAD:
            worker.close()
            try:
                return replace(result, readings=result.readings + bench.look(candidate))
            except ChildError as error:
                return failure(error, "while it was timed", candidate.fingerprint)
        return result

    def _finish(self, number: int, result: Result) -> None:
        gains = self._study.gains(result.readings) if result.status == "measured" else None
        self._study.store.finish(number, result, gains)
        self.own_trials += 1

    def _catch_up(self) -> list[Trial]:
        """Read the trials, and tell the user and the stop rules of those that have ended."""
        study = self._study
        self._membership.free_abandoned()
        trials = study.store.trials()
        for trial in [t for t in trials if not t.running and t.number not in self._told]:
            before = leader(self._told.values())
            self._told[trial.number] = trial
            if trial.finished:
                now = leader(self._told.values())
                self._rules.finished(trial, before, now)
                study.announcer.progress.trial(trial, now, study.budget.left)
        return trials

    def _wait_for_the_others(self) -> None:
        self._membership.close()
        while any(trial.running for trial in self._catch_up()):
            self._clock.check()
            time.sleep(_POLL)

    def _reserve(self, trials: Sequence[Trial]) -> float:
        """Keep back what the finals need, or with no finalist in sight, a share for a late one."""
        study, best = self._study, leader(t for t in trials if t.number not in self._dropped)
        costs = Costs.of(study.bench, best)
        if best and (promising(best) or study.bench.baseline.unfit):
            return costs.reserve(study.budget, polishes=len(self._told) >= _BEFORE_POLISH)
        return min(costs.essential, _LATE_SHARE * study.budget.seconds)


def _sampler(study: Context, seed: int) -> Sampler:
    """Queue the user's hints, then earlier studies' best recipes, then the openings."""
    bench, spec, space, seeds = study.bench, study.spec, study.space, study.seeds
    inherited = (study.store.get(EARLIER_RECIPES) or EarlierRecipes()).knobs
    placing = bench.processes.target.offloads and (
        bool(bench.baseline.unfit) or not wants_time(spec.aims)
    )
    wrong = bool(bench.baseline.fault)
    queue = [
        *hints(space, seeds.values, study.store.get(HINTS) or []),
        *map(space.adopted, inherited),
        *initial_recipes(space, seeds.values, spec.aims, baseline_wrong=wrong, placing=placing),
    ]
    objectives, most = len(study.objectives), spec.max_changes
    return Sampler(
        space,
        seeds.timings,
        seeds.values,
        queue,
        seed,
        objectives,
        most,
        placing=placing,
        sampler=spec.sampler,
    )
