"""The two extension points: whole-graph transforms, and kernels that replace one node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import onnx_ir as ir

from autotune.model.case import Case

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    """The sites that a transform changed (node names), or why it changed none."""

    sites: tuple[str, ...] = ()
    declined: str = ""
    # The number of sites for each setting that acts on sites of its own.
    by_setting: Mapping[str, int] = field(default_factory=dict, kw_only=True)


# Changes a normalized model in place. The settings are the values of its knobs, by parameter.
Transform = Callable[[ir.Model, Settings], Outcome]


class Kernel(Protocol):
    """Another way to compute one node, which is faster at some sizes and slower at others.

    A module with these functions is a kernel. Eligibility, size and variants are pure
    functions of a `Case`, so calibration can reason about nodes that it has never seen.
    """

    def decline(self, case: Case, /) -> str:
        """Say why the kernel cannot compute this case, or return "" if it can."""

    def size(self, case: Case, /) -> int:
        """Measure the case on the scale of the threshold: the larger, the likelier a win."""

    def variants(self, case: Case, /) -> Sequence[str]:
        """List the forms worth timing for this case, the likeliest winner first."""

    def ladder(self) -> Sequence[Case]:
        """List typical cases of growing size, to find the crossover on."""

    def replace(self, node: ir.Node, variant: str, /) -> None:
        """Replace the node with operators that are right at every size that it accepted."""
