"""One command on a study, from top to bottom. A resume takes the same way as a first run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from autotune.builder.processes import Processes
from autotune.bundle import write as bundle
from autotune.errors import AutotuneError, InputError
from autotune.evaluate.evaluator import Bench
from autotune.measure.clock import OutOfTime
from autotune.objective.objective import objectives_of
from autotune.report.schema import Report, StopReason
from autotune.space.recipe import KEEP
from autotune.store.membership import Membership
from autotune.store.ranking import best
from autotune.store.store import Store
from autotune.study.announcer import Announcer
from autotune.study.budget import GRACE_SHARE, Budget
from autotune.study.context import Context
from autotune.study.finalize.ablate import Ablated
from autotune.study.finalize.publish import Publisher
from autotune.study.finalize.select import Finals
from autotune.study.finalize.validate import Examiner, still_builds
from autotune.study.finalize.verdict import decide, had_its_chance
from autotune.study.gates import passed
from autotune.study.prepare.stages import INHERITED, Preparation
from autotune.study.progress import Progress
from autotune.study.search.initial_recipes import weights_in_reach
from autotune.study.search.loop import Search
from autotune.study.state import (
    EARLIER_RECIPES,
    FINALISTS,
    GIVEN,
    IDENTITY,
    MODEL,
    REPORT,
    SEARCHED,
    WORKER_REQUIREMENTS,
    EarlierRecipes,
    Identity,
    Searched,
    WorkerRequirements,
)


class Run:
    """Takes a study as far as one budget allows."""

    def __init__(
        self, folder: Path, store: Store, processes: Processes, budget: Budget, progress: Progress
    ) -> None:
        self._folder = folder
        self._store = store
        self._objectives = objectives_of(store.spec)
        self._processes = processes
        self._membership = Membership(store)
        self._budget = budget
        self._announcer = Announcer(progress, store, budget, self._membership)

    def to_the_end(self) -> Report:
        """Prepare, search, confirm and publish."""
        store, spec = self._store, self._store.spec
        with self._in_charge() as prepared:
            self._identify(prepared.identity)
            store.put(
                WORKER_REQUIREMENTS,
                WorkerRequirements(self._processes.runtime.cores, prepared.bench.baseline.runs),
            )
            store.put(MODEL, prepared.bench.model)
            self._forget_rebuilt_finalists(prepared.bench)
            reasons: list[StopReason] = ["budget"] if spec.searches else []
            finished = False
            if spec.searches:
                with suppress(OutOfTime), self._within_budget():
                    study = prepared.study(self._budget, self._membership)
                    Examiner(study).update()
                    reasons = self._search(study)
                    Finals(study).run()
                    finished = had_its_chance(store.trials(), reasons)
            else:
                self._build(prepared.study(self._budget, self._membership))
            # A resume that adds no evidence takes none away, however short it is.
            finished = finished or "performance" in passed(store)
            finalists, baseline = store.get(FINALISTS) or [], prepared.bench.baseline
            decision = decide(
                finalists, self._objectives, baseline, finished=finished, given=not spec.searches
            )
            publisher = self._publisher(prepared.bench)
            report = publisher.publish(decision, reasons, self._folder, own=True)
            store.put(REPORT, report)
            store.put(SEARCHED, None)
            if decision.finalist and spec.searches:
                prepared.remember(decision.finalist.recipe)
            if file := spec.save_calibration:
                self._processes.ranges.gathered(report.model_sha256).write(file)
            return report

    def export(self, number: int, out: Path) -> Report:
        """Vet, confirm and publish one trial as it is, beside the study's own champion."""
        trial = next((t for t in self._store.trials() if t.number == number and t.gains), None)
        if trial is None:
            raise InputError(f"The study has no trial {number} that was right and measured.")
        with self._in_charge() as prepared:
            if prepared.identity != self._store.get(IDENTITY):
                raise InputError("The model, feeds or tools changed since the study. Resume it.")
            self._forget_rebuilt_finalists(prepared.bench)
            examiner = Examiner(prepared.study(self._budget, self._membership))
            examiner.update()
            finalist = examiner.known(trial) or examiner.vet(trial, Ablated.of(trial))
            finalist = examiner.confirm(finalist)
            if finalist.breach:
                raise AutotuneError(f"Trial {number} cannot be exported: {finalist.breach}.")
            # The user has chosen this trade-off, so a gain on any one objective is a win.
            baseline = prepared.bench.baseline
            each = [decide([finalist], [o], baseline, finished=True) for o in self._objectives]
            decision = next((d for d in each if d.verdict == "improved"), each[0])
            return self._publisher(prepared.bench).publish(decision, (), out, own=False)

    def _search(self, study: Context) -> list[StopReason]:
        """Search, unless a command was cut short after its search: then the open gates are next."""
        if searched := self._store.get(SEARCHED):
            self._announcer.progress.say("The search had ended; going on from its first open gate.")
            return searched.reasons
        limit = study.spec.trials
        if limit and sum(trial.finished for trial in self._store.trials()) >= limit:
            self._announcer.progress.say(f"The study has its {limit} trials; --trials raises that.")
        self._announcer.stage(f"Searching {len(study.space.free)} knobs")
        self._announcer.progress.say(
            "A trial's + and - are what it has and lacks beside the leader."
        )
        reasons = Search(study).lead()
        self._store.put(SEARCHED, Searched(reasons))
        return reasons

    def _build(self, study: Context) -> None:
        """Take the one recipe that the user gave, as a file or as pins, through the same tests."""
        recipe = self._store.get(GIVEN) or study.space.recipe(weights_in_reach(study.space), {})
        self._announcer.stage(f"Building: {recipe}")
        trial = Search(study).only(recipe)
        if trial.gains:
            changes = study.build(recipe).built.changes
            wanted = dict.fromkeys((*recipe.transforms, *(c.kernel for c in recipe.sites.values())))
            if idle := [name for name in wanted if name not in (*changes, KEEP)]:
                self._announcer.notice(f"These found nothing to change: {', '.join(idle)}.")
            examiner = Examiner(study)
            examiner.update()
            examiner.confirm(examiner.known(trial) or examiner.vet(trial, Ablated.of(trial)))

    def _forget_rebuilt_finalists(self, bench: Bench) -> None:
        """Where this release builds a recipe otherwise, the earlier checks do not hold."""
        finalists = self._store.get(FINALISTS) or []
        kept = [each for each in finalists if not each.outdated or still_builds(bench, each)]
        if len(kept) < len(finalists):
            retired = bundle.retire(self._folder)
            self._store.put(FINALISTS, kept)
            self._announcer.notice(
                "This release builds the earlier finalist differently, so it is examined again."
                + (f" The earlier bundle is now {retired.name}." if retired else "")
            )

    def _publisher(self, bench: Bench) -> Publisher:
        return Publisher(self._store, bench, self._announcer, self._budget, self._within_budget)

    @contextmanager
    def _in_charge(self) -> Iterator[Preparation]:
        """Clear up after a command that was killed, and leave nothing running in turn."""
        with self._membership.joined(self._folder):
            bundle.recover(self._folder)
            yield Preparation(
                self._folder, self._store.spec, self._store, self._processes, self._announcer
            )

    def _within_budget(self) -> AbstractContextManager[None]:
        return self._processes.clock.within(self._budget.left + GRACE_SHARE * self._budget.seconds)

    def _identify(self, identity: Identity) -> None:
        """Never mix measurements: under a new identity, old recipes are only hints."""
        earlier = self._store.get(IDENTITY)
        if earlier and earlier != identity:
            knobs = [trial.recipe.knobs for trial in best(self._store.trials(), INHERITED)]
            retired = bundle.retire(self._folder)
            self._membership.close()
            self._membership.release("the study began again", everyone=True)
            given = GIVEN.entry(self._store.get(GIVEN))
            self._store.begin_again(given | EARLIER_RECIPES.entry(EarlierRecipes(knobs)))
            self._membership.enter()
            self._announcer.notice(
                f"The {' and '.join(earlier.changed(identity))} changed, so the earlier trials "
                "no longer count. A new study starts from their best recipes."
                + (f" Their bundle is now {retired.name}." if retired else "")
            )
        self._store.put(IDENTITY, identity)
