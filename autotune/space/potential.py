"""What changing a knob could save: the share of the run that it touches, times its usual effect."""

from __future__ import annotations

from collections.abc import Mapping

from autotune.space.evidence import Survey
from autotune.space.knob import GraphChange, Knob, Optimizer, RuntimeSetting
from autotune.space.sites import ALL
from autotune.space.space import Space
from autotune.spec import Value

# A flag with no more potential than this is tried together with the others of its kind.
MINOR = 0.05
# The shares of the time that they touch which changes of each kind tend to save, at best.
_LARGE, _MEDIUM, _SMALL = 0.5, 0.25, 0.12
# The least share that is assumed where the profile cannot tell.
_UNKNOWN = 0.1
_OPTIONS = {"intra_op_num_threads": _LARGE, "graph_optimization_level": _SMALL}


def potential(space: Space, knob: Knob, value: Value) -> float:
    """Estimate the share of a run that this value could save. It only orders the search."""
    return space.shares.get(knob.name, 1.0) * _effect(knob, value)


def worth_trying(space: Space) -> list[str]:
    """Name the knobs that depend on no other and are not minor, the greatest potential first."""
    knobs = (knob for knob in space.free if not (knob.unless and knob.parameter))
    most = {k.name: max(potential(space, k, value) for value in k.choices) for k in knobs}
    return sorted((name for name in most if most[name] > MINOR), key=lambda name: -most[name])


def touched_share(
    knob: Knob, survey: Survey, nodes: Mapping[str, float], operators: Mapping[str, float]
) -> float:
    """Give the share of a run that a knob touches, from the shares of `nodes` and `operators`."""
    match knob.action:
        case GraphChange("kernel", name):
            return sum(nodes.get(site.id, 0) for site in survey.sites.get(name, ()))
        # One that needs padding, or consent, changes the sizes of the nodes that it leaves.
        case GraphChange(_, name) if name in survey.touched and not (knob.needs or knob.consent):
            unseen = any(node not in nodes for node in survey.touched[name])
            return max(_UNKNOWN * unseen, sum(nodes.get(node, 0) for node in survey.touched[name]))
        case Optimizer(name):  # Most are named after their operators.
            return max(_UNKNOWN, sum(share for op, share in operators.items() if op in name))
    needed = [need[3:].split("|") for need in knob.needs if need.startswith("op:")]
    shares = (max(_UNKNOWN, sum(operators.get(op, 0) for op in ops)) for ops in needed)
    return max(shares, default=1.0)


def _effect(knob: Knob, value: Value) -> float:
    match knob.action:
        case GraphChange("kernel", _, parameter) if parameter:
            return _MEDIUM if value == ALL else MINOR  # The layers' own times have set these.
        case GraphChange():
            if knob.first is not None and value == knob.default:
                return _SMALL
            return _MEDIUM if knob.unless else _LARGE
        case Optimizer():
            return _SMALL
        case RuntimeSetting("option" | "config", name) if knob.catalog == "flags":
            acts_on_kernels = knob.first is not None or any(":" in need for need in knob.needs)
            return _OPTIONS.get(
                name, _SMALL if acts_on_kernels or "branches" in knob.needs else MINOR
            )
    return _MEDIUM
