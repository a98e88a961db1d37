"""How a finalist did on what the search never saw."""

from __future__ import annotations

from dataclasses import dataclass, field

from autotune.objective.errors import Errors
from autotune.objective.limits import Limits

# Raised when finalists have more to pass, or are timed otherwise. Earlier ones are examined again.
REVISION = 2


@dataclass(frozen=True)
class Findings:
    """What a check has to say, in sentences.

    A `failure` puts the finalist out, and `doubts` make it provisional. `caveats` are inputs on
    which it is known to differ, and `unchecked` what there was no time or no way to try.
    """

    failure: str = ""
    doubts: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    def __add__(self, other: Findings) -> Findings:
        return Findings(
            self.failure or other.failure,
            self.doubts + other.doubts,
            self.caveats + other.caveats,
            self.unchecked + other.unchecked,
        )


@dataclass(frozen=True)
class StateRun:
    """A run in which each side fed its own state back. `pairs` give each output's input."""

    pairs: dict[str, str]
    steps: int
    error: float


@dataclass(frozen=True)
class FinalCheck:
    """`other_sizes` has the errors on the stress inputs, which `stress` counts by kind.

    `seconds` are those of one run of each feed, on the reference and on the finalist.
    """

    held_out: Errors
    other_sizes: Errors
    shapes: tuple[str, ...]
    stress: dict[str, int] = field(default_factory=dict)
    state: StateRun | None = None
    findings: Findings = Findings()
    seconds: tuple[tuple[float, float], ...] = ()
    revision: int = 1

    def breach(self, limits: Limits) -> str:
        """Say why the finalist is out, or return "" if it passed."""
        stressed = self.findings.failure or limits.breach(self.other_sizes)
        return limits.breach(self.held_out) or stressed
