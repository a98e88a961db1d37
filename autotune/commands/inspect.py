"""A look at a model before any study: what it is, where its time goes, what could be tuned."""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Literal

from pydantic import BaseModel

from autotune.builder.cache import BuildCache, Candidate
from autotune.builder.child.model_jobs import read_facts
from autotune.builder.processes import open_processes
from autotune.configs.exchange import check_document
from autotune.errors import InputError
from autotune.evaluate.placement import placer_for
from autotune.evaluate.reference import Reference
from autotune.measure.child import ChildError
from autotune.model.facts import Layer, ModelFacts, Port
from autotune.model.gather import load_feeds
from autotune.objective.rules import Rules
from autotune.space.assemble import check_names
from autotune.space.catalog import Catalog, read_catalog
from autotune.space.potential import worth_trying
from autotune.space.recipe import FREEZE
from autotune.space.space import Space
from autotune.spec import Spec, Value
from autotune.study.budget import Costs
from autotune.study.prepare.probes import probe
from autotune.targets.placement import Placement
from autotune.targets.readback import Hotspot, error_lines, hotspots, plain_error
from autotune.targets.target import Target

_PROFILED_RUNS = 7
_SHOWN = 10
# Finding the knobs tries every transform and loads the model five times: beyond these sizes,
# that takes tens of seconds.
_QUICK_BYTES = 300e6
_QUICK_NODES = 2000
# A run that takes longer needs few repeats.
_SLOW_RUN_SECONDS = 0.2
_SLOW_RUNS = 3


class KnobStatus(BaseModel):
    """A knob, and its evidence or the reason that it is left out."""

    name: str
    included: bool
    evidence: str
    values: tuple[Value, ...] = ()


class Inspection(BaseModel):
    """`problem` says why the model could not be run; hotspots and knobs are then missing.

    `run_seconds` is the time of a default session on the feed of `run_shapes`, and `budget_seconds`
    what a study is likely to need. Both are None where nothing can be timed. `worth_trying` names
    the knobs that could save the most.
    """

    version: Literal[1] = 1
    model: Path
    size: int
    opset: int
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: dict[str, int]
    custom_operators: tuple[str, ...]
    largest_layers: tuple[Layer, ...]
    operator_hotspots: tuple[Hotspot, ...] = ()
    node_hotspots: tuple[Hotspot, ...] = ()
    placement: Placement | None = None
    frozen_placement: Placement | None = None
    log: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    knobs: tuple[KnobStatus, ...] = ()
    worth_trying: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()
    problem: str = ""
    run_seconds: float | None = None
    run_shapes: dict[str, tuple[int, ...]] = {}
    load_seconds: float | None = None
    budget_seconds: int | None = None


def inspect(spec: Spec, *, quick: bool = False) -> Inspection:
    """Inspect the model of a spec, as a study with these settings would see it.

    If `quick`, the knobs of a large model are not looked for, unless the settings are about knobs.
    """
    target = Target.of(spec)
    check_document(target)
    catalog = read_catalog(target.name, spec.space)
    check_names(catalog, spec)
    with open_processes(target) as processes:
        processes.builder.ready()
        start = time.perf_counter()
        model = processes.run(read_facts, spec.model)
        read = time.perf_counter() - start
        found = Inspection(
            model=spec.model,
            size=model.file.size,
            opset=model.opset,
            inputs=model.inputs,
            outputs=model.outputs,
            operators=model.operators,
            custom_operators=model.custom_operators,
            largest_layers=model.largest_layers,
        )
        try:
            builds = BuildCache(processes, model, load_feeds(spec, model))
            found.notices = builds.feeds.notices
            # After a failure, a run of the reference shows whether the model or the target failed.
            with suppress(ChildError):
                if quick and not processes.target.emulated and _can_skip_knobs(spec, model):
                    _measure(builds, spec, read, found)
            if found.run_seconds is None:
                _find_knobs(builds, spec, catalog, found)
                _measure(builds, spec, read, found)
        except ChildError as error:
            found.problem = f"The model does not run on {target.name}: {plain_error(str(error))}."
        except InputError as error:
            # What the user gave must be right. A model that needs more is still described.
            if spec.inputs or spec.dataset or spec.shape or spec.set:
                raise
            found.problem = str(error)
    said = [gap.reason for gap in found.placement.gap] if found.placement else []
    if found.problem or not (found.placement and found.placement.partitions):
        found.advice = tuple(target.profile.advise([found.problem, *found.log, *said]))
    return found


