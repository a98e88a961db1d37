"""Calls and seconds for each shape, in a mapped file, which is whole however the process ends."""

from __future__ import annotations

import array
import json
import mmap
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

Shapes = dict[str, list[int]]

_COUNTS, _SHAPES = "counts", "shapes"
# The last one stands for all further shapes.
_SLOTS = 4096


class Counts:
    """Counts the calls of one process on one model."""

    def __init__(self, folder: Path) -> None:
        self._shapes = folder / _SHAPES
        self._slots: dict[Hashable, int] = {}
        (folder / _COUNTS).write_bytes(bytes(16 * _SLOTS))
        with (folder / _COUNTS).open("r+b") as file:
            self._table = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")

    def add(self, feed: dict[str, Any], seconds: float) -> tuple[int, float]:
        """Count a call, and return the number of its shape and that shape's mean seconds."""
        key = tuple([_kind(value) for value in feed.values()])
        if (slot := self._slots.get(key)) is None:
            slot = min(len(self._slots), _SLOTS - 1)
            if len(self._slots) < _SLOTS:
                self._slots[key] = slot
                shapes = {name: kind[0] for name, kind in zip(feed, key, strict=True)}
                with self._shapes.open("a", encoding="ascii") as file:
                    file.write(json.dumps(shapes) + "\n")
        self._table[2 * slot] += 1
        self._table[2 * slot + 1] += seconds
        return slot, self._table[2 * slot + 1] / self._table[2 * slot]


def read_counts(folder: Path) -> Iterator[tuple[Shapes, int, float]]:
    """Yield each shape, in the order of their numbers, with its calls and their seconds."""
    if (folder / _SHAPES).exists():
        table = array.array("d", (folder / _COUNTS).read_bytes())
        for slot, line in enumerate((folder / _SHAPES).read_bytes().split(b"\n")[:-1]):
            yield json.loads(line), int(table[2 * slot]), table[2 * slot + 1]


def _kind(value: Any) -> tuple[tuple[int, ...], bool | None]:
    """Give an input's shape and, if it is one switch that may choose a branch, its value."""
    if isinstance(value, (list, tuple)):  # The runtime takes nested lists for tensors.
        return (len(value), *(_kind(value[0])[0] if value else ())), None
    shape = getattr(value, "shape", ())
    if callable(shape):  # an OrtValue
        return tuple(shape()) if value.is_tensor() else (), None
    switch = shape in ((), (1,)) and getattr(value, "dtype", "") == "bool"
    return shape, bool(value) if switch else None
