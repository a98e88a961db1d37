"""What a recipe tells the transform `native`."""

from __future__ import annotations

from pydantic import BaseModel, PositiveFloat

from autotune.native.machine import Machine

NATIVE = "native"
# The knobs that say how much of the error limit rounding leaves unused, and of which limit.
MARGIN = "native.margin"
LOSSY = "native.lossy"
# The margin at which nothing is rounded.
WHOLE_MARGIN = 100
MINIMUM_ELEMENTS = 32768
MINIMUM_TASKS = 2


class Schedules(BaseModel, frozen=True):
    """`layers` has schedules by the layers' labels, and `sites` those that differ, by node name.

    If they are `centered`, layers that round their rows use the calibration's centering. No layer
    rounds in a run on which an input has a magnitude beyond its entry in `bounds`.
    """

    layers: dict[str, str] = {}
    sites: dict[str, str] = {}
    centered: bool = False
    bounds: dict[str, PositiveFloat] = {}


class NativeSettings(Schedules, frozen=True, extra="forbid"):
    """A layer with no schedule gets its usual one for so many `threads`.

    That is in 16 bits unless the `margin` is whole: only its weights if the model `decodes` a token
    at a time. A kernel uses the runtime's threads from `minimum_elements` of work in
    `minimum_tasks` tasks. With `join`, consecutive layers are one node. Without `prefetch`, no
    schedule fetches ahead.
    """

    system: str
    instructions: str
    threads: int = 1
    margin: int = WHOLE_MARGIN
    lossy: bool = False
    decodes: bool = False
    join: bool = False
    prefetch: bool = True
    minimum_elements: int = MINIMUM_ELEMENTS
    minimum_tasks: int = MINIMUM_TASKS

    @property
    def machine(self) -> Machine:
        """What the library is compiled for."""
        return Machine(self.system, self.instructions)


def schedules_key(margin: int, *, lossy: bool) -> str:
    """Name the tuned schedules for these values of the two knobs."""
    return f"{margin} lossy" if lossy else str(margin)
