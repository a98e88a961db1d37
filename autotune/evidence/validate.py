"""`autotune validate`: any two models, whoever made them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from autotune.evidence.judge import Validation, judge
from autotune.model.facts import ModelFacts, Port
from autotune.model.gather import gather_feeds
from autotune.objective.objective import objectives_of
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.targets.target import Target
from autotune.trial.bench import Bench
from autotune.trial.jobs import Built, Census
from autotune.trial.lab import Candidate, temporary_lab


@dataclass(frozen=True)
class FindFlaw:
    """Say how a model's graph is not well formed, or return ""."""

    path: Path

    def run(self) -> str:
        from autotune.model.load import load
        from autotune.model.structure import flaw

        return flaw(load(self.path))


def validate_models(spec: Spec, candidate: Path) -> Validation:
    """Judge a candidate against the spec's model: structure, interface, numerics, then time."""
    objective = objectives_of(spec)[0]
    with temporary_lab(Target.of(spec)) as lab:
        model, other = lab.run(Census(spec.model)), lab.run(Census(candidate))
        feeds = gather_feeds(spec, model)
        if flaw := lab.run(FindFlaw(candidate)):
            return Validation.wrong("structure", flaw)
        if change := _interface_change(model, other, frozen=spec.freeze_shapes):
            return Validation.wrong("interface", change)
        with lab.host_worker() as worker:
            bench = Bench(lab, worker, spec, model, feeds, searches=False)
        lossy = (other.quantized, other.float16) != (model.quantized, model.float16)
        built = Built(other.file, inputs=other.inputs * spec.freeze_shapes)
        contender = Candidate(Recipe(lossy=lossy), built, lab.target.plan())
        notices = [*feeds.notices, *bench.notices]
        if bench.baseline.unfit:
            notices.append(f"The baseline itself will not do: {bench.baseline.unfit}.")
        return judge(bench, contender, objective).model_copy(update={"notices": tuple(notices)})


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
