"""The search: propose, build, check and time, until a stop rule fires.

A study's coordinator opens and closes its search, and any number of distributed workers may help.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from autotune.evaluate.protocol import Evaluator
from autotune.measure.child import ChildError, Unanswered
from autotune.measure.clock import OutOfTime
from autotune.report.schema import StopReason
from autotune.space.recipe import Recipe
from autotune.store.membership import Membership
from autotune.store.ranking import WORTH_CONFIRMING, best_trial, discounted_gain, promising
from autotune.store.records import OUT_OF_TIME, QUEUED, Result, Trial
from autotune.store.store import Store
from autotune.study.budget import SEARCH_TIME_SHARE, FinalTime
from autotune.study.context import Study
from autotune.study.prepare.warm_start import hints
from autotune.study.search.approval import Approval
from autotune.study.search.chosen_sampler import SamplerChoice
from autotune.study.search.initial_recipes import Values, initial_recipes, wants_time
from autotune.study.search.proposer import Proposal, Proposer
from autotune.study.search.stopping import StopRules

# Leads multiply, so lucky ones would add up. One below each of these takes one more reading. A
# process that shares its core is twice as slow, so no lead is clear at once unless time is short.
_CLEAR_LEADS, _CLEAR_LEADS_IF_SLOW = (math.inf, 1.06), (1.2, 1.06)
# A first recipe is not timed again if it seems slower than this, or that takes this of the budget.
_CLEAR_LOSS, _RETIME_SHARE = 0.9, 0.05
_SLIGHT_GAIN, _SLIGHT_BESIDE_QUANTIZATION = 1.1, 1.3
# Of the budget, kept back in case a finalist turns up in the last trials.
_LATE_SHARE = 0.25
# So many trials are worth more than ablating the best of them.
_BEFORE_ABLATION = 4
_POLL = 0.3


def proposer_for(
    study: Study[Evaluator],
    seed: int,
    warm: Sequence[Values] = (),
    earlier: Sequence[Values] = (),
    sampler: SamplerChoice | None = None,
) -> Proposer:
    """Queue the user's warm starts, then earlier studies' best recipes, then the initial ones."""
    spec, space, kernels = study.spec, study.space, study.kernels
    baseline = study.conditions.baseline
    placing = study.conditions.offloads and (bool(baseline.unfit) or not wants_time(spec.aims))
    wrong = bool(baseline.fault)
    queue = [
        *hints(space, kernels.values, warm),
        *map(space.adopted, earlier),
        *initial_recipes(space, kernels.values, spec.aims, baseline_wrong=wrong, placing=placing),
    ]
    known = space, kernels.timings, kernels.values, queue, seed, len(study.objectives)
    fit, sampler = not baseline.unfit, sampler or spec.sampler
    return Proposer(*known, spec.max_changes, placing=placing, baseline_fit=fit, sampler=sampler)


class Search:
    """Runs one command's trials, which it claims through the `membership`."""

    def __init__(
        self,
        study: Study[Evaluator],
        proposer: Proposer,
        store: Store,
        membership: Membership,
    ) -> None:
        self._wrong: Collection[int] = ()
        self._study = study
        self._proposer = proposer
        self._store = store
        self._membership = membership
        self._ended = {trial.number: trial for trial in self._trials() if not trial.running}
        self._approval = Approval(study)
        self._rules = StopRules(study)
        self._seconds = study.clock.left
        self._paused_at: float | None = None
        self._late_seconds = _LATE_SHARE * study.clock.budget
        # The next proposal, and the best trial that it was made for.
        self._following: tuple[Proposal, Trial | None] | None = None
        self.own_trials = 0

    def coordinate(
        self,
        dropped: Collection[int] = (),
        watch: Callable[[Sequence[Trial]], object] = lambda _: None,
        secured: Collection[int] = (),
        *,
        may_pause: bool = False,
    ) -> list[StopReason]:
        """Search, and return the stop rules that fired. No trial is running afterwards.

        The `dropped` trials have failed as finalists, and the `secured` ones are confirmed. `watch`
        sees the trials before each step. If it `may_pause`, it returns no rule when the best trial
        should be confirmed before the search goes on.
        """
        clock, reasons = self._study.clock, list[StopReason]()
        if self._paused_at is not None:
            self._seconds -= clock.spent - self._paused_at
            spare = self._seconds - SEARCH_TIME_SHARE * clock.budget
            self._late_seconds = min(self._late_seconds, spare)
        try:
            while not reasons:
                trials = self._catch_up()
                best = best_trial(trials)
                if may_pause and self._should_pause(best):
                    self._study.evaluator.end_build_ahead()
                    self._paused_at = clock.spent
                    break
                hopeful = [trial for trial in trials if trial.number not in dropped]
                seconds = clock.left - self._reserve(hopeful, secured)
                self._membership.open(seconds)
                with clock.within(seconds):
                    watch(trials)
                    reasons = self._rules.fired(trials, best) or self._step(trials, best)
                    if reasons:
                        self._study.evaluator.end_build_ahead()
                        self._wait_for_the_others()
        except OutOfTime as cut:
            reasons = reasons or ["budget"]
            if isinstance(cut, Unanswered):
                self._study.progress.notice(
                    f"The search ended while {cut}. If it hung, set a shorter --trial-timeout; "
                    "if it was at work, a larger --budget."
                )
            with clock.within(0):
                self._study.evaluator.end_build_ahead()
        self._membership.close()
        self._membership.release(OUT_OF_TIME, everyone=True)
        self._catch_up()
        return reasons

    def reject(self, wrong: Collection[int]) -> None:
        """Count the trials that turned out `wrong` on a stress input as rejected."""
        self._wrong = wrong
        self._ended = {t.number: t for t in self._trials() if t.number in self._ended}

    def help(self) -> None:
        """Run trials for as long as the search is open."""
        with suppress(OutOfTime):
            while seconds := self._membership.seconds_open():
                trials = self._catch_up()
                with self._study.clock.within(seconds):
                    if self._rules.has_its_trials(trials) or self._step(trials, best_trial(trials)):
                        return
        self._membership.release(OUT_OF_TIME)

    def only(self, proposal: Proposal) -> Trial:
        """Try one recipe while the search is not open, unless a trial has finished already."""
        if not any(trial.finished for trial in self._store.trials()):
            self._try(proposal, None, alone=True)
        return self._catch_up()[-1]

    def add(self, values: Values) -> list[Trial]:
        """Try a recipe once the search has closed, then safer ones if it is rejected.

        Each is checked on all feeds. Give all trials.
        """
        wanted, trials = [values], self._catch_up()
        while not self._rules.has_its_trials(trials):
            proposal, count = self._proposer.informed(wanted, trials), len(trials)
            if not (proposal and self._approval.granted(proposal.recipe, best_trial(trials))):
                break
            try:
                self._try(proposal, None, alone=True)
            finally:
                self._membership.release(OUT_OF_TIME)
            trials = self._catch_up()
            if len(trials) == count or trials[-1].result.status != "rejected":
                break
            wanted = [*self._proposer.safer(trials)]
        return self._store.trials()

    def _should_pause(self, best: Trial | None) -> bool:
        """A slow model's last tests often take longer than was kept back for them.

        A recipe that rounds waits, since few of those may see the held-out feeds.
        """
        study = self._study
        if not (best and self._rules.stalled and promising(best)) or best.recipe.rounds:
            return False
        slow = FinalTime.of(study.evaluator, best).is_long(study.clock)
        return slow and not self._membership.others()

    def _step(self, trials: Sequence[Trial], best: Trial | None) -> list[StopReason]:
        """Run a trial, or wait for those of others. Return a reason to stop, if there is one."""
        study = self._study
        limit, running = study.spec.trials, any(trial.running for trial in trials)
        others = self._membership.others()
        building = {member.building for member in others.values()} - {""}
        proposal = None
        if not limit or sum(trial.finished or trial.running for trial in trials) < limit:
            early = self._take_following(best)
            proposal = early or self._proposer.propose(trials, study.clock, building)
            if proposal is None and not (running or building):
                return ["exhausted"]
        if proposal is None:
            study.clock.check()
            time.sleep(_POLL)
        elif self._approval.granted(proposal.recipe, best):
            start = study.clock.spent
            self._membership.building(proposal.recipe.key)
            following = partial(self._propose_following, proposal, trials, best)
            self._try(proposal, best, following=None if others else following)
            self._membership.building("")
            self._rules.took(study.clock.spent - start)
        return ["user"] if self._approval.stopped else []

    def _propose_following(
        self, current: Proposal, trials: Sequence[Trial], best: Trial | None
    ) -> Recipe | None:
        """Propose the next trial early, as if the current one were to lose."""
        spec = self._study.spec
        last = spec.trials and sum(trial.finished for trial in trials) + 1 >= spec.trials
        if last or spec.approve or not self._proposer.can_look_ahead(current):
            return None
        with suppress(OutOfTime):
            if proposal := self._proposer.propose(trials, self._study.clock):
                self._following = proposal, best
                return proposal.recipe
        return None

    def _take_following(self, best: Trial | None) -> Proposal | None:
        """Give the proposal that was made early, unless the best trial has changed since."""
        if self._following is None:
            return None
        (proposal, before), self._following = self._following, None
        return None if before != best and self._proposer.withdraw(proposal) else proposal

    def _try(
        self,
        proposal: Proposal,
        best: Trial | None,
        *,
        alone: bool = False,
        following: Callable[[], Recipe | None] | None = None,
    ) -> None:
        """Run a trial if it is new, time a narrow lead again, and store the result.

        The `following` recipe may be built meanwhile.
        """
        study, recipe, number = self._study, proposal.recipe, None

        def claim(fingerprint: str) -> bool:
            nonlocal number
            record = partial(self._record, proposal, fingerprint)
            if alone:
                number = record()
            elif not fingerprint or fingerprint != study.conditions.fingerprint:
                number = self._membership.claim(recipe, fingerprint, study.spec.trials, record)
            if number is not None and following:
                study.evaluator.build_ahead(following)
            return number is not None

        result = study.evaluator.trial(recipe, claim, best)
        if result is None or number is None:
            return
        if best:
            result = self._lead_tested(recipe, result, best)
        elif proposal.origin == QUEUED:
            result = self._tie_tested(recipe, result)
        measured = result.status == "measured"
        self._store.finish(number, result, study.gains(result.readings) if measured else None)
        self.own_trials += 1

    def _lead_tested(self, recipe: Recipe, result: Result, best: Trial) -> Result:
        """Time a trial again for as long as its lead over the best one could be luck."""
        study = self._study
        slow = FinalTime.of(study.evaluator, best).is_long(study.clock)
        # Quantization explains a large lead. After a flag, one is more likely noise.
        expected = slow and recipe.lossy and not best.recipe.lossy
        for again, clear in enumerate(_CLEAR_LEADS_IF_SLOW if expected else _CLEAR_LEADS):
            if result.status != "measured" or result.pruned:
                break
            gain = study.gains(result.readings)[0]
            lead = discounted_gain(gain, recipe) / discounted_gain(best.gain, best.recipe)
            # A slow model has no time for the lead of a trial that will not be confirmed.
            if not 1 < lead < clear or (slow and gain <= WORTH_CONFIRMING):
                return replace(result, unrepeated=lead > 1 and not again)
            try:
                result = self._timed_again(recipe, result, best)
            except OutOfTime:  # The search ends at its next step, and this result is kept.
                return replace(result, unrepeated=True)
        return result

    def _tie_tested(self, recipe: Recipe, result: Result) -> Result:
        """Time a first recipe that seems to tie again, or one slow process could rule it out."""
        study = self._study
        timed = study.spec.aims == ("latency",) and study.conditions.measures("latency")
        if not (timed and result.status == "measured"):
            return result
        ties = _CLEAR_LOSS < study.gains(result.readings)[0] <= WORTH_CONFIRMING
        if ties and study.evaluator.durations(result).reading < _RETIME_SHARE * study.clock.budget:
            with suppress(ChildError, OutOfTime):
                return replace(result, readings=study.evaluator.time(recipe))
        return result

    def _timed_again(self, recipe: Recipe, result: Result, best: Trial) -> Result:
        """Time it in fresh processes, against the same opponent. The lesser lead counts."""
        paired = result.against == best.number
        try:
            readings = self._study.evaluator.time(recipe, best.recipe if paired else None)
        except ChildError as error:
            return Result.failed(error, "timing", result.fingerprint)
        if not paired:
            return replace(result, readings=(*result.readings, *readings))
        again = tuple(each.scaled(best.gain) for each in readings)
        return replace(result, readings=min(result.readings, again, key=self._study.gains))

    def _record(self, proposal: Proposal, fingerprint: str) -> int:
        recipe, origin, params = proposal.recipe, proposal.origin, proposal.params
        known = self._proposer.distributions, self._membership.name, fingerprint
        return self._store.claim(recipe, origin, params, *known)

    def _catch_up(self) -> list[Trial]:
        """Read the trials, and tell the user and the stop rules of those that have ended."""
        self._membership.release_abandoned()
        trials = self._trials()
        for trial in [t for t in trials if not t.running and t.number not in self._ended]:
            before = best_trial(self._ended.values())
            self._ended[trial.number] = trial
            if trial.finished:
                now = best_trial(self._ended.values())
                self._rules.finished(trial, before, now)
                self._study.progress.trial(trial, now, self._study.clock.left)
        return trials

    def _trials(self) -> list[Trial]:
        return [
            replace(trial, result=replace(trial.result, status="rejected", excess=1.0), gains=())
            if trial.number in self._wrong
            else trial
            for trial in self._store.trials()
        ]

    def _wait_for_the_others(self) -> None:
        self._membership.close()
        while any(trial.running for trial in self._catch_up()):
            self._study.clock.check()
            time.sleep(_POLL)

    def _reserve(self, trials: Sequence[Trial], secured: Collection[int]) -> float:
        """Keep back what finalizing needs, or with no finalist in sight, a share for a late one."""
        study, best = self._study, best_trial(trials)
        needed = FinalTime.of(study.evaluator, best)
        # The first informed recipes are worth more than confirming a slight gain.
        lossy = any(trial.recipe.lossy for trial in self._ended.values())
        untried = study.space.quantization_promises and not lossy
        least_gain = _SLIGHT_BESIDE_QUANTIZATION if untried else _SLIGHT_GAIN
        slight = best and best.gain < least_gain and len(self._ended) < _BEFORE_ABLATION
        if best and ((promising(best) and not slight) or study.conditions.baseline.unfit):
            ablates, size = len(self._ended) >= _BEFORE_ABLATION, study.conditions.model.file.size
            seconds = needed.reserve(
                study.clock, self._seconds, ablates=ablates, original_size=size
            )
            least = max(needed.publishing + needed.steps.build, self._late_seconds)
            return min(seconds, least) if best.number in secured else seconds
        tie = FinalTime.of(study.evaluator, None).publishing
        return max(tie, min(needed.essential, _LATE_SHARE * study.clock.budget))
