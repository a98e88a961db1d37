"""What can be calibrated: each kernel's parameters, with their portable defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from autotune.errors import InputError, unknown_name
from autotune.native.settings import MINIMUM_ELEMENTS, MINIMUM_TASKS
from autotune.space.catalog import read_catalog
from autotune.space.knob import GraphChange, Knob
from autotune.space.sites import AUTO
from autotune.spec import Value

# Raise this when a stored parameter changes its name or meaning, or a kernel its speed.
ABI = 1
MIN_SIZE = "min_size"
MIN_TASKS = "minimum_tasks"
VARIANT = "variant"
NATIVE_THREADS = "threads.native"

# Not rewrites: the size from which the stock kernel is faster on several threads than on one.
THREADED = {"threads.gemm": 1 << 20, "threads.conv": 1 << 20, "threads.elementwise": 1 << 18}
THREADED[NATIVE_THREADS] = MINIMUM_ELEMENTS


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
    found[NATIVE_THREADS] = _native_threads()
    return found


def _native_threads() -> Schema:
    """Native kernels apply these two themselves, to each loop."""
    action = GraphChange("kernel", NATIVE_THREADS)
    parameters = {
        MIN_SIZE: ("minimum_elements", MINIMUM_ELEMENTS, "Elements of a loop."),
        MIN_TASKS: ("minimum_tasks", MINIMUM_TASKS, "Independent tasks of a loop."),
    }
    knobs = {
        parameter: Knob(
            name=f"parallel.{name}", type="int", default=default, action=action, why=why
        )
        for parameter, (name, default, why) in parameters.items()
    }
    return Schema(NATIVE_THREADS, knobs)


def schema(name: str) -> Schema:
    """Look up one kernel."""
    if name not in schemas():
        raise unknown_name("kernel", name, schemas())
    return schemas()[name]


def variant_of(values: Mapping[str, Value]) -> str:
    """Read the variant from a kernel's values; a thread crossover has no such parameter."""
    return str(values.get(VARIANT, AUTO))
