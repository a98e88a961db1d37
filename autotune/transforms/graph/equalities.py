"""Which free axes are equal on every input that the graph can run.

An axis name proves nothing, since the runtime never checks it. Operators do: a MatMul fails unless
its inner sizes agree, a Reshape keeps the number of elements, and each operand of a broadcast has
the result's size or 1. This module collects such facts about named sizes, and solves them.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import permutations

Size = int | str | None

# Matching the factors of two products tries every order.
_MAX_FACTORS = 4


@dataclass
class Equalities:
    """Facts about named sizes, which hold wherever one graph runs."""

    # A name, and the number or the older name that it equals. SciPy's DisjointSet picks a set's
    # representative by size, but it must be the number or the oldest name, which the file declares.
    _same: dict[str, int | str] = field(default_factory=dict)
    _age: dict[str, int] = field(default_factory=dict)
    # For each size, those that are equal to it or else 1.
    _operands: dict[Size, frozenset[Size]] = field(default_factory=dict)
    _broadcasts: dict[frozenset[Size], str] = field(default_factory=dict)
    _quotients: dict[tuple[str, ...], str] = field(default_factory=dict)
    _products: list[tuple[Sequence[Size], Sequence[Size]]] = field(default_factory=list)

    def copy(self) -> Equalities:
        """Start the facts of a subgraph, which do not hold outside it since it may not run."""
        tables = self._same, self._age, self._operands, self._broadcasts, self._quotients
        return Equalities(*(table.copy() for table in tables))  # type: ignore[arg-type]

    def find(self, size: Size) -> Size:
        """Give the number or the oldest name that a size equals."""
        if isinstance(size, str):
            self._age.setdefault(size, len(self._age))
        while isinstance(size, str) and size in self._same:
            size = self._same[size]
        return size

    def equate(self, a: Size, b: Size) -> None:
        """Note that two sizes are equal."""
        a, b = self.find(a), self.find(b)
        if isinstance(b, int) or (
            isinstance(a, str) and isinstance(b, str) and self._age[b] < self._age[a]
        ):
            a, b = b, a
        if a is not None and isinstance(b, str) and a != b:
            self._same[b] = a
            self._operands[a] = self._operands.get(a, frozenset()) | self._operands.pop(b, set())

    def equate_products(self, a: Sequence[Size], b: Sequence[Size]) -> None:
        """Note that two shapes have as many elements."""
        if None not in (*a, *b):
            self._products.append((a, b))

    def covers(self, whole: Size, part: Size) -> bool:
        """Tell whether `part` is known to be `whole` or else 1."""
        found, part = [self.find(whole)], self.find(part)
        seen: set[Size] = set()
        for size in found:
            if size == part:
                return True
            fresh = set(map(self.find, self._operands.get(size, ()))) - seen
            seen |= fresh
            found += fresh
        return part == 1

    def broadcast(self, a: str, b: str, name: str) -> str:
        """Name the size that two free axes broadcast to; `name` serves if it has none yet."""
        for whole, part in ((a, b), (b, a)):
            if self.covers(whole, part):
                return whole
        name = self._broadcasts.setdefault(frozenset((a, b)), name)
        self._operands[self.find(name)] = self._operands.get(self.find(name), frozenset()) | {a, b}
        return name

    def quotient(self, whole: Sequence[Size], part: Sequence[Size], name: str) -> str:
        """Name the size that -1 stands for in a Reshape; `name` serves if it has none yet."""
        if None in (*whole, *part):
            return name
        key = (*sorted(map(repr, whole)), "/", *sorted(map(repr, part)))
        return self._quotients.setdefault(key, name)

    def solve(self) -> None:
        """Draw conclusions until no more follow."""
        known = -1
        while known != len(self._same):
            known = len(self._same)
            for a, b in self._products:
                self._solve_product(a, b)
            for (p, q), name in self._broadcasts.items():
                for whole, part in ((p, q), (q, p)):
                    if self.covers(whole, part):
                        self.equate(name, whole)

    def _solve_product(self, a: Sequence[Size], b: Sequence[Size]) -> None:
        (m, left), (n, right) = factors(map(self.find, a)), factors(map(self.find, b))
        left, right = left - right, right - left
        for mine, names, theirs, others in ((m, left, n, right), (n, right, m, left)):
            if mine and theirs and names.total() == 1 and not others and theirs % mine == 0:
                self.equate(next(iter(names)), theirs // mine)
            few = 0 < names.total() == others.total() <= _MAX_FACTORS
            if not (few and mine and mine == theirs):
                continue
            # Where no factor exceeds its counterpart, equal products need equal factors.
            for order in permutations(others.elements()):
                pairs = list(zip(names.elements(), order, strict=True))
                if len(pairs) == 1 or all(self.covers(p, q) for p, q in pairs):
                    for p, q in pairs:
                        self.equate(p, q)
                    return


def factors(shape: Iterable[Size]) -> tuple[int, Counter[str]]:
    """Split a shape's number of elements into a number and the names of its free axes."""
    sizes = list(shape)
    number = math.prod(size for size in sizes if isinstance(size, int))
    return number, Counter(size for size in sizes if isinstance(size, str))
