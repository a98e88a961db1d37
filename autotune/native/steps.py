"""What a native operator does, step by step. c/steps.h has the same fields for the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

SCHEDULE, CENTERING = "schedule", "centering"

Action = Literal["compute", "view", "reshape", "concat"]


@dataclass(frozen=True)
class Step:
    """Makes one tensor from those that it `reads`: i is step i's, and ~i the operator's input i.

    It computes the layer of a `function`, or moves an input of this `rank` as its `numbers` say,
    which c/moves.h explains. A concatenation has an `axis`, and so has a part of a Split, whose
    input must have this `size` there. `output` is the tensor's place among the operator's outputs,
    or -1. A `fused` layer is computed piece by piece inside the next step, its only reader.
    """

    action: Action
    reads: tuple[int, ...] = ()
    function: str = ""
    numbers: tuple[int, ...] = ()
    rank: int = 0
    axis: int = 0
    size: int = 0
    output: int = -1
    fused: bool = False


def attribute_name(name: str, index: int) -> str:
    """Name the attribute that holds the schedule or the centering of a step."""
    return f"{name}{index or ''}"


def frees(steps: Sequence[Step]) -> list[list[int]]:
    """List for each step the tensors that it is the last to need. A view may lie in its input."""
    last = [*range(len(steps))]
    for index, step in reversed([*enumerate(steps)]):
        until = last[index] if step.action in ("view", "reshape") else index
        for read in (read for read in step.reads if read >= 0):
            last[read] = max(last[read], until)
    found: list[list[int]] = [[] for _ in steps]
    for index, end in enumerate(last):
        found[end] += [index] * (steps[index].output < 0)
    return found
