"""Resource limits on the champion, such as its file size. They constrain every trial."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from autotune.errors import InputError, unknown_name
from autotune.objective.from_plugins import show_figure
from autotune.objective.metrics import OFFLOAD_FLOOR, Reading, pooled
from autotune.settings import BYTES, Value
from autotune.targets.placement import percent

_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0}
_UNITS = {
    "size": BYTES,
    "memory": BYTES,
    "latency": _SECONDS,
    "tail": _SECONDS,
    "startup": _SECONDS,
    "compile": _SECONDS,
}


@dataclass(frozen=True)
class ResourceLimit:
    """The most that a metric may be, on any timed shape, in bytes or seconds."""

    metric: str
    most: float

    def violation(self, amount: float) -> str:
        """Say how an amount is over the limit, or return "" if it is not."""
        if amount <= self.most:
            return ""
        shown, most = (show_amount(self.metric, each) for each in (amount, self.most))
        return f"its {self.metric} of {shown} is over the limit of {most}"


def read_resource_limits(limits: Mapping[str, Value]) -> tuple[ResourceLimit, ...]:
    """Read `--limit`."""
    found = []
    for name, given in limits.items():
        metric = name.lower()
        if metric not in _UNITS:
            raise unknown_name("limit", name, _UNITS)
        units = _UNITS[metric]
        match = re.fullmatch(r"(\d*\.?\d+)\s*([a-z]+)", str(given).strip().lower())
        if not match or match[2] not in units or not float(match[1]):
            example = "25MB" if units is BYTES else "10ms"
            raise InputError(
                f"The limit {metric}={given} needs a number above zero and a unit "
                f"({', '.join(units)}), such as {metric}={example}."
            )
        found.append(ResourceLimit(metric, float(match[1]) * units[match[2]]))
    return tuple(found)


def over_resource_limit(limits: Sequence[ResourceLimit], readings: Sequence[Reading]) -> str:
    """Say which limit the candidate of some readings breaks, or return "" if none."""
    amounts = [(c, each.candidate) for c in limits for each in pooled(c.metric, readings)]
    # Under load a feed waits for the others in its call, and for the calls beside it.
    waits = [
        each.candidate * readings[0].candidate.in_flight for each in pooled("throughput", readings)
    ]
    amounts += [(c, wait) for c in limits if c.metric in ("latency", "tail") for wait in waits]
    return next(filter(None, (limit.violation(amount) for limit, amount in amounts)), "")


def show_amount(metric: str, amount: float) -> str:
    """Write an amount of a metric in its everyday unit."""
    if metric == "throughput":
        return f"{1 / amount:.4g} feeds/s"
    if metric == "offload":
        return f"{percent(round(1 + OFFLOAD_FLOOR - amount, 12))} on the target"
    if metric not in _UNITS:
        return show_figure(metric, amount)
    if _UNITS[metric] is BYTES:
        return f"{amount / 1e6:.1f} MB" if amount >= 1e6 else f"{amount / 1e3:.1f} kB"
    return f"{amount:.3g} s" if amount >= 1 else f"{amount * 1e3:.3g} ms"