def _can_skip_knobs(spec: Spec, model: ModelFacts) -> bool:
    large = model.file.size > _QUICK_BYTES or sum(model.operators.values()) > _QUICK_NODES
    return large and not (spec.set or spec.allow or spec.space or spec.freeze_shapes)


def _find_knobs(builds: BuildCache, spec: Spec, catalog: Catalog, found: Inspection) -> None:
    processes, model, feeds = builds.processes, builds.model, builds.feeds
    with processes.host_worker() as worker:
        noisy = Reference(processes, worker, model, feeds).random
    random = [name for name in noisy if not Rules.of(spec, model).skips(name)]
    space = probe(builds, spec, catalog, random).space
    found.knobs, found.notices = _knobs(space), (*feeds.notices, *space.notices)
    found.worth_trying = tuple(worth_trying(space))
    if processes.target.offloads and any(knob.transform == FREEZE for knob in space.knobs):
        frozen = builds.build(space.recipe({FREEZE: True}, {}))
        found.frozen_placement = _place(builds, frozen, found)


def _measure(builds: BuildCache, spec: Spec, read: float, found: Inspection) -> None:
    """Place, profile and time a default session. `read` is what reading the model took."""
    processes, model, feeds = builds.processes, builds.model, builds.feeds
    default, feed = builds.original(), feeds.typical
    found.placement = _place(builds, default, found)
    if processes.target.emulated:
        return
    plan, start = default.plan.data(), time.perf_counter()
    with processes.worker() as worker:
        worker.open(model.file, plan | {"options": plan["options"] | {"enable_profiling": True}})
        found.load_seconds = load = time.perf_counter() - start
        runs = _SLOW_RUNS if worker.keep(0, feed, 1)[0] > _SLOW_RUN_SECONDS else _PROFILED_RUNS
        worker.block(0, runs - 1, 0)
        events = [node for run in worker.end_profile() for node in run.nodes]
        with processes.timing_lock.take():
            found.run_seconds = median(worker.block(0, runs, 0))
    found.run_shapes = feed.shapes
    found.operator_hotspots, found.node_hotspots = (
        tuple(hotspots(events, by_operator=by, runs=runs)[:_SHOWN]) for by in (True, False)
    )
    found.budget_seconds = Costs(read, load, found.run_seconds, len(feeds.weights), spec.lossy).full


def _place(builds: BuildCache, candidate: Candidate, found: Inspection) -> Placement:
    processes, model, feed = builds.processes, builds.model, builds.feeds.typical
    placer = placer_for(processes, model.file, feed)
    if not processes.target.offloads:
        return placer.of(candidate)
    with processes.worker() as worker:
        try:
            placer.open(candidate, worker)
            for _ in range(1 if processes.target.emulated else _PROFILED_RUNS):
                worker.run(feed)
            return placer.timed(candidate, worker)
        finally:
            found.log = error_lines(worker.log(), warnings=False)


def _knobs(space: Space) -> tuple[KnobStatus, ...]:
    values = {knob.name: knob.choices for knob in space.knobs}
    values |= {name: (value,) for name, value in space.pinned.items()}
    return tuple(
        KnobStatus(name=name, included=f.holds, evidence=f.text, values=values.get(name, ()))
        for name, f in space.findings.items()
    )
