"""The geometry of a chart. Positions are percentages, so text keeps its size at any width."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_TICKS = 5


@dataclass(frozen=True)
class Tick:
    """A label on an axis."""

    at: float
    label: str


@dataclass(frozen=True)
class Mark:
    """A point, from the left and the bottom. `kind` is its class in the style sheet."""

    x: float
    y: float
    kind: str
    tip: str = ""


@dataclass(frozen=True)
class Line:
    """A segment, with any label at its second end."""

    x1: float
    y1: float
    x2: float
    y2: float
    kind: str
    label: str = ""


@dataclass(frozen=True)
class Chart:
    """All that the page needs to draw one plot. `legend` names each kind of mark or line."""

    x_title: str
    y_title: str
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    marks: Sequence[Mark]
    lines: Sequence[Line]
    legend: dict[str, str]


@dataclass(frozen=True)
class Axis:
    """Maps values to positions from `start` to 100. What is left below `start` is a side lane."""

    values: tuple[float, ...]
    log: bool = False
    start: float = 0

    @classmethod
    def linear(cls, values: Sequence[float], *, start: float = 0, finest: float = 0) -> Axis:
        """Span the values with round steps of at least `finest`."""
        low, high = min(values), max(values)
        rough = max((high - low) / _TICKS, finest) or abs(high) / _TICKS or 1
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * each for each in (1, 2, 5, 10) if unit * each >= rough * (1 - 1e-9))
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        return cls(tuple(step * index for index in range(first, last + 1)), start=start)

    @classmethod
    def decades(cls, values: Sequence[float], *, start: float = 0) -> Axis:
        """Span positive values with powers of ten."""
        first = math.floor(math.log10(min(values)))
        last = max(math.ceil(math.log10(max(values))), first + 1)
        step = math.ceil((last - first) / _TICKS)
        powers = range(first, last + step, step)
        return cls(tuple(10.0**power for power in powers), log=True, start=start)

    def at(self, value: float) -> float:
        """Place a value."""
        scale = math.log10 if self.log else float
        low, high = scale(self.values[0]), scale(self.values[-1])
        return round(self.start + (100 - self.start) * (scale(value) - low) / (high - low), 2)

    def ticks(self, write: Callable[[float], str]) -> list[Tick]:
        """Label the round values."""
        return [Tick(self.at(value), write(value)) for value in self.values]
