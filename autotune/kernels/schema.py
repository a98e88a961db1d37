"""What can be calibrated: each kernel's parameters, with their portable defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from autotune.errors import InputError, unknown_name
from autotune.space.catalog import read_catalog
from autotune.space.knob import GraphChange, Knob
from autotune.space.sites import AUTO
from autotune.spec import Value

# Raise this when a stored parameter changes its name or meaning, or a kernel its speed.
ABI = 1
MIN_SIZE = "min_size"
VARIANT = "variant"

# Not rewrites: the size from which the stock kernel is faster on several threads than on one.
THREADED = {"threads.gemm": 1 << 20, "threads.conv": 1 << 20, "threads.elementwise": 1 << 18}


@dataclass(frozen=True)
class Schema:
    """A kernel's parameters, each described by the knob that a study searches it with."""

    name: str
    knobs: Mapping[str, Knob]

    @property
    def defaults(self) -> dict[str, Value]:
        """The portable defaults."""
        return {name: knob.default for name, knob in self.knobs.items()}

    @property
    def unit(self) -> str:
        """What the threshold measures."""
        return self.knobs[MIN_SIZE].why

    def parse(self, name: str, value: Value) -> tuple[str, Value]:
        """Validate one parameter, named as here or as its knob is."""
        aliases = {knob.name.removeprefix(f"{self.name}."): p for p, knob in self.knobs.items()}
        parameter = aliases.get(name, name)
        if parameter not in self.knobs:
            raise unknown_name(f"parameter of {self.name}", name, self.knobs)
        parsed = self.knobs[parameter].parse(value)
        if parameter == MIN_SIZE and int(parsed) < 1:
            raise InputError(f"{MIN_SIZE} of {self.name} must be 1 or more, not {value}.")
        return parameter, parsed


@cache
def schemas() -> dict[str, Schema]:
    """Return every kernel's schema, by name."""
    knobs = [
        knob
        for knob in read_catalog("cpu").knobs
        if knob.kernel and knob.parameter in (MIN_SIZE, VARIANT)
    ]
    found = {
        name: Schema(name, {knob.parameter: knob for knob in knobs if knob.kernel == name})
        for name in dict.fromkeys(str(knob.kernel) for knob in knobs)
    }
    for name, default in THREADED.items():
        why = "Elements of the input." if "elementwise" in name else "Multiply-adds."
        action = GraphChange("kernel", name)
        knob = Knob(name=f"{name}.{MIN_SIZE}", type="int", default=default, action=action, why=why)
        found[name] = Schema(name, {MIN_SIZE: knob})
    return found


def schema(name: str) -> Schema:
    """Look up one kernel."""
    if name not in schemas():
        raise unknown_name("kernel", name, schemas())
    return schemas()[name]


def variant_of(values: Mapping[str, Value]) -> str:
    """Read the variant from a kernel's values; a thread crossover has no such parameter."""
    return str(values.get(VARIANT, AUTO))
