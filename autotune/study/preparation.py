"""All that comes before the first trial. What a stage has stored, a resume does not redo."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autotune.kernels.cache import Host
from autotune.kernels.seeding import Seeder, Seeds
from autotune.model.calibration import Calibration
from autotune.model.facts import file_hash
from autotune.model.gather import gather_feeds
from autotune.objective.objective import objectives_of
from autotune.objective.task import Task
from autotune.space.catalog import read_catalog
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.store.crew import Crew
from autotune.store.store import Store
from autotune.study.budget import PREPARATION_SHARE, QUANTIZING_PREPARATION_SHARE, Budget
from autotune.study.context import Context
from autotune.study.narrator import Narrator
from autotune.study.openings import wants_size, wants_time
from autotune.study.precision import Preparer, open_ranges, quantizes
from autotune.study.probes import probe
from autotune.study.recollection import Recollection
from autotune.study.state import (
    GIVEN,
    IDENTITY,
    INHERITANCE,
    PROBED,
    SEEDS,
    Identity,
    Inheritance,
    Probed,
)
from autotune.trial.bench import Bench
from autotune.trial.jobs import Census
from autotune.trial.lab import Lab

# How many recipes of earlier studies are tried first.
INHERITED = 3
# Of the time for preparation, when kernels need the rest.
_RANKING_SHARE = 0.75


class Preparation:
    """Creating it reads the model and feeds, and runs the reference and the baseline.

    `admit` sees the identity before anything is run, and may refuse it.
    """

    def __init__(
        self,
        folder: Path,
        spec: Spec,
        store: Store,
        lab: Lab,
        narrator: Narrator,
        admit: Callable[[Identity], None] = lambda _: None,
    ) -> None:
        self._store = store
        self._spec = spec
        self._lab = lab
        self._narrator = narrator
        narrator.stage("Running the reference and the baseline")
        with lab.host_worker() as worker:
            model, task = lab.run(Census(spec.model)), Task.of(spec)
            feeds = gather_feeds(spec, model)
            self.identity = Identity(
                model=model.file.sha256,
                feeds=feeds.sha256,
                toolchain=lab.toolchain,
                processor=lab.hardware,
                evaluator=file_hash(task.file) if task else "",
                libraries=tuple(library.sha256 for library in lab.target.libraries),
            )
            if (earlier := store.get(IDENTITY)) and not earlier.changed(self.identity):
                self.identity = earlier  # Its gates and compiled models are bound to its hash.
            admit(self.identity)
            narrator.notice(*feeds.notices)
            self.bench = Bench(lab, worker, spec, model, feeds, searches=spec.searches)
        open_ranges(self.bench, folder)
        lab.contexts = folder / "compiled" / self.identity.key
        narrator.notice(*self.bench.notices)
        narrator.notice(*(spec.config.notices if spec.config else ()))
        loosened = spec.measure or spec.evaluator or wants_size(spec.aims)
        if loosened and spec.quality == "strict" and spec.searches:
            narrator.notice("Quantization is not searched at --quality strict; `close` allows it.")
        if lab.target.emulated:
            narrator.notice(
                f"{lab.target.name} runs on {lab.target.emulator} here. Placement and outputs are "
                "real; its times are not, so nothing is timed and nothing can be called faster."
            )
        if self.bench.baseline.unfit:
            narrator.notice(f"The baseline will not do: {self.bench.baseline.unfit}.")

    def study(self, budget: Budget, crew: Crew) -> Context:
        """Freeze the space, and calibrate what the cache lacks."""
        start, share = budget.spent, PREPARATION_SHARE
        probed = self._store.get(PROBED)
        if probed is None:
            probed = self._probe()
            self._narrator.notice(*probed.space.notices)
            if quantizes(probed.space) and self._spec.searches:
                share = QUANTIZING_PREPARATION_SHARE
                probed = self._rank(probed, start + share * budget.seconds - budget.spent)
            if self._store.get(INHERITANCE) is None:
                self._store.put(INHERITANCE, self._champions().read())
            self._store.put(PROBED, probed)
        with self._lab.deadline.within(start + share * budget.seconds - budget.spent):
            seeds = self._calibrate(probed)
        return self.context(probed, seeds, budget, crew)

    def context(self, probed: Probed, seeds: Seeds, budget: Budget, crew: Crew) -> Context:
        """Put together a study whose space and seeds are known."""
        return Context(
            spec=self._spec,
            store=self._store,
            crew=crew,
            bench=self.bench,
            objectives=objectives_of(self._spec),
            space=probed.space,
            seeds=seeds,
            budget=budget,
            narrator=self._narrator,
        )

    def remember(self, champion: Recipe) -> None:
        """Leave a champion's knobs in the cache, for the next study of this model to try first."""
        champions = self._champions()
        others = [k for k in (champions.read() or Inheritance()).knobs if k != champion.knobs]
        champions.write(Inheritance([champion.knobs, *others][:INHERITED]))

    def _champions(self) -> Recollection[Inheritance]:
        host = Host.here(self._lab.target, self._lab.runtime)
        return Recollection(Inheritance, [self.bench.model.file.sha256, str(host), self._spec.aims])

    def _probe(self) -> Probed:
        spec, bench = self._spec, self.bench
        if spec.load_calibration:
            self._lab.ranges.adopt(Calibration.read(spec.load_calibration, bench.model.file.sha256))
        catalog = read_catalog(self._lab.target.name, spec.space)
        if recipe := self._store.get(GIVEN):
            knobs = tuple(knob for knob in catalog.knobs if knob.name in recipe.knobs)
            return Probed(Space(knobs, recipe.knobs, {}, {}), {})
        self._narrator.stage("Finding the knobs that act on this model")
        random = bench.checker.random_outputs
        return probe(
            self._lab, spec, catalog, bench.model, bench.feeds, random, bench.amplification
        )

    def _rank(self, probed: Probed, seconds: float) -> Probed:
        if wants_size(self._spec.aims) or not self._lab.target.emulated:
            self._narrator.stage("Finding the nodes that bear quantization")
        share = _RANKING_SHARE if wants_time(self._spec.aims) else 1
        with self._lab.deadline.within(share * seconds):
            space = Preparer(self.bench, self._spec, probed.space).run()
        for note in space.precision_notes:
            self._narrator.progress.say(note)
        return replace(probed, space=space)

    def _calibrate(self, probed: Probed) -> Seeds:
        if not (wants_time(self._spec.aims) and self._spec.searches) or self._lab.target.emulated:
            return Seeds()
        seeds = self._store.get(SEEDS)
        if seeds is None or not seeds.complete:
            self._narrator.stage("Calibrating kernels")
            host = Host.here(self._lab.target, self._lab.runtime)
            seeds = Seeder(self._lab, probed.space, probed.shares, host).run()
            self._store.put(SEEDS, seeds)
            self._narrator.notice(*seeds.notices)
            self._narrator.progress.say(
                f"{seeds.cached} timings were cached, {seeds.measured} are new"
            )
        return seeds
