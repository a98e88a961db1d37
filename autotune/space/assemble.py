"""From catalogs, facts and the user's settings to the space of one study."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from autotune.errors import InputError, unknown_name
from autotune.native.compiler import compiler_version
from autotune.native.settings import NATIVE
from autotune.space.catalog import Catalog
from autotune.space.evidence import Facts, Finding, judge
from autotune.space.knob import Knob, Optimizer, RuntimeSetting, Serving
from autotune.space.recipe import FREEZE
from autotune.space.space import MILLION, Space
from autotune.spec import OwnSession, Spec, Value
from autotune.targets.document import is_read, lookup
from autotune.targets.profile import Profile, profiles, target_name
from autotune.targets.target import Target

_EACH_OPTIMIZER = "*"
_THREADS = "intra_op_num_threads"
_LEVEL, _HIGHEST_LEVEL = "graph_optimization_level", "ORT_ENABLE_ALL"


def assemble(catalog: Catalog, facts: Facts, spec: Spec) -> Space:
    """Decide for every knob whether it is searched, pinned or left out."""
    known = {knob.name: knob for entry in catalog.knobs for knob in _with_values(entry, facts)}
    known = {name: _from_own_level(knob, spec) for name, knob in known.items()}
    # Another tool's file cannot know what acts on this model, so its pins may come to nothing.
    unused = [
        name
        for name, value in _imported(spec).items()
        if name not in known
        or (not judge(known[name], facts).holds and known[name].parse(value) != known[name].default)
    ]
    given = {name: value for name, value in spec.set.items() if name not in unused}
    for name in (*given, *spec.allow):
        if name not in known:
            raise unknown_name("knob", name, known)
    pinned = _pins(known, given)
    findings = {}
    for name, knob in known.items():
        reason = _ruled_out(knob, spec)
        finding = Finding(False, reason) if reason else judge(knob, facts)
        if name in pinned:
            if not finding.holds and pinned[name] != knob.default:
                raise InputError(f"Cannot set '{name}': {finding.text}.")
        elif knob.catalog not in catalog.searched and not allowed(knob, spec):
            finding = Finding(False, f"--space leaves out {knob.catalog}")
        elif finding.holds and knob.idle:
            finding = Finding(False, knob.idle)
        elif finding.holds and len(knob.choices) == 1:
            finding = Finding(False, "it has only one value here")
        findings[name] = finding
    fixed = {n: k.default for n, k in known.items() if not findings[n].holds} | pinned
    for name, knob in known.items():
        if findings[name].holds and not knob.active(fixed):
            findings[name] = Finding(False, f"it depends on {', '.join(knob.unless)}")
    notice = f"These settings of --config have nothing to act on: {', '.join(unused)}."
    return Space(
        knobs=tuple(knob for name, knob in known.items() if findings[name].holds),
        pinned={name: value for name, value in pinned.items() if findings[name].holds},
        findings=findings,
        sites=facts.survey.sites,
        excluded=spec.exclude,
        arguments=facts.arguments,
        keepable=facts.offload.keepable,
        notices=(notice,) if unused else (),
    )


def wanted(knob: Knob, catalog: Catalog, spec: Spec) -> bool:
    """Tell whether a knob could join the space, and so is worth a probe."""
    pins = [other for other in catalog.knobs if other.name in spec.set]
    pinned = any(other is knob or knob.name in other.unless for other in pins)
    searched = knob.catalog in catalog.searched or allowed(knob, spec)
    return (pinned or searched) and not _ruled_out(knob, spec)


def check_names(catalog: Catalog, spec: Spec) -> None:
    """Refuse misspelt knobs, and those that the settings rule out, before any model is loaded."""
    known = {knob.name: knob for knob in catalog.knobs}
    families = tuple(f"{k.name}." for k in catalog.knobs if k.optimizer == _EACH_OPTIMIZER)
    for name in (*(spec.set.keys() - _imported(spec)), *spec.allow):
        if name not in known and not name.startswith(families):
            raise unknown_name("knob", name, known)
    for name in spec.set.keys() & known.keys():
        knob = known[name]
        if knob.parse(spec.set[name]) != knob.default and (reason := _ruled_out(knob, spec)):
            raise InputError(f"Cannot set '{name}': {reason}.")
    if NATIVE in spec.allow:
        compiler_version()


def allowed(knob: Knob, spec: Spec) -> bool:
    """Tell whether the user consented to a knob."""
    native = knob.transform == NATIVE and NATIVE in spec.allow
    return knob.name in spec.allow or native or (knob.transform == FREEZE and spec.freeze_shapes)


def _imported(spec: Spec) -> dict[str, Value]:
    pins = spec.config.settings.get("set", {}) if spec.config else {}
    return {name: value for name, value in spec.set.items() if pins.get(name) == value}


def _pins(known: dict[str, Knob], given: dict[str, Value]) -> dict[str, Value]:
    """Read `--set`. Pinning a knob also switches on the one that it depends on."""
    pinned = {name: known[name].parse(value) for name, value in given.items()}
    for name in list(pinned):
        for other, off in known[name].unless.items():
            if pinned.get(other) in off:
                raise InputError(f"Cannot set '{name}': it has no effect with {other} as set.")
            if other not in pinned and known[other].default in off:
                pinned[other] = next(v for v in known[other].choices if v not in off)
    return pinned


def _ruled_out(knob: Knob, spec: Spec) -> str:
    """Say why the settings rule a knob out, if they do."""
    if knob.lossy and not spec.lossy:
        return "it gives up accuracy, so it needs --quality close or a number"
    if knob.consent and not allowed(knob, spec):
        flag = "--freeze-shapes" if knob.transform == FREEZE else f"--allow {knob.name}"
        return f"{knob.consent}, so it needs {flag}"
    if knob.transform == NATIVE and NATIVE not in spec.allow:
        return f"it needs --allow {NATIVE}"
    if conflicts := [name for name in knob.against if name in spec.objective]:
        return f"it works against the objective {conflicts[0]}"
    own = spec.session or OwnSession()
    if knob.config in own.config or (knob.option in own.options and knob.option != _LEVEL):
        return "your own session fixes it"
    return _action_ruled_out(knob, spec)


def _from_own_level(knob: Knob, spec: Spec) -> Knob:
    """Start from the optimization level of the user's session, and try the highest first."""
    level = spec.session.options.get(_LEVEL) if spec.session and knob.option == _LEVEL else None
    if level is None or not isinstance(knob.action, RuntimeSetting):
        return knob
    writes = knob.action.writes | {str(knob.default): _HIGHEST_LEVEL}
    own = next((name for name, written in writes.items() if written == level), "own")
    action, first = (
        replace(knob.action, writes=writes),
        knob.default if own != knob.default else None,
    )
    changes = {"default": own, "values": knob.choices, "first": first, "action": action}
    return knob.model_copy(update=changes)


