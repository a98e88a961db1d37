"""Whether a knob has anything to act on in this model, judged from frozen facts."""

from __future__ import annotations

from dataclasses import dataclass, field

from autotune.errors import unknown_name
from autotune.model.case import Case
from autotune.model.facts import ModelFacts
from autotune.model.resize import batch_axes
from autotune.space.arguments import Arguments
from autotune.space.knob import GraphChange, KeepOnCpu, Knob, Optimizer, RuntimeSetting
from autotune.targets.placement import Partition

_NEEDS = (
    *("free_threads", "thread_pool", "free_batch", "branches", "denormals", "padding", "ragged"),
    "arm64",
)


@dataclass(frozen=True)
class Finding:
    """Evidence for a knob, or the reason that there is none."""

    holds: bool
    text: str


@dataclass(frozen=True)
class Site:
    """A node that a kernel could replace, at the shape that it had on a real feed."""

    id: str
    case: Case
    size: int
    variants: tuple[str, ...]


@dataclass(frozen=True)
class Survey:
    """What the transforms and kernels found in the model.

    `findings` is keyed by the name of a transform or kernel, and by `name.parameter` where
    a parameter acts on sites of its own. `blocked` says why no graph can be built at all.
    `touched` names the nodes that each transform changed or removed.
    """

    findings: dict[str, Finding] = field(default_factory=dict)
    sites: dict[str, tuple[Site, ...]] = field(default_factory=dict)
    blocked: str = ""
    touched: dict[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Offload:
    """What the target leaves to the CPU, and what might better be left there.

    `gap` has the operators that it left, with free axes fixed where that is allowed.
    `keepable` has, for each kind of `keeps_on_cpu`, the groups of nodes in question.
    """

    gap: tuple[str, ...] = ()
    keepable: dict[str, tuple[Partition, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Facts:
    """All that knobs are judged on. `arguments` are what transforms are given beside knobs."""

    model: ModelFacts
    survey: Survey
    optimizers: tuple[str, ...]
    config_keys: tuple[str, ...]
    cores: int
    threads: int | None
    offload: Offload = field(default_factory=Offload)
    arguments: Arguments = field(default_factory=dict)
    samples_mix: bool = False
    padding_masks: tuple[str, ...] = ()
    ragged_masks: tuple[str, ...] = ()
    shape_profile: str = ""
    machine: str = ""


def judge(knob: Knob, facts: Facts) -> Finding:
    """Find the evidence for a knob, or the first thing that speaks against it."""
    findings = [_need(need, facts) for need in knob.needs]
    match knob.action:
        case RuntimeSetting("config", key) if key not in facts.config_keys:
            return Finding(False, f"this build of onnxruntime has no key {key}")
        case RuntimeSetting("shape_profile") if not facts.shape_profile:
            return Finding(False, "the model has no free axes, or the feeds differ in rank")
        case Optimizer(name):
            acts = name in facts.optimizers
            verb = "changes" if acts else "leaves"
            findings.append(Finding(acts, f"it {verb} this model's graph"))
        case KeepOnCpu(name):
            count = sum(len(group.nodes) for group in facts.offload.keepable.get(name, ()))
            findings.append(Finding(count > 0, f"it could keep {count or 'no'} nodes on the CPU"))
        case GraphChange(_, name, parameter):
            survey = facts.survey
            whole = survey.findings.get(name, Finding(False, survey.blocked or "not surveyed"))
            findings.append(survey.findings.get(f"{name}.{parameter}", whole))
    against = next((finding for finding in findings if not finding.holds), None)
    return against or Finding(True, "; ".join(f.text for f in findings) or "applies to any model")


def check_need(need: str) -> None:
    """Refuse a kind of evidence that does not exist."""
    if need not in _NEEDS and not need.startswith(("op:", "optimizer:")):
        raise unknown_name("need", need, [*_NEEDS, "op:Conv|MatMul", "optimizer:NAME"])


def _need(need: str, facts: Facts) -> Finding:
    kind, _, listed = need.partition(":")
    names = listed.split("|")
    if kind == "op":
        found = [f"{n} {op}" for op, n in facts.model.operators.items() if op in names]
        return Finding(bool(found), ", ".join(found) or f"the model has no {' or '.join(names)}")
    if kind == "optimizer":
        found = [f"{name} acts" for name in names if name in facts.optimizers]
        return Finding(bool(found), ", ".join(found) or f"{' or '.join(names)} does not act")
    if kind == "free_threads" and facts.threads:
        return Finding(False, f"--threads fixes it at {facts.threads}")
    if kind in ("free_threads", "thread_pool"):
        count = facts.threads or facts.cores
        return Finding(count > 1, f"up to {count} threads" if count > 1 else "there is one thread")
    if kind == "free_batch":
        free = bool(batch_axes(facts.model.inputs))
        if free and facts.samples_mix:
            return Finding(False, "two feeds in one call do not give what they give apart")
        return Finding(free, f"the batch axis is {'free' if free else 'fixed'}")
    if kind == "branches":
        count = facts.model.forks
        return Finding(count > 0, f"{count or 'no'} heavy nodes could run beside others")
    if kind == "denormals":
        count = facts.model.denormal_weights
        return Finding(count > 0, f"{count or 'no'} weights are subnormal")
    if kind == "arm64":
        return Finding(facts.machine.lower() in ("aarch64", "arm64"), f"this is {facts.machine}")
    return _padding(kind, facts)


def _padding(kind: str, facts: Facts) -> Finding:
    if kind == "ragged":
        found = [f"the rows of '{mask}' differ in length" for mask in facts.ragged_masks]
        return Finding(bool(found), ", ".join(found) or "the rows of each batch are about as long")
    found = [f"'{mask}' marks padding" for mask in facts.padding_masks]
    return Finding(bool(found), ", ".join(found) or "no feed ends in padding")
