"""Mixed precision: node groups in the order in which they are best left in float."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from autotune.spec import Value

QUANTIZE = "quantize"
KEEP_FLOAT = "quantize.keep_float"
DOUBLED = "quantize.doubled"
OFF = "off"
_TYPES = ("mode", "weight_type", "activation_type")
# A safer mixture has to keep this share of the gain.
_LEAST_GAIN = 0.25
# A mixture that saves this share of a run comes before the standard kernels.
_PROMISING = 0.06


@dataclass(frozen=True)
class Group:
    """Nodes that are quantized together, the error that this alone causes, and what it saves.

    `strain` is the error as a share of the search's quality limit. `gain` is in seconds or
    in bytes, as the ranking says. `fault` is a difference that no limit allows.
    """

    nodes: tuple[str, ...]
    gain: float
    error: float = 0
    strain: float = 0
    fault: bool = False

    @property
    def cost(self) -> float:
        """The error for each unit of gain. Independent errors add as squares."""
        return (self.strain or self.error) ** 2 / self.gain if self.gain > 0 else math.inf


@dataclass(frozen=True)
class Ranking:
    """The groups under one mode, the costliest first. The search starts with `seed` in float.

    `knobs` are the values that it was measured under. `feeds` is the number of feeds that each
    group's error was measured on, which is small when time was short.
    """

    knobs: dict[str, Value]
    by_size: bool
    groups: tuple[Group, ...]
    seed: int
    feeds: int
    seconds: float
    # What a run took when the nodes were timed.
    run_seconds: float = 0

    @property
    def promising(self) -> bool:
        """Whether the first mixture should gain more than the standard kernels usually do."""
        return bool(self.run_seconds) and self.gain(self.seed) > _PROMISING * self.run_seconds

    def float_nodes(self, count: int) -> dict[str, str]:
        """Give the reason for each node of the first `count` groups."""
        return {node: self._reason(group) for group in self.groups[:count] for node in group.nodes}

    def gain(self, count: int) -> float:
        """Add up what is gained with the first `count` groups in float."""
        return sum(group.gain for group in self.groups[count:])

    def doubled_gain(self, count: int) -> float:
        """Give the least that is gained if the integer products take twice as long.

        Together they take at most what is left of a run, and that much is lost once more.
        """
        saved = sum(max(group.gain, 0) for group in self.groups)
        if not (saved and self.run_seconds):
            return 0
        return self.gain(count) * (1 - (self.run_seconds - saved) / saved)

    def strain(self, count: int) -> float:
        """Estimate the share of the quality limit that is taken with `count` groups in float."""
        return math.hypot(*(group.strain for group in self.groups[count:] if group.gain > 0))

    def safer(self, count: int, share: float) -> int | None:
        """Count the groups in float that leave this share of the error, if enough gain is left."""
        wanted, more = share * self.strain(count), range(count + 1, len(self.groups))
        found = next((each for each in more if self.strain(each) <= wanted), None)
        return found if found and self.gain(found) >= _LEAST_GAIN * self.gain(count) else None

    def nearly_free(self, share: float) -> int:
        """Count the first groups that together give up at most this share of the gain."""
        given_up = itertools.accumulate(max(group.gain, 0) for group in self.groups)
        return sum(amount <= share * self.gain(0) for amount in given_up)

    def _reason(self, group: Group) -> str:
        if group.gain <= 0:
            return "it is no faster when quantized"
        if group.fault:
            return "alone it changes an output's shape, or where it is finite"
        saved = f"{group.gain / 1e3:.0f} kB" if self.by_size else f"{group.gain * 1e3:.2g} ms"
        return f"alone it causes an error of {group.error:.2g} to save {saved}"


def costliest_first(groups: Iterable[Group]) -> tuple[Group, ...]:
    """Order groups by the error that is removed for each unit of gain given up."""
    return tuple(sorted(groups, key=lambda group: -group.cost))


def lacks_16_bits(arguments: Mapping[str, object]) -> bool:
    """Tell whether a quantization asks for 16-bit integers in a mode that has none."""
    mode, weights, activations = (str(arguments.get(name)) for name in _TYPES)
    if mode == "dynamic":
        return "16" in weights
    return mode == "static_operators" and "16" in weights + activations
