"""Gathering the facts that knobs are judged on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from autotune.builder.cache import BuildCache
from autotune.builder.child.amplification_job import Amplification
from autotune.builder.child.build_jobs import (
    list_extensions,
    survey_kernels,
    survey_quantization,
    survey_transform,
)
from autotune.builder.child.quantization_jobs import node_names
from autotune.errors import unknown_name
from autotune.evaluate.batching import is_batch
from autotune.measure.child import HUGE_PAGES, ChildError
from autotune.measure.client import WorkerClient
from autotune.measure.replies import NodeRun
from autotune.model.padding import ragged_masks, trimmable_masks
from autotune.model.resize import bound_shapes, shape_profile
from autotune.native.settings import NATIVE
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
from autotune.space.potential import touched_share
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import KEEP, Recipe
from autotune.spec import Spec
from autotune.study.prepare.model_cache import ModelCache
from autotune.study.prepare.native import native_arguments, survey_native
from autotune.study.prepare.offload import probe_offload
from autotune.study.state import Probed
from autotune.targets.plan import Setting
from autotune.targets.readback import VERBOSE, acting_optimizers, hotspots, plain_error

_PROFILED_RUNS = 3
_TIMES = ("latency", "tail", "throughput")


@dataclass(frozen=True)
class _Surveyed:
    survey: Survey
    shares: dict[str, float]
    operator_shares: dict[str, float]
    optimizers: tuple[str, ...]


def probe(
    builds: BuildCache,
    spec: Spec,
    catalog: Catalog,
    random: Sequence[str],
    amplification: Amplification | None = None,
    seconds: float = math.inf,
) -> Probed:
    """Freeze the space of a model, whose outputs named in `random` cannot be checked.

    After some `seconds`, transforms outside the first recipe join the space without a probe.
    """
    end = builds.processes.clock.spent + seconds
    processes, model, feeds = builds.processes, builds.model, builds.feeds
    knobs = [knob for knob in catalog.knobs if wanted(knob, catalog, spec)]
    graph_knobs = [knob for knob in knobs if knob.stage == "graph"]
    _check_actions(knobs, processes.runtime.options, *processes.run(list_extensions))
    # A provider that compiles for fixed shapes cannot take a length that depends on values.
    padded = () if processes.target.profile.compiles else feeds.search
    masks, ragged = trimmable_masks(model.inputs, padded), ragged_masks(model.inputs, padded)
    padding = (
        padding_arguments(masks, ragged, Rules.of(spec, model).masks) if masks or ragged else {}
    )
    arguments = _arguments(builds, knobs, padding, amplification)
    offload = Offload()
    if processes.target.offloads:
        exact = (k for k in knobs if k.first and not (k.lossy or k.parameter))
        rewrites = [
            k.transform for k in exact if k.transform and k.transform != FREEZE and not k.needs
        ]
        frozen = {name: own for name, own in arguments.items() if name == FREEZE}
        offload = probe_offload(builds, frozen, rewrites)
        arguments[SPLIT] = {"operators": list(offload.gap)}
    with processes.worker(allocator=HUGE_PAGES) as worker:
        keys = worker.known_keys([knob.config for knob in catalog.knobs if knob.config])
        tools = processes.toolchain | study_plugins(spec, graph_knobs)
        where = [tools, processes.hardware, processes.target.plan().data()]
        what = [model.file.sha256, feeds.typical.digest(), random, arguments]
        earlier = ModelCache(
            _Surveyed, "_Surveyed", [where, what, [k.model_dump() for k in graph_knobs]]
        )
        if (found := earlier.read()) is None:
            optimizers: tuple[str, ...] = ()
            if any(knob.optimizer for knob in catalog.knobs):
                optimizers = _optimizers(builds, worker)
            worker.close()
            kept = set(amplification.kept if amplification else ())
            survey, events = _survey(
                builds, random, kept, profiles=any(k.kernel for k in catalog.knobs)
            )
            failed = survey.blocked or _add_transforms(survey, builds, graph_knobs, arguments, end)
            shares, by_operator = (
                {
                    spot.name: spot.share
                    for spot in hotspots(events, by_operator=by, runs=_PROFILED_RUNS)
                }
                for by in (False, True)
            )
            found = _Surveyed(survey, shares, by_operator, optimizers)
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
        shape_profile=shape_profile(model.inputs, feeds),
        machine=processes.runtime.machine,
        samples_mix=any(k.serving == "batch" for k in knobs)
        and not is_batch(processes, model, feeds),
    )
    space = assemble(catalog, facts, spec)
    notices = [
        f"The feeds differ in size, so --freeze-shapes leaves '{name}' at {shape_text(shape)}."
        for name, shape in arguments.get(FREEZE, {}).items()
        if None in shape
    ] + plugin_failures(space.findings)
    if found.shares and processes.target.local and all(map(_TIMES.__contains__, spec.aims)):
        known = found.survey, found.shares, found.operator_shares
        space = replace(space, shares={k.name: touched_share(k, *known) for k in space.knobs})
    sites = {site.id for sites in space.sites.values() for site in sites}
    shares = {name: share for name, share in found.shares.items() if name in sites}
    if NATIVE in spec.allow and not space.findings[NATIVE].holds:
        notices.append(f"Native kernels are not used: {space.findings[NATIVE].text}.")
    return Probed(replace(space, notices=(*space.notices, *notices)), shares)


def _arguments(
    builds: BuildCache,
    knobs: Sequence[Knob],
    padding: Arguments,
    amplification: Amplification | None,
) -> Arguments:
    """Work out what transforms are given beside their knobs."""
    used, feeds = [knob.transform for knob in knobs], builds.feeds
    arguments: Arguments = {}
    if amplification and amplification.last:
        arguments[KEEP] = dict.fromkeys(amplification.last, True)
    if FREEZE in used:
        arguments[FREEZE] = bound_shapes(builds.model.inputs, (*feeds.search, *feeds.held_out))
    if NATIVE in used:
        arguments[NATIVE] = native_arguments(builds)
    return arguments | {name: padding[name] for name in used if name and name in padding}


def _check_actions(
    knobs: Sequence[Knob], options: Sequence[str], transforms: Sequence[str], kernels: Sequence[str]
) -> None:
    """Refuse a misspelt action in a user's catalog, which would cost a trial at every draw."""
    known = {"option": options, "transform": (*transforms, QUANTIZE), "kernel": kernels}
    for knob in knobs:
        for action, names in known.items():
            if (name := getattr(knob, action)) and name not in names:
                raise unknown_name(f"{action} of the knob {knob.name},", name, names)


