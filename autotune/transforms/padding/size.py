"""Sizes as products of free axes, such as 12 * batch * length."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    """`factor` times the product of `symbols`, plus `offset`. A plain number is its factor.

    Arithmetic whose result has no such form raises ArithmeticError.
    """

    factor: int = 1
    symbols: tuple[str, ...] = ()
    offset: int = 0

    @property
    def number(self) -> int | None:
        """The value, if no free axis enters it."""
        return None if self.symbols else self.factor

    def __mul__(self, other: Size) -> Size:
        if ONE in (self, other):
            return other if self == ONE else self
        if self.offset or other.offset:
            raise ArithmeticError
        factor = self.factor * other.factor
        return Size(factor, tuple(sorted(self.symbols + other.symbols)) if factor else ())

    def __add__(self, other: Size) -> Size:
        if other.symbols:
            if self.symbols:
                raise ArithmeticError
            return other + self
        if self.symbols:
            return Size(self.factor, self.symbols, self.offset + other.factor)
        return Size(self.factor + other.factor)

    def __sub__(self, other: Size) -> Size:
        return self + other * Size(-1)

    def __truediv__(self, other: Size) -> Size:
        mine, theirs = Counter(self.symbols), Counter(other.symbols)
        if self.offset or other.offset or theirs - mine or self.factor % other.factor:
            raise ArithmeticError
        return Size(self.factor // other.factor, tuple(sorted((mine - theirs).elements())))


ZERO, ONE = Size(0), Size(1)


def product(sizes: Iterable[Size]) -> Size:
    """Multiply sizes."""
    return math.prod(sizes, start=ONE)
