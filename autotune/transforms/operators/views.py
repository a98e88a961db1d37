"""Seeing a tensor in another shape, whether its sizes are fixed or free, and even if one is 0."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.indices import Ints, vector
from autotune.transforms.graph.proved import sizes


def extents(emit: Emitter, x: ir.Value) -> list[Ints]:
    """Give the size of each axis of a value whose rank is known."""
    shape = sizes(x)
    assert shape is not None
    return [extent(emit, x, axis, size) for axis, size in enumerate(shape)]


def extent(emit: Emitter, x: ir.Value, axis: int, size: object = None) -> Ints:
    """Give the size of one axis: `size` if that is a number, and else as the graph reads it."""
    if isinstance(size, int):
        return Ints(emit, size)
    return Ints(emit, emit.op("Shape", x, start=axis, end=axis + 1))


def product(emit: Emitter, factors: Iterable[Ints]) -> Ints:
    """Multiply sizes."""
    total = Ints(emit, 1)
    for factor in factors:
        total = factor if total.equals(1) else total * factor
    return total


def view(emit: Emitter, x: ir.Value, *shape: Ints | int) -> ir.Value:
    """Reshape to exactly these sizes."""
    return emit.op("Reshape", x, vector(emit, *shape), allowzero=1)


def around(emit: Emitter, shape: Sequence[Ints], first: int, last: int) -> list[Ints]:
    """Merge a shape into three axes: those before `first`, those up to `last`, and the rest."""
    parts = shape[:first], shape[first : last + 1], shape[last + 1 :]
    return [product(emit, part) for part in parts]


def moved(emit: Emitter, x: ir.Value, *parts: Ints) -> ir.Value:
    """See a tensor in three or four parts, swap the second and the third, and flatten it.

    Without the Flatten, the runtime would push the Transpose past later nodes and so undo it.
    """
    y = emit.transpose(view(emit, x, *parts), *(0, 2, 1, 3)[: len(parts)])
    return emit.op("Flatten", y, axis=0)


def swapped(emit: Emitter, x: ir.Value, parts: Sequence[Ints], *shape: Ints | int) -> ir.Value:
    """Swap as `moved` does, and see the result in `shape`."""
    return view(emit, moved(emit, x, *parts), *shape)
