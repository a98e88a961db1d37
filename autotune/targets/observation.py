"""Plans for sessions that report their placement, or write a compiled model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.spec import Value
from autotune.targets.plan import Plan
from autotune.targets.profile import Profile
from autotune.targets.target import text

_INFO = 1
_CONTEXT, _CONTEXT_FILE = "ep.context_enable", "ep.context_file_path"
_ASSIGNMENT = "session.record_ep_graph_assignment_info"
# The settings that `observed` adds, which change nothing that is compiled.
OBSERVING = ("enable_profiling", "log_severity_level", _ASSIGNMENT)


def observed(plan: Plan, profile: Profile) -> Plan:
    """Have a session record its placement, the provider's reasons and its nodes' times."""
    options: dict[str, Value] = {"enable_profiling": True}
    if profile.reasons.log or not profile.compiles:
        options["log_severity_level"] = _INFO
    plan = _extended(plan, profile.reasons.options, {_ASSIGNMENT: 1})
    return replace(plan, options=plan.options | options)


def probing(plan: Plan, profile: Profile) -> Plan:
    """Plan the quickest session that tells its placement."""
    plan = observed(plan, profile)
    if profile.probe is None:
        return plan
    # Without a path, a context would be written beside the user's model.
    config = profile.probe.config | {_CONTEXT_FILE: "probe.onnx"}
    return _extended(plan, profile.probe.options, config)


def compiling(plan: Plan, profile: Profile, name: str, *, embedded: bool) -> Plan:
    """Have a session write an EPContext model into the worker process's folder."""
    if own := profile.context_options:
        options = (own.embedded if embedded else own.external).items()
        return _extended(
            plan, {k: v.format(name=name, stem=Path(name).stem) for k, v in options}, {}
        )
    config: dict[str, Value] = {_CONTEXT: 1, "ep.context_embed_mode": embedded}
    return _extended(plan, {}, config | {_CONTEXT_FILE: name})


def writes_context(plan: Mapping[str, Any], profile: Profile) -> bool:
    """Tell whether the data of a plan comes from `compiling`."""
    own = profile.context_options.embedded if profile.context_options else {}
    return _CONTEXT in plan["config"] or bool(own.keys() & plan["provider_options"].keys())


def _extended(plan: Plan, options: Mapping[str, Value], config: Mapping[str, Value]) -> Plan:
    return replace(
        plan,
        provider_options=plan.provider_options | {k: text(v) for k, v in options.items()},
        config=plan.config | {k: text(v) for k, v in config.items()},
    )
