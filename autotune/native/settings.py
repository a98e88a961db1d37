"""What a recipe tells the transform `native`."""

from __future__ import annotations

from pydantic import BaseModel

from autotune.native.machine import Machine

NATIVE = "native"
# The knob for the share of the error limit, in percent, that rounding may use.
ROUNDING = "native.rounding"
MINIMUM_ELEMENTS = 32768
MINIMUM_TASKS = 2


class NativeSettings(BaseModel, frozen=True, extra="forbid"):
    """`layers` has schedules by the layers' labels, and `sites` those that differ, by node name.

    A layer in neither gets its usual schedule for so many `threads`, in 16 bits if `rounding` is
    not 0. A kernel uses the threads from `minimum_elements` of work in `minimum_tasks` tasks.
    """

    system: str
    instructions: str
    threads: int = 1
    rounding: int = 0
    minimum_elements: int = MINIMUM_ELEMENTS
    minimum_tasks: int = MINIMUM_TASKS
    layers: dict[str, str] = {}
    sites: dict[str, str] = {}

    @property
    def machine(self) -> Machine:
        """What the library is compiled for."""
        return Machine(self.system, self.instructions)
