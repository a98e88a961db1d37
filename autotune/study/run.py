"""One command on a study, from top to bottom. A resume takes the same way as a first run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from autotune.errors import AutotuneError, InputError
from autotune.evidence import bundle
from autotune.evidence.report import Report, StopReason
from autotune.measure.deadline import OutOfTime
from autotune.objective.objective import objectives_of
from autotune.space.recipe import KEEP
from autotune.store.crew import Crew
from autotune.store.store import Store
from autotune.study.budget import GRACE_SHARE, Budget
from autotune.study.context import Context
from autotune.study.examiner import Examiner, still_builds
from autotune.study.finals import Finals
from autotune.study.gates import passed
from autotune.study.narrator import Narrator
from autotune.study.openings import weights_in_reach
from autotune.study.preparation import INHERITED, Preparation
from autotune.study.progress import Progress
from autotune.study.publisher import Publisher
from autotune.study.ranking import best
from autotune.study.search import Search
from autotune.study.simplify import Simplified
from autotune.study.state import (
    FINALISTS,
    FOOTING,
    GIVEN,
    IDENTITY,
    INHERITANCE,
    MODEL,
    REPORT,
    SEARCHED,
    Footing,
    Identity,
    Inheritance,
    Searched,
)
from autotune.study.verdict import decide, had_its_chance
from autotune.trial.bench import Bench
from autotune.trial.lab import Lab


class Run:
    """Takes a study as far as one budget allows."""

    def __init__(
        self, folder: Path, store: Store, lab: Lab, budget: Budget, progress: Progress
    ) -> None:
        self._folder = folder
        self._store = store
        self._objectives = objectives_of(store.spec)
        self._lab = lab
        self._crew = Crew(store)
        self._budget = budget
        self._narrator = Narrator(progress, store, budget, self._crew)

    def to_the_end(self) -> Report:
        """Prepare, search, confirm and publish."""
        store, spec = self._store, self._store.spec
        with self._in_charge() as prepared:
            self._identify(prepared.identity)
            store.put(FOOTING, Footing(self._lab.runtime.cores, prepared.bench.baseline.runs))
            store.put(MODEL, prepared.bench.model)
            self._forget_rebuilt_finalists(prepared.bench)
            reasons: list[StopReason] = ["budget"] if spec.searches else []
            finished = False
            if spec.searches:
                with suppress(OutOfTime), self._within_budget():
                    study = prepared.study(self._budget, self._crew)
                    Examiner(study).update()
                    reasons = self._search(study)
                    Finals(study).run()
                    finished = had_its_chance(store.trials(), reasons)
            else:
                self._build(prepared.study(self._budget, self._crew))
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
                self._lab.ranges.gathered(report.model_sha256).write(file)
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
            examiner = Examiner(prepared.study(self._budget, self._crew))
            examiner.update()
            finalist = examiner.known(trial) or examiner.vet(trial, Simplified.of(trial))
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
            self._narrator.progress.say("The search had ended; going on from its first open gate.")
            return searched.reasons
        limit = study.spec.trials
        if limit and sum(trial.finished for trial in self._store.trials()) >= limit:
            self._narrator.progress.say(f"The study has its {limit} trials; --trials raises that.")
        self._narrator.stage(f"Searching {len(study.space.free)} knobs")
        self._narrator.progress.say(
            "A trial's + and - are what it has and lacks beside the leader."
        )
        reasons = Search(study).lead()
        self._store.put(SEARCHED, Searched(reasons))
        return reasons

    def _build(self, study: Context) -> None:
        """Take the one recipe that the user gave, as a file or as pins, through the same tests."""
        recipe = self._store.get(GIVEN) or study.space.recipe(weights_in_reach(study.space), {})
        self._narrator.stage(f"Building: {recipe}")
        trial = Search(study).only(recipe)
        if trial.gains:
            changes = study.build(recipe).built.changes
            wanted = dict.fromkeys((*recipe.transforms, *(c.kernel for c in recipe.sites.values())))
            if idle := [name for name in wanted if name not in (*changes, KEEP)]:
                self._narrator.notice(f"These found nothing to change: {', '.join(idle)}.")
            examiner = Examiner(study)
            examiner.update()
            examiner.confirm(examiner.known(trial) or examiner.vet(trial, Simplified.of(trial)))

    def _forget_rebuilt_finalists(self, bench: Bench) -> None:
        """Where this release builds a recipe otherwise, the earlier checks do not hold."""
        finalists = self._store.get(FINALISTS) or []
        kept = [each for each in finalists if not each.outdated or still_builds(bench, each)]
        if len(kept) < len(finalists):
            retired = bundle.retire(self._folder)
            self._store.put(FINALISTS, kept)
            self._narrator.notice(
                "This release builds the earlier finalist differently, so it is examined again."
                + (f" The earlier bundle is now {retired.name}." if retired else "")
            )

    def _publisher(self, bench: Bench) -> Publisher:
        return Publisher(self._store, bench, self._narrator, self._budget, self._within_budget)

    @contextmanager
    def _in_charge(self) -> Iterator[Preparation]:
        """Clear up after a command that was killed, and leave nothing running in turn."""
        with self._crew.joined(self._folder):
            bundle.recover(self._folder)
            yield Preparation(
                self._folder, self._store.spec, self._store, self._lab, self._narrator
            )

    def _within_budget(self) -> AbstractContextManager[None]:
        return self._lab.deadline.within(self._budget.left + GRACE_SHARE * self._budget.seconds)

    def _identify(self, identity: Identity) -> None:
        """Never mix measurements: under a new identity, old recipes are only hints."""
        earlier = self._store.get(IDENTITY)
        if earlier and earlier != identity:
            knobs = [trial.recipe.knobs for trial in best(self._store.trials(), INHERITED)]
            retired = bundle.retire(self._folder)
            self._crew.close()
            self._crew.release("the study began again", everyone=True)
            given = GIVEN.entry(self._store.get(GIVEN))
            self._store.begin_again(given | INHERITANCE.entry(Inheritance(knobs)))
            self._crew.enter()
            self._narrator.notice(
                f"The {' and '.join(earlier.changed(identity))} changed, so the earlier trials "
                "no longer count. A new study starts from their best recipes."
                + (f" Their bundle is now {retired.name}." if retired else "")
            )
        self._store.put(IDENTITY, identity)
