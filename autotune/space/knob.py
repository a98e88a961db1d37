"""A knob: one entry of a catalog. docs/spaces.md describes each field."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, model_serializer, model_validator

from autotune.errors import InputError, unknown_name
from autotune.space.recipe import show
from autotune.spec import Value
from autotune.targets.plan import Setting

_KINDS = (
    *("option", "config", "provider_option", "document", "serving"),
    *("keeps_on_cpu", "optimizer", "transform", "kernel", "shape_profile"),
)
# Catalogs and studies hold a knob flat: with these keys, and their defaults, for its action.
_FLAT: dict[str, Any] = {**dict.fromkeys(_KINDS), "parameter": "", "writes": {}}
_TRUTH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
_TYPES: dict[str, type] = {"bool": bool, "int": int, "choice": str}


@dataclass(frozen=True)
class RuntimeSetting:
    """Sets a session option, a config entry, a provider option or an entry of the provider's file.

    `writes` has what the runtime is given for each value of the knob, where the two differ.
    """

    kind: Literal["option", "config", "provider_option", "document", "shape_profile"]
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


# What a knob does to a candidate. `kind` is the key that a catalog gives the name under.
Action = RuntimeSetting | Serving | KeepOnCpu | Optimizer | GraphChange
_ACTION: TypeAdapter[Action] = TypeAdapter(Annotated[Action, Field(discriminator="kind")])


def _name_if(kind: str) -> property:
    """Make the property that gives an action's name if it is of this kind, and else None."""
    return property(lambda knob: knob.action.name if knob.action.kind == kind else None)


class Knob(BaseModel):
    """Something to search, what it does to a candidate, and when it is worth searching."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    type: Literal["bool", "int", "choice"]
    default: Value
    values: tuple[Value, ...] = ()
    accepts: str = ""
    first: Value | None = None
    why: str = ""
    source: str = ""
    catalog: str = ""
    action: Action

    needs: tuple[str, ...] = ()
    unless: dict[str, tuple[Value, ...]] = {}
    closes: tuple[str, ...] = ()
    against: tuple[str, ...] = ()
    bounds: tuple[int, int] | None = None
    safer: bool = False
    lossy: bool = False
    consent: str = ""
    repairs: bool = False
    idle: str = ""

    option: ClassVar = _name_if("option")
    config: ClassVar = _name_if("config")
    provider_option: ClassVar = _name_if("provider_option")
    document: ClassVar = _name_if("document")
    shape_profile: ClassVar = _name_if("shape_profile")
    serving: ClassVar = _name_if("serving")
    keeps_on_cpu: ClassVar = _name_if("keeps_on_cpu")
    optimizer: ClassVar = _name_if("optimizer")
    transform: ClassVar = _name_if("transform")
    kernel: ClassVar = _name_if("kernel")

    @model_validator(mode="before")
    @classmethod
    def _from_flat(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "action" in given:
            return given
        kinds = [kind for kind in _KINDS if given.get(kind) is not None]
        if len(kinds) != 1:
            raise ValueError(f"give exactly one of {', '.join(_KINDS)}")
        action = {"kind": kinds[0], "name": given[kinds[0]]}
        action |= {key: given[key] for key in ("parameter", "writes") if key in given}
        rest = {key: value for key, value in given.items() if key not in _FLAT}
        return rest | {"action": _ACTION.validate_python(action)}

    @model_serializer(mode="wrap")
    def _to_flat(self, serialize: Any) -> dict[str, Any]:
        fields: dict[str, Any] = serialize(self)
        action = fields.pop("action")
        action[self.action.kind] = self.action.name
        return fields | {key: action.get(key, default) for key, default in _FLAT.items()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = (self.default, *self.values, *([] if self.first is None else [self.first]))
        if any(type(value) is not _TYPES[self.type] for value in given):
            kind = "strings" if self.type == "choice" else f"of type {self.type}"
            raise ValueError(f"its default and values must all be {kind}")
        if self.first is not None and self.first not in self.choices:
            raise ValueError("'first' must be one of its values")
        return self

    @property
    def parameter(self) -> str:
        """The parameter of a transform or kernel that it sets, if any."""
        return self.action.parameter if isinstance(self.action, GraphChange) else ""

    @property
    def stage(self) -> Literal["graph", "session"]:
        """Whether it changes the model or only the session that runs it."""
        return "graph" if isinstance(self.action, GraphChange) else "session"

    @property
    def choices(self) -> tuple[Value, ...]:
        """Every value that the search may give it, the default included."""
        if self.type == "bool":
            return (False, True)
        values = dict.fromkeys((self.default, *self.values))
        return tuple(sorted(values, key=int) if self.type == "int" else values)

    def active(self, values: Mapping[str, Value]) -> bool:
        """Tell whether it means anything beside these values of other knobs."""
        return not any(values.get(name) in off for name, off in self.unless.items())

    def parse(self, given: Value) -> Value:
        """Read a value as a user wrote it. An int knob takes numbers beyond its list."""
        text = show(given).strip().lower()
        if self.type == "bool":
            if text not in _TRUTH:
                raise InputError(f"The knob '{self.name}' is true or false, not '{given}'.")
            return _TRUTH[text]
        if self.type == "int":
            if not text.isdecimal() and text != show(self.default):
                raise InputError(f"The knob '{self.name}' takes a whole number, not '{given}'.")
            if self.bounds and not self.bounds[0] <= int(text) <= self.bounds[1]:
                low, high = self.bounds
                raise InputError(f"The knob '{self.name}' takes {low} to {high}, not {given}.")
            return int(text)
        choices = {show(choice).lower(): choice for choice in self.choices}
        if text not in choices and not (self.accepts and re.fullmatch(self.accepts, text)):
            raise unknown_name(
                f"value of {self.name}", text, filter(None, [*choices, self.accepts])
            )
        return choices.get(text, text)

    def setting(self, value: Value) -> Setting:
        """Say what a session knob at a value other than its default tells the runtime."""
        match self.action:
            case Optimizer(name):
                return Setting("disabled_optimizer", name)
            case RuntimeSetting(name=name, writes=writes) | Serving(name=name, writes=writes):
                return Setting(self.action.kind, name, writes.get(show(value), value))
        raise ValueError(f"the knob {self.name} is not a setting of the session")


CATALOG_KEYS = {*Knob.model_fields, *_FLAT} - {"action"}
