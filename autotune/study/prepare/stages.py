"""All that comes before the first trial. What a stage has stored, a resume does not redo."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autotune.builder.child.model_jobs import read_facts
from autotune.builder.processes import Processes
from autotune.evaluate.evaluator import Bench
from autotune.kernels.cache import Host
from autotune.kernels.study_calibration import KernelCalibration, KernelCalibrator
from autotune.model.calibration import Calibration
from autotune.model.facts import file_hash
from autotune.model.gather import gather_feeds
from autotune.objective.objective import objectives_of
from autotune.objective.task import Task
from autotune.space.catalog import read_catalog
from autotune.space.from_plugins import study_plugins
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.store.membership import Membership
from autotune.store.store import Store
from autotune.study.announcer import Announcer
from autotune.study.budget import PREPARATION_SHARE, QUANTIZING_PREPARATION_SHARE, Budget
from autotune.study.context import Context
from autotune.study.prepare.model_cache import ModelCache
from autotune.study.prepare.probes import probe
from autotune.study.prepare.quantization import QuantizationPlanner, open_ranges, quantizes
from autotune.study.search.initial_recipes import wants_size, wants_time
from autotune.study.state import (
    EARLIER_RECIPES,
    GIVEN,
    IDENTITY,
    KERNEL_CALIBRATION,
    PROBED,
    EarlierRecipes,
    Identity,
    Probed,
    require_study_plugins,
)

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
        processes: Processes,
        announcer: Announcer,
        admit: Callable[[Identity], None] = lambda _: None,
    ) -> None:
        self._store = store
        self._spec = spec
        self._processes = processes
        self._announcer = announcer
        announcer.stage("Running the reference and the baseline")
        with processes.host_worker() as worker:
            model, task = processes.run(read_facts, spec.model), Task.of(spec)
            feeds = gather_feeds(spec, model)
            self.identity = Identity(
                model=model.file.sha256,
                feeds=feeds.sha256,
                toolchain=processes.toolchain | require_study_plugins(store) | study_plugins(spec),
                processor=processes.hardware,
                evaluator=file_hash(task.file) if task else "",
                libraries=tuple(library.sha256 for library in processes.target.libraries),
            )
            if (earlier := store.get(IDENTITY)) and not earlier.changed(self.identity):
                self.identity = earlier  # Its gates and compiled models are bound to its hash.
            admit(self.identity)
            announcer.notice(*feeds.notices)
            self.bench = Bench(processes, worker, spec, model, feeds, searches=spec.searches)
        open_ranges(self.bench, folder)
        processes.contexts = folder / "compiled" / self.identity.key
        announcer.notice(*self.bench.notices)
        announcer.notice(*(spec.config.notices if spec.config else ()))
        loosened = spec.measure or spec.evaluator or wants_size(spec.aims)
        if loosened and spec.quality == "strict" and spec.searches:
            announcer.notice("Quantization is not searched at --quality strict; `close` allows it.")
        if processes.target.emulated:
            announcer.notice(
                f"{processes.target.name} runs on {processes.target.emulator} here. "
                "Placement and outputs are "
                "real; its times are not, so nothing is timed and nothing can be called faster."
            )
        if self.bench.baseline.unfit:
            announcer.notice(f"The baseline will not do: {self.bench.baseline.unfit}.")

    def study(self, budget: Budget, membership: Membership) -> Context:
        """Freeze the space, and calibrate what the cache lacks."""
        start, share = budget.spent, PREPARATION_SHARE
        probed = self._store.get(PROBED)
        if probed is None:
            probed = self._probe()
            self._add_plugins(probed.space)
            self._announcer.notice(*probed.space.notices)
            if quantizes(probed.space) and self._spec.searches:
                share = QUANTIZING_PREPARATION_SHARE
                probed = self._rank(probed, start + share * budget.seconds - budget.spent)
            if self._store.get(EARLIER_RECIPES) is None:
                self._store.put(EARLIER_RECIPES, self._champions().read())
            self._store.put(PROBED, probed)
        with self._processes.clock.within(start + share * budget.seconds - budget.spent):
            seeds = self._calibrate(probed)
        return self.context(probed, seeds, budget, membership)

    def context(
        self, probed: Probed, seeds: KernelCalibration, budget: Budget, membership: Membership
    ) -> Context:
        """Put together a study whose space and seeds are known."""
        return Context(
            spec=self._spec,
            store=self._store,
            membership=membership,
            bench=self.bench,
            objectives=objectives_of(self._spec),
            space=probed.space,
            seeds=seeds,
            budget=budget,
            announcer=self._announcer,
        )

    def remember(self, champion: Recipe) -> None:
        """Leave a champion's knobs in the cache, for the next study of this model to try first."""
        champions = self._champions()
        others = [k for k in (champions.read() or EarlierRecipes()).knobs if k != champion.knobs]
        champions.write(EarlierRecipes([champion.knobs, *others][:INHERITED]))

    def _add_plugins(self, space: Space) -> None:
        """A plugin joins the identity once it has a knob in the space, so others never count."""
        toolchain = self.identity.toolchain | study_plugins(self._spec, space.knobs)
        self.identity = replace(self.identity, toolchain=toolchain)
        self._store.put(IDENTITY, self.identity)
        self._processes.contexts = self._processes.contexts.with_name(self.identity.key)

    def _champions(self) -> ModelCache[EarlierRecipes]:
        host = Host.here(self._processes.target, self._processes.runtime)
        return ModelCache(
            EarlierRecipes, [self.bench.model.file.sha256, str(host), self._spec.aims]
        )

    def _probe(self) -> Probed:
        spec, bench = self._spec, self.bench
        if spec.load_calibration:
            self._processes.ranges.adopt(
                Calibration.read(spec.load_calibration, bench.model.file.sha256)
            )
        catalog = read_catalog(self._processes.target.name, spec.space)
        if recipe := self._store.get(GIVEN):
            knobs = tuple(knob for knob in catalog.knobs if knob.name in recipe.knobs)
            return Probed(Space(knobs, recipe.knobs, {}, {}), {})
        self._announcer.stage("Finding the knobs that act on this model")
        random = bench.checker.random_outputs
        return probe(
            self._processes, spec, catalog, bench.model, bench.feeds, random, bench.amplification
        )

    def _rank(self, probed: Probed, seconds: float) -> Probed:
        if wants_size(self._spec.aims) or not self._processes.target.emulated:
            self._announcer.stage("Finding the nodes that bear quantization")
        share = _RANKING_SHARE if wants_time(self._spec.aims) else 1
        with self._processes.clock.within(share * seconds):
            space = QuantizationPlanner(self.bench, self._spec, probed.space).run()
        for note in space.precision_notes:
            self._announcer.progress.say(note)
        return replace(probed, space=space)

    def _calibrate(self, probed: Probed) -> KernelCalibration:
        if (
            not (wants_time(self._spec.aims) and self._spec.searches)
            or self._processes.target.emulated
        ):
            return KernelCalibration()
        seeds = self._store.get(KERNEL_CALIBRATION)
        if seeds is None or not seeds.complete:
            self._announcer.stage("Calibrating kernels")
            host = Host.here(self._processes.target, self._processes.runtime)
            seeds = KernelCalibrator(self._processes, probed.space, probed.shares, host).run()
            self._store.put(KERNEL_CALIBRATION, seeds)
            self._announcer.notice(*seeds.notices)
            self._announcer.progress.say(
                f"{seeds.cached} timings were cached, {seeds.measured} are new"
            )
        return seeds
