"""One command on a study, from top to bottom. A resume takes the same way as a first run.

Stages take values and return values. This file stores them, and skips what is stored.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from optuna.samplers import BaseSampler

from autotune.builder.processes import Processes
from autotune.bundle import write as bundle
from autotune.errors import AutotuneError, InputError
from autotune.evaluate.evaluator import OtherBytes, TargetEvaluator
from autotune.evaluate.records import Finalist
from autotune.evaluate.setup import make_evaluator
from autotune.kernels.study_calibration import KernelCalibration
from autotune.measure.child import RequestFailed
from autotune.measure.clock import OutOfTime
from autotune.objective.objective import USUAL_PROCESS_PAIRS, first_won, objectives_of
from autotune.report.schema import Report, StopReason
from autotune.space.from_plugins import study_plugins
from autotune.space.recipe import KEEP
from autotune.space.space import Space
from autotune.store.membership import Membership
from autotune.store.ranking import best_trial, promising, top_trials
from autotune.store.records import GIVEN, Trial
from autotune.store.store import Store
from autotune.study import budget, gates, state
from autotune.study.conclude import conclude
from autotune.study.context import Study
from autotune.study.finalize.select import finalize, known_wrong, ruled_out
from autotune.study.finalize.validate import finalize_as_it_is, revalidate
from autotune.study.finalize.verdict import decide, searched_enough
from autotune.study.prepare import space as spaces
from autotune.study.prepare.baseline import baseline_notices, read_inputs
from autotune.study.prepare.native import foreign_library, is_native
from autotune.study.prepare.quantization import quantizes
from autotune.study.progress import Progress
from autotune.study.search.diagnosis import diagnose
from autotune.study.search.initial_recipes import Values, exact_values, weights_in_reach
from autotune.study.search.loop import Search, proposer_for
from autotune.study.search.proposer import Proposal, Proposer


class Run:
    """Takes a study as far as one budget allows."""

    def __init__(
        self,
        folder: Path,
        store: Store,
        processes: Processes,
        progress: Progress,
        sampler: BaseSampler | None = None,
    ) -> None:
        self._sampler = sampler
        self._folder = folder
        self._store = store
        self._spec = store.spec
        self._processes = processes
        self._clock = processes.clock
        self._progress = progress
        self._membership = Membership(store)

    def tune(self) -> Report:
        """Measure the baseline, secure a first result, prepare, search, finalize and publish."""
        store, spec = self._store, self._spec
        with self._baseline(may_begin_again=True) as evaluator:
            reasons: list[StopReason] = ["budget"] if spec.searches else []
            finished = False
            if spec.searches:
                self._progress.say(budget.needed(evaluator, spec))
                with suppress(OutOfTime):
                    if self._secure(evaluator) and spec.quick:
                        reasons, finished = ["quick"], True
                    else:
                        with self._before_publishing(evaluator):
                            study = self._prepare(evaluator)
                        self._secure_tuned(study)
                        reasons = self._search(study)
                        finished = self._finalize(study) and searched_enough(
                            store.trials(), reasons
                        )
            else:
                self._build(self._prepare(evaluator))
            # A resume that adds no evidence takes none away, however short it is.
            finished = finished or "performance" in gates.passed(store)
            judged = self._finalists, objectives_of(spec), evaluator.conditions.baseline
            decision = decide(*judged, finished=finished, given=not spec.searches)
            report = conclude(evaluator, store, self._progress, decision, reasons, self._folder)
            if decision.finalist and spec.searches:
                spaces.remember_champion(evaluator, decision.finalist.recipe)
            if file := spec.save_calibration:
                evaluator.builds.ranges.gathered(report.model_sha256).write(file)
            return report

    def export(self, number: int, out: Path) -> Report:
        """Check, confirm and publish one trial as it is, beside the study's own champion."""
        trial = next((t for t in self._store.trials() if t.number == number and t.gains), None)
        if trial is None:
            raise InputError(f"The study has no trial {number} that was right and measured.")
        with self._baseline(may_begin_again=False) as evaluator:
            study = self._prepare(evaluator)
            finalist = self._record(finalize_as_it_is(study, trial, self._finalists))[-1]
            if finalist.breach:
                raise AutotuneError(f"Trial {number} cannot be exported: {finalist.breach}.")
            # The user has chosen this trade-off, so a gain on any one objective is a win.
            baseline = study.conditions.baseline
            each = [decide([finalist], [o], baseline, finished=True) for o in study.objectives]
            decision = next((d for d in each if d.verdict == "improved"), each[0])
            return conclude(evaluator, self._store, self._progress, decision, (), out, own=False)

    @contextmanager
    def _baseline(self, *, may_begin_again: bool) -> Iterator[TargetEvaluator]:
        """Become the coordinator, read the inputs, and run the reference and the baseline."""
        store, spec, processes, progress = self._store, self._spec, self._processes, self._progress
        progress.by_offload = spec.objective[0] == "offload"
        progress.listeners.append(self._show_in_status)
        with self._membership.joined(self._folder):
            bundle.recover(self._folder)
            progress.stage("Running the reference and the baseline", self._clock.left)
            with processes.host_worker() as host:
                earlier = store.get(state.IDENTITY)
                builds, identity = read_inputs(processes, spec, earlier, self._folder)
                if not (changed := earlier.changed(identity) if earlier else []):
                    identity = earlier or identity  # Gates and compiled models go by its hash.
                elif not may_begin_again:
                    raise InputError(
                        "The model, feeds or tools changed since the study. Resume it."
                    )
                progress.notice(*builds.feeds.notices)
                compiled = self._folder / "compiled" / identity.without_plugins().key
                evaluator = make_evaluator(
                    builds, spec, host, searches=spec.searches, compiled=compiled
                )
            conditions = evaluator.conditions
            progress.notice(*baseline_notices(spec, conditions, processes))
            if changed:
                self._begin_again(changed)
            store.put(state.IDENTITY, identity)
            requirements = state.WorkerRequirements(
                processes.runtime.cores, conditions.baseline.runs
            )
            store.put(state.WORKER_REQUIREMENTS, requirements)
            store.put(state.MODEL, conditions.model)
            self._forget_rebuilt_finalists(evaluator)
            yield evaluator

    def _secure(self, evaluator: TargetEvaluator) -> bool:
        """Try the exact rewrites before anything is calibrated, and tell whether they have won."""
        store, probed = self._store, self._store.get(state.PROBED)
        if (probed and probed.complete) or not spaces.starts_with_rewrites(evaluator):
            return False
        with self._before_publishing(evaluator):
            probed = probed or spaces.find_first_space(evaluator, self._progress)
            self._add_plugins(probed.space)
            store.put(state.PROBED, probed)
            study = self._study(evaluator, probed.space, KernelCalibration())
            proposer = Proposer(probed.space, {}, {}, [exact_values(probed.space)], self._spec.seed)
            if not exact_values(probed.space) or not (first := proposer.propose([], self._clock)):
                return False
            trial = Search(study, proposer, store, self._membership).only(first)
        needed = budget.FinalTime.of(evaluator, trial)
        worth = needed.worth_securing(self._clock, lossy=self._spec.lossy)
        if promising(trial) and (self._spec.quick or worth):
            self._finalize(study, early=True)
        return any(
            f.confirmed and first_won(study.objectives, f.confirmation) for f in self._finalists
        )

    def _secure_tuned(self, study: Study[TargetEvaluator]) -> None:
        """If the first recipe rounded too much, confirm it with tuned layers."""
        trials = self._store.trials()
        if self._spec.quick or len(trials) != 1 or not budget.only_rounded(trials[0]):
            return
        # A slow model has time for one confirmation, which a lossy recipe will probably need.
        slow = budget.FinalTime.of(study.evaluator, None).is_long(self._clock)
        if (slow and self._spec.lossy) or not spaces.starts_with_rewrites(study.evaluator):
            return
        with self._before_publishing(study.evaluator):
            trial = self._add_trial(study, exact_values(study.space))[-1]
        needed = budget.FinalTime.of(study.evaluator, trial)
        if promising(trial) and needed.worth_securing(self._clock):
            self._finalize(study, early=True)

    def _prepare(self, evaluator: TargetEvaluator) -> Study[TargetEvaluator]:
        """Freeze the space and calibrate the kernels, in a share of the budget."""
        store, spec, clock, progress = self._store, self._spec, self._clock, self._progress
        start, share = clock.spent, budget.PREPARATION_SHARE
        final = budget.FinalTime.of(evaluator, best_trial(filter(promising, store.trials())))
        if (probed := store.get(state.PROBED)) is None or not probed.complete:
            only_native = budget.only_native(store.trials(), final, clock)
            seconds = share / 2 * clock.budget if spec.searches else math.inf
            given = store.get(state.GIVEN)
            probed = spaces.find_space(evaluator, given, progress, 0 if only_native else seconds)
            self._add_plugins(probed.space)
            if quantizes(probed.space) and spec.searches and not only_native:
                share = budget.QUANTIZING_PREPARATION_SHARE
                if is_native(probed.space):
                    share = budget.NATIVE_RANKING_SHARE
                seconds = start + share * clock.budget - clock.spent
                probed = spaces.plan_quantization(evaluator, probed, seconds, progress)
            if store.get(state.EARLIER_RECIPES) is None:
                store.put(state.EARLIER_RECIPES, spaces.earlier_champions(evaluator).read())
            store.put(state.PROBED, probed)
        kernels = store.get(state.KERNEL_CALIBRATION)
        if spaces.needs_kernel_times(evaluator) and not (kernels and kernels.complete):
            seconds = budget.layer_seconds(
                *(clock, start + share * clock.budget - clock.spent, final),
                native=is_native(probed.space),
                quantizes=probed.space.quantization_promises,
            )
            with clock.within(seconds):
                kernels = spaces.calibrate_kernels(evaluator, probed, store.trials(), progress)
            store.put(state.PROBED, probed := spaces.with_kernel_times(probed, kernels))
            store.put(state.KERNEL_CALIBRATION, kernels)
            for label, speedups in kernels.layers.items():
                store.add_layer_study(label, speedups)
        space = probed.space.without(ruled_out(self._finalists))
        study = self._study(evaluator, space, kernels or KernelCalibration())
        self._record(revalidate(study, self._finalists))
        return study

    def _study(
        self, evaluator: TargetEvaluator, space: Space, kernels: KernelCalibration
    ) -> Study[TargetEvaluator]:
        spec = self._spec
        if spec.quick:  # The first recipe may have needed the layers' times.
            done = sum(trial.finished for trial in self._store.trials())
            spec = spec.model_copy(update={"trials": min(done + 1, spec.trials or done + 1, 2)})
        known = spec, objectives_of(spec), space, kernels, evaluator.conditions
        return Study(*known, evaluator, self._clock, self._progress)

    def _finalize(self, study: Study[TargetEvaluator], *, early: bool = False) -> bool:
        """Test finalists, and tell whether that came to an answer in the time."""
        trials, early = self._store.trials(), early or self._spec.quick
        add = partial(self._add_trial, study)
        with suppress(OutOfTime), self._before_publishing(study.evaluator):
            self._record(finalize(study, trials, self._finalists, early=early, add_trial=add))
            return True
        last = [finalist for finalist in self._finalists[-1:] if finalist.early == early]
        for finalist in last:
            if finalist.breach or (
                finalist.confirmed and first_won(study.objectives, finalist.confirmation)
            ):
                continue
            needed = budget.FinalTime.of(study.evaluator, self._store.trials()[finalist.trial])
            if self._clock.extend_to(needed.least_confirmation(len(finalist.confirmation))):
                return self._finalize(study, early=early)
        best = best_trial(trials)
        last += [f for f in self._finalists if best and f.trial == best.number]
        return any(f.confirmed and len(f.confirmation) >= USUAL_PROCESS_PAIRS for f in last)

    def _add_trial(self, study: Study[TargetEvaluator], values: Values) -> list[Trial]:
        search = Search(study, proposer_for(study, self._spec.seed), self._store, self._membership)
        return search.add(values)

    def _search(self, study: Study[TargetEvaluator]) -> list[StopReason]:
        """Search, unless a command was cut short after its search: then the open gates are next."""
        store, progress, limit = self._store, self._progress, self._spec.trials
        if state.stage_of(store) == "finalize" and (searched := store.get(state.SEARCHED)):
            progress.say("The search had ended; going on from its first open gate.")
            return searched.reasons
        if limit and sum(trial.finished for trial in store.trials()) >= limit:
            progress.say(f"The study has its {limit} trials; --trials raises that.")
        progress.stage(f"Searching {len(study.space.free)} knobs", self._clock.left)
        progress.say("+ and - show how a trial differs from the best one so far.")
        search = self._begin_search(study)
        may_pause = not self._finalists and spaces.starts_with_rewrites(study.evaluator)
        if not (reasons := self._coordinate(study, search, may_pause=may_pause)):
            self._finalize(study, early=True)
            progress.stage("Going on with the search", self._clock.left)
            reasons = self._coordinate(study, search, may_pause=False)
        if study.spec.quick:
            reasons = ["quick" if reason == "trials" else reason for reason in reasons]
        store.put(state.SEARCHED, state.Searched(reasons))
        store.put(state.STAGE, "finalize")
        return reasons

    def _coordinate(
        self, study: Study[TargetEvaluator], search: Search, *, may_pause: bool
    ) -> list[StopReason]:
        store, finalists = self._store, self._finalists
        search.reject([trial.number for trial in store.trials() if known_wrong(trial, finalists)])
        secured = [each.trial for each in finalists if each.confirmed]
        watch = partial(self._diagnose, study)
        return search.coordinate(state.dropped(store), watch, secured, may_pause=may_pause)

    def _build(self, study: Study[TargetEvaluator]) -> None:
        """Take the one recipe that the user gave, as a file or as pins, through the same tests."""
        recipe = self._store.get(state.GIVEN) or study.space.recipe(
            weights_in_reach(study.space), {}
        )
        self._progress.notice(*foreign_library(self._processes, recipe))
        self._progress.stage(f"Building: {recipe}", self._clock.left)
        trial = self._begin_search(study).only(Proposal(recipe, GIVEN, {}))
        self._diagnose(study, [trial])
        if trial.gains:
            changes = study.evaluator.build(recipe, final=True).built.changes
            wanted = dict.fromkeys((*recipe.transforms, *(c.kernel for c in recipe.sites.values())))
            if idle := [name for name in wanted if name not in (*changes, KEEP)]:
                self._progress.notice(f"These found nothing to change: {', '.join(idle)}.")
            self._record(finalize_as_it_is(study, trial, self._finalists))

    @property
    def _finalists(self) -> list[Finalist]:
        return self._store.get(state.FINALISTS) or []

    def _record(self, tested: Iterable[Finalist]) -> list[Finalist]:
        """Store each finalist as soon as it has taken a test."""
        seen: list[Finalist] = []
        for finalist in tested:
            stored = {each.key: each for each in (*self._finalists, finalist)}
            self._store.put(state.FINALISTS, [*stored.values()])
            if not finalist.breach:
                gates.seal(self._store, "correctness")
            elif all(finalist.breach != each.breach or finalist.key != each.key for each in seen):
                self._progress.say(f"#{finalist.trial} is out: {finalist.breach}")
            seen.append(finalist)
        return seen

    def _add_plugins(self, space: Space) -> None:
        """A plugin joins the identity once it has a knob in the space, so others never count."""
        if identity := self._store.get(state.IDENTITY):
            toolchain = identity.toolchain | study_plugins(self._spec, space.knobs)
            self._store.put(state.IDENTITY, replace(identity, toolchain=toolchain))

    def _begin_search(self, study: Study[TargetEvaluator]) -> Search:
        store = self._store
        store.put(state.STAGE, "search")
        # With the same seed, a resumed sampler would draw its first recipes again.
        seed = self._spec.seed + len(store.trials())
        proposer = proposer_for(study, seed, *state.first_recipes(store), self._sampler)
        return Search(study, proposer, store, self._membership)

    def _diagnose(self, study: Study[TargetEvaluator], trials: Sequence[Trial]) -> None:
        if self._store.get(state.DIAGNOSIS) is None and (found := diagnose(study, trials)):
            self._store.put(state.DIAGNOSIS, found)

    def _begin_again(self, changed: Sequence[str]) -> None:
        """Never mix measurements: under a new identity, old recipes are only hints."""
        store, membership = self._store, self._membership
        knobs = [
            trial.recipe.knobs for trial in top_trials(store.trials(), spaces.EARLIER_RECIPES_TRIED)
        ]
        retired = bundle.retire(self._folder)
        membership.close()
        membership.release("the study began again", everyone=True)
        given = state.GIVEN.entry(store.get(state.GIVEN)) | state.HINTS.entry(
            store.get(state.HINTS)
        )
        store.begin_again(given | state.EARLIER_RECIPES.entry(state.EarlierRecipes(knobs)))
        membership.register()
        self._progress.notice(
            f"The {' and '.join(changed)} changed, so the earlier trials no longer count. A new "
            "study starts from their best recipes."
            + (f" Their bundle is now {retired.name}." if retired else "")
        )

    def _forget_rebuilt_finalists(self, evaluator: TargetEvaluator) -> None:
        """Where this release builds a recipe otherwise, the earlier checks do not hold."""
        kept = []
        for finalist in (finalists := self._finalists):
            with suppress(OtherBytes, RequestFailed):
                if not finalist.outdated or evaluator.shipped(finalist):
                    kept.append(finalist)
        if len(kept) < len(finalists):
            retired = bundle.retire(self._folder)
            self._store.put(state.FINALISTS, kept)
            self._progress.notice(
                "This release builds the earlier finalist differently, so it is examined again."
                + (f" The earlier bundle is now {retired.name}." if retired else "")
            )

    def _show_in_status(self, stage: str) -> None:
        self._membership.require_coordinator()
        ends = self._store.connection.now() + self._clock.left
        self._store.put(state.ACTIVITY, state.Activity(stage, ends))

    def _before_publishing(self, evaluator: TargetEvaluator) -> AbstractContextManager[None]:
        """End a block while there is time left to publish the best trial."""
        best = best_trial(filter(promising, self._store.trials()))
        return self._clock.within(
            self._clock.left - budget.FinalTime.of(evaluator, best).publishing
        )