def _action_ruled_out(knob: Knob, spec: Spec) -> str:
    profile = profiles()[target_name(spec.ep)]
    match knob.action:
        case Serving() if "throughput" not in spec.objective:
            return "it counts only for --objective throughput"
        case Serving("streams") if not profile.concurrent_runs:
            return "the provider forbids concurrent runs of one session"
        case RuntimeSetting("option", name) if name == _THREADS and spec.threads:
            return f"--threads fixes it at {spec.threads}"
        case RuntimeSetting("option", name) if name in profile.session_options:
            return "the provider requires one value"
        case RuntimeSetting("provider_option", name) if name in spec.ep_option:
            return "--ep-option fixes it"
        case RuntimeSetting("shape_profile", name) if name.replace("*", "min") in spec.ep_option:
            return "--ep-option fixes it"
    return _document_rules_out(knob, spec, profile) if profile.document_option else ""


def _document_rules_out(knob: Knob, spec: Spec, profile: Profile) -> str:
    """A provider's file chooses a compiler, and each compiler reads its own settings."""
    target = Target(target_name(spec.ep), spec.ep_option, None, spec.ep_document)
    document = target.plan().documents.get(profile.document_option, {})
    if knob.document and not (document and is_read(document, knob.document)):
        return "the provider's file has no such pass at work"
    if knob.document and lookup(spec.ep_document, knob.document) is not None:
        return "--config fixes it"
    if (path := profile.unread_beside.get(knob.provider_option or "")) and is_read(document, path):
        return "the provider's file chooses a compiler that does not read it"
    return ""


def _with_values(knob: Knob, facts: Facts) -> Iterator[Knob]:
    """Fill in the values that depend on the model or the machine."""
    sites = facts.survey.sites.get(knob.kernel or "", ())
    if knob.optimizer == _EACH_OPTIMIZER:
        for name in facts.optimizers:
            yield knob.model_copy(update={"name": f"{knob.name}.{name}", "action": Optimizer(name)})
    elif knob.option == _THREADS and not knob.values:
        counts = [2**i for i in range(facts.cores.bit_length())] + [facts.cores * 3 // 4 or 1]
        yield knob.model_copy(update={"default": facts.cores, "values": tuple(counts)})
    elif knob.shape_profile and isinstance(knob.action, RuntimeSetting):
        action = replace(knob.action, writes={"true": facts.shape_profile})
        yield knob.model_copy(update={"action": action})
    elif knob.keeps_on_cpu and knob.type == "int":
        groups = facts.offload.keepable.get(knob.keeps_on_cpu, ())
        sizes = sorted({int(group.share * MILLION) + 1 for group in groups})
        yield knob.model_copy(update={"values": tuple(sizes)})
    elif sites and knob.accepts:
        offered = dict.fromkeys(variant for site in sites for variant in site.variants)
        yield knob.model_copy(update={"values": (*knob.values, *offered)})
    elif sites and knob.parameter == "min_size":
        # Only the sizes that occur make a difference, and the largest always qualifies.
        sizes = sorted({site.size for site in sites})
        default = next((size for size in sizes if size >= int(knob.default)), sizes[-1])
        yield knob.model_copy(update={"default": default, "values": tuple(sizes)})
    else:
        yield knob
