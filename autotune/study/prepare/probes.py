"""Gathering the facts that knobs are judged on."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from autotune.builder.cache import BuildCache
from autotune.builder.child.amplification_job import Amplification
from autotune.builder.child.build_jobs import (
    build_recipe,
    list_extensions,
    survey_kernels,
    survey_quantization,
    survey_transform,
)
from autotune.builder.child.quantization_jobs import node_names
from autotune.builder.processes import Processes
from autotune.errors import unknown_name
from autotune.evaluate.batching import is_batch
from autotune.measure.child import ChildError
from autotune.measure.client import WorkerClient
from autotune.model.facts import ModelFacts
from autotune.model.feeds import Feed
from autotune.model.padding import ragged_masks, trimmable_masks
from autotune.model.resize import bound_shapes
from autotune.objective.rules import Rules
from autotune.space.arguments import (
    FREEZE,
    SPLIT,
    Arguments,
    from_stored,
    padding_arguments,
    shape_text,
)
from autotune.space.assemble import assemble, wanted
from autotune.space.catalog import Catalog
from autotune.space.evidence import Facts, Finding, Offload, Survey
from autotune.space.from_plugins import plugin_failures, study_plugins
from autotune.space.knob import Knob
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import KEEP, Recipe
from autotune.spec import Spec
from autotune.study.prepare.model_cache import ModelCache
from autotune.study.prepare.offload import probe_offload
from autotune.study.state import Probed
from autotune.targets.plan import Setting
from autotune.targets.readback import VERBOSE, acting_optimizers, hotspots, plain_error

_PROFILED_RUNS = 3


@dataclass(frozen=True)
class _Surveyed:
    survey: Survey
    shares: dict[str, float]
    optimizers: tuple[str, ...]


def probe(
    builds: BuildCache,
    spec: Spec,
    catalog: Catalog,
    random: Sequence[str],
    amplification: Amplification | None = None,
) -> Probed:
    """Freeze the space of a model, whose outputs named in `random` cannot be checked."""
    processes, model, feeds = builds.processes, builds.model, builds.feeds
    knobs = [knob for knob in catalog.knobs if wanted(knob, catalog, spec)]
    graph_knobs = [knob for knob in knobs if knob.stage == "graph"]
    _check_actions(knobs, processes.runtime.options, *processes.run(list_extensions))
    arguments: Arguments = {}
    if amplification and amplification.last:
        arguments[KEEP] = dict.fromkeys(amplification.last, True)
    if any(knob.transform == FREEZE for knob in knobs):
        arguments[FREEZE] = bound_shapes(model.inputs, (*feeds.search, *feeds.held_out))
    # A provider that compiles for fixed shapes cannot take a length that depends on values.
    padded = () if processes.target.profile.compiles else feeds.search
    masks, ragged = trimmable_masks(model.inputs, padded), ragged_masks(model.inputs, padded)
    if masks or ragged:
        given = padding_arguments(masks, ragged, Rules.of(spec, model).masks)
        arguments |= {k.transform: given[k.transform] for k in knobs if k.transform in given}
    offload = Offload()
    if processes.target.offloads:
        exact = (k for k in knobs if k.first and not (k.lossy or k.parameter))
        rewrites = [
            k.transform for k in exact if k.transform and k.transform != FREEZE and not k.needs
        ]
        frozen = {name: own for name, own in arguments.items() if name == FREEZE}
        offload = probe_offload(builds, frozen, rewrites)
        arguments[SPLIT] = {"operators": list(offload.gap)}
    with processes.worker() as worker:
        keys = worker.known_keys([knob.config for knob in catalog.knobs if knob.config])
        tools = processes.toolchain | study_plugins(spec, graph_knobs)
        where = [tools, processes.hardware, processes.target.plan().data()]
        what = [model.file.sha256, feeds.typical.digest(), random, arguments]
        earlier = ModelCache(
            _Surveyed, "_Surveyed", [where, what, [k.model_dump() for k in graph_knobs]]
        )
        if (found := earlier.read()) is None:
            optimizers = _optimizers(processes, worker, model)
            worker.close()
            kept = set(amplification.kept if amplification else ())
            survey, shares = _survey(processes, model, feeds.typical, random, kept)
            failed = survey.blocked or _add_transforms(survey, builds, graph_knobs, arguments)
            found = _Surveyed(survey, shares, optimizers)
            # A failure may be a time-out, which the next study need not meet.
            if not failed:
                earlier.write(found)
    if spec.exclude and not found.survey.blocked:
        names = processes.run(node_names, model.file)
        for name in sorted(set(spec.exclude) - set(names)):
            raise unknown_name("node in --exclude", name, names)
    facts = Facts(
        model=model,
        survey=found.survey,
        optimizers=found.optimizers,
        config_keys=keys,
        cores=processes.runtime.cores,
        threads=spec.threads,
        offload=offload,
        arguments=arguments,
        padding_masks=masks,
        ragged_masks=ragged,
        samples_mix=any(k.serving == "batch" for k in knobs)
        and not is_batch(processes, model, feeds),
    )
    space = assemble(catalog, facts, spec)
    notices = [
        f"The feeds differ in size, so --freeze-shapes leaves '{name}' at {shape_text(shape)}."
        for name, shape in arguments.get(FREEZE, {}).items()
        if None in shape
    ] + plugin_failures(space.findings)
    return Probed(replace(space, notices=(*space.notices, *notices)), found.shares)


def _check_actions(
    knobs: Sequence[Knob], options: Sequence[str], transforms: Sequence[str], kernels: Sequence[str]
) -> None:
    """Refuse a misspelt action in a user's catalog, which would cost a trial at every draw."""
    known = {"option": options, "transform": (*transforms, QUANTIZE), "kernel": kernels}
    for knob in knobs:
        for action, names in known.items():
            if (name := getattr(knob, action)) and name not in names:
                raise unknown_name(f"{action} of the knob {knob.name},", name, names)


