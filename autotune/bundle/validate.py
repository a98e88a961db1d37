"""`autotune validate`: any two models, whoever made them."""

from __future__ import annotations

from pathlib import Path

from autotune.builder.cache import BuildCache, Candidate
from autotune.builder.child.build_jobs import Built
from autotune.builder.child.model_jobs import find_structure_error, read_facts
from autotune.builder.processes import open_processes
from autotune.bundle.compare import Validation, compare
from autotune.evaluate.setup import make_evaluator
from autotune.model.facts import ModelFacts, Port
from autotune.model.gather import load_feeds
from autotune.objective.objective import objectives_of
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.targets.target import Target


def validate_models(spec: Spec, candidate: Path) -> Validation:
    """Judge a candidate against the spec's model: structure, interface, numerics, then time."""
    objective = objectives_of(spec)[0]
    with open_processes(Target.of(spec)) as processes:
        model, other = processes.run(read_facts, spec.model), processes.run(read_facts, candidate)
        feeds = load_feeds(spec, model)
        if flaw := processes.run(find_structure_error, candidate):
            return Validation.wrong("structure", flaw)
        if change := _interface_change(model, other, frozen=spec.freeze_shapes):
            return Validation.wrong("interface", change)
        with processes.host_worker() as host:
            builds = BuildCache(processes, model, feeds)
            evaluator = make_evaluator(builds, spec, host, searches=False)
        lossy = (other.quantized, other.float16) != (model.quantized, model.float16)
        built = Built(other.file, inputs=other.inputs * spec.freeze_shapes)
        contender = Candidate(Recipe(lossy=lossy), built, processes.target.plan())
        notices = [*feeds.notices, *evaluator.conditions.notices]
        if unfit := evaluator.conditions.baseline.unfit:
            notices.append(f"The baseline itself cannot be used: {unfit}.")
        found = compare(evaluator, contender, objective)
        return found.model_copy(update={"notices": tuple(notices)})


def _interface_change(model: ModelFacts, other: ModelFacts, *, frozen: bool) -> str:
    """Tools rename axes and infer an output's sizes as they like, and that changes no caller."""
    sides = ("input", model.inputs, other.inputs), ("output", model.outputs, other.outputs)
    for kind, before, after in sides:
        # Callers pass inputs by name, and get outputs by position.
        order = sorted if kind == "input" else list
        was, now = (order([port.name for port in ports]) for ports in (before, after))
        if was != now:
            return f"its {kind}s are {', '.join(now) or 'none'}, not {', '.join(was)}"
        ports = {port.name: port for port in after}
        for port in before:
            new = ports[port.name]
            if new.dtype != port.dtype or (kind == "input" and not _takes(new, port, frozen)):
                hint = "; --freeze-shapes allows that" if new.fits(port) else ""
                return f"its {kind} '{port.name}' is {new}, not {port}{hint}"
    return ""


def _takes(new: Port, old: Port, frozen: bool) -> bool:
    """Tell whether an input still takes every shape that it took, or a frozen one of them."""
    return old.fits(new) or (frozen and new.fits(old))