def _optimizers(builds: BuildCache, worker: WorkerClient) -> tuple[str, ...]:
    """Name the optimizers that change this model, and that stop when they are switched off."""
    target = builds.processes.target
    file = builds.build(Recipe(), shared=target.local).file

    def acting(disabled: Sequence[str]) -> tuple[str, ...]:
        seen = len(worker.log())
        settings = [VERBOSE, *(Setting("disabled_optimizer", name) for name in disabled)]
        # After a failure the log still names those that acted, and one of them may be at fault.
        with suppress(ChildError):
            worker.open(file, target.plan(settings).data())
        return acting_optimizers(worker.log()[seen:])

    found = acting(())
    stubborn = acting(found) if found and worker.alive else ()
    return tuple(name for name in found if name not in stubborn)


def _survey(
    builds: BuildCache, random: Sequence[str], kept: set[str], *, profiles: bool
) -> tuple[Survey, list[NodeRun]]:
    """Profile the normalized graph node by node, and find the kernels' sites."""
    processes, model, events = builds.processes, builds.model, []
    if random:
        return Survey(blocked=f"'{random[0]}' is random, so a changed graph cannot be checked"), []
    try:
        if profiles:
            with processes.host_worker() as worker:
                plan = processes.target.reference_plan().data()
                events = worker.profile(
                    builds.normalized(), plan, builds.feeds.typical, _PROFILED_RUNS
                )
        shapes = {e.name: e.inputs[0] for e in events if e.inputs and e.name not in kept}
        return processes.run(survey_kernels, model.file, shapes), events
    except ChildError as error:
        return Survey(blocked=f"the graph cannot be rewritten: {plain_error(str(error))}"), []


def _add_transforms(
    survey: Survey, builds: BuildCache, knobs: Sequence[Knob], arguments: Arguments, end: float
) -> bool:
    """Try each transform after those of the first trial, and tell whether any was left open."""
    processes, model, findings, failed = builds.processes, builds.model, survey.findings, False
    earlier = {name: own for name, own in arguments.items() if name == KEEP}
    order = [*processes.run(list_extensions)[0], QUANTIZE]
    for name in sorted({knob.transform for knob in knobs if knob.transform}, key=order.index):
        own = [knob for knob in knobs if knob.transform == name]
        switches = tuple(
            k.parameter for k in own if k.parameter and k.type == "bool" and not k.unless
        )
        defaults = from_stored({name: {k.parameter: k.default for k in own if k.parameter}})
        settings = arguments.get(name, {}) | defaults[name]
        transforms = earlier | {name: settings | dict.fromkeys(switches, True)}
        first = any(k.first and not k.lossy for k in own)
        try:
            if processes.clock.spent > end and not first and name != QUANTIZE:
                findings[name], failed = Finding(True, "there was no time to look for it"), True
            elif name == NATIVE:
                findings[name] = survey_native(builds, transforms)
            elif name == QUANTIZE:
                findings |= processes.run(survey_quantization, model.file, earlier).findings
            else:
                found = processes.run(survey_transform, model.file, name, transforms, switches)
                findings |= found.findings
                survey.touched.update(found.touched)
        except ChildError as error:
            findings[name] = Finding(False, f"it fails on this model: {plain_error(str(error))}")
            failed = True
        if findings[name].holds and first and name != NATIVE:
            earlier = transforms
    return failed