def _optimizers(processes: Processes, worker: WorkerClient, model: ModelFacts) -> tuple[str, ...]:
    """Name the optimizers that change this model, and that stop when they are switched off."""

    def acting(disabled: Sequence[str]) -> tuple[str, ...]:
        seen = len(worker.log())
        settings = [VERBOSE, *(Setting("disabled_optimizer", name) for name in disabled)]
        # After a failure the log still names those that acted, and one of them may be at fault.
        with suppress(ChildError):
            worker.open(model.file, processes.target.plan(settings).data())
        return acting_optimizers(worker.log()[seen:])

    found = acting(())
    stubborn = acting(found) if found and worker.alive else ()
    return tuple(name for name in found if name not in stubborn)


def _survey(
    processes: Processes,
    model: ModelFacts,
    feed: Feed,
    random: Sequence[str],
    kept: set[str],
) -> tuple[Survey, dict[str, float]]:
    if random:
        return Survey(blocked=f"'{random[0]}' is random, so a changed graph cannot be checked"), {}
    try:
        with processes.host_worker() as worker:
            normalized = processes.run(
                build_recipe, model, Recipe(), processes.scratch / "normalized.onnx"
            ).file
            plan = processes.target.reference_plan().data()
            events = worker.profile(normalized, plan, feed, _PROFILED_RUNS)
        for name in (normalized.path.name, *normalized.weights):
            (processes.scratch / name).unlink()
        shapes = {e.name: e.inputs[0] for e in events if e.inputs and e.name not in kept}
        survey = processes.run(survey_kernels, model.file, shapes)
    except ChildError as error:
        return Survey(blocked=f"the graph cannot be rewritten: {plain_error(str(error))}"), {}
    sites = {site.id for sites in survey.sites.values() for site in sites}
    spots = hotspots(events, by_operator=False, runs=_PROFILED_RUNS)
    return survey, {spot.name: spot.share for spot in spots if spot.name in sites}


def _add_transforms(
    survey: Survey, builds: BuildCache, knobs: Sequence[Knob], arguments: Arguments
) -> bool:
    """Try each transform after the exact ones of the first trial, and tell whether any failed."""
    processes, model, findings, failed = builds.processes, builds.model, survey.findings, False
    earlier = {name: own for name, own in arguments.items() if name == KEEP}
    order = [*processes.run(list_extensions)[0], QUANTIZE]
    for name in sorted({knob.transform for knob in knobs if knob.transform}, key=order.index):
        own = [knob for knob in knobs if knob.transform == name]
        switches = tuple(k.parameter for k in own if k.parameter and not k.unless)
        defaults = from_stored({name: {k.parameter: k.default for k in own if k.parameter}})
        settings = arguments.get(name, {}) | defaults[name]
        transforms = earlier | {name: settings | dict.fromkeys(switches, True)}
        try:
            if name == QUANTIZE:
                findings |= processes.run(survey_quantization, model.file, earlier).findings
            else:
                found = processes.run(survey_transform, model.file, name, transforms, switches)
                findings |= found.findings
        except ChildError as error:
            findings[name] = Finding(False, f"it fails on this model: {plain_error(str(error))}")
            failed = True
        if findings[name].holds and any(k.first and not k.lossy for k in own):
            earlier = transforms
    return failed
