"""What a knob does to a candidate: one action, whose `kind` is the key that a catalog gives it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from autotune.spec import Value


@dataclass(frozen=True)
class RuntimeSetting:
    """Sets a session option, a config entry, a provider option or an entry of the provider's file.

    `writes` has what the runtime is given for each value of the knob, where the two differ.
    """

    kind: Literal["option", "config", "provider_option", "document"]
    name: str
    writes: dict[str, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class Serving:
    """Sets the feeds in one call, or the calls that run at once."""

    name: Literal["batch", "streams"]
    writes: dict[str, Value] = field(default_factory=dict)
    kind: Literal["serving"] = "serving"


@dataclass(frozen=True)
class KeepOnCpu:
    """Keeps nodes of one sort off the target."""

    name: Literal["small_partitions", "overflow"]
    kind: Literal["keeps_on_cpu"] = "keeps_on_cpu"


@dataclass(frozen=True)
class Optimizer:
    """Switches one of the runtime's graph optimizers off."""

    name: str
    kind: Literal["optimizer"] = "optimizer"


@dataclass(frozen=True)
class GraphChange:
    """Applies a transform or a kernel, or else sets one `parameter` of it."""

    kind: Literal["transform", "kernel"]
    name: str
    parameter: str = ""


Action = Annotated[
    RuntimeSetting | Serving | KeepOnCpu | Optimizer | GraphChange, Field(discriminator="kind")
]
