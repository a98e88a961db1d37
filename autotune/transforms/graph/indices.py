"""Integer arithmetic on sizes and indices: done now where they are known, else by the graph."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from autotune.transforms.graph import proved
from autotune.transforms.graph.emit import Array, Emitter

# As the end of a Slice: whatever the size is.
END = np.iinfo(np.int64).max


class Ints:
    """An int64 tensor that is either an array or a value of the graph. Sizes have shape [1]."""

    def __init__(self, emit: Emitter, held: ArrayLike | ir.Value) -> None:
        self._emit = emit
        self._held = held if isinstance(held, ir.Value) else np.array(held, np.int64, ndmin=1)

    @property
    def known(self) -> Array | None:
        """The contents, if they do not depend on a free axis."""
        return None if isinstance(self._held, ir.Value) else self._held

    @property
    def value(self) -> ir.Value:
        """The tensor as an input for a node."""
        held = self._held
        return held if isinstance(held, ir.Value) else self._emit.const(held, np.int64)

    def equals(self, number: int) -> bool:
        """Tell whether every element is known to be this number."""
        return self.known is not None and bool((self.known == number).all())

    def _apply(
        self,
        op_type: str,
        function: Callable[[Array, Array], Array],
        other: Ints | ArrayLike,
        neutral: int | None = None,
    ) -> Ints:
        right = other if isinstance(other, Ints) else Ints(self._emit, other)
        if self.known is not None and right.known is not None:
            return Ints(self._emit, function(self.known, right.known))
        if right.known is not None and right.known.tolist() == [neutral]:
            return self
        return Ints(self._emit, self._emit.op(op_type, self.value, right.value))

    def __add__(self, other: Ints | ArrayLike) -> Ints:
        return self._apply("Add", np.add, other, 0)

    def __sub__(self, other: Ints | ArrayLike) -> Ints:
        return self._apply("Sub", np.subtract, other, 0)

    def __mul__(self, other: Ints | ArrayLike) -> Ints:
        return self._apply("Mul", np.multiply, other, 1)

    def __floordiv__(self, other: int) -> Ints:
        """Divide a tensor with no negative element: the graph's Div rounds towards zero."""
        return self._apply("Div", np.floor_divide, other, 1)

    def ceil_div(self, other: int) -> Ints:
        """Divide, rounding up."""
        return (self + (other - 1)) // other

    def at_least(self, other: int) -> Ints:
        """Take the maximum with a number."""
        return self._apply("Max", np.maximum, other)

    def range(self, step: int = 1) -> Ints:
        """Give as many multiples of `step`, from 0, as this size says."""
        if self.known is not None:
            return Ints(self._emit, np.arange(self.known.item()) * step)
        emit = self._emit
        limit = emit.op("Squeeze", (self * step).value)
        start, delta = emit.const(0, np.int64), emit.const(step, np.int64)
        return Ints(emit, emit.op("Range", start, limit, delta))

    def head(self, count: Ints) -> Ints:
        """Keep the first elements of a vector."""
        if self.known is not None and count.known is not None:
            return Ints(self._emit, self.known[: count.known.item()])
        return Ints(self._emit, self._emit.op("Slice", self.value, self._emit.ints(0), count.value))

    def reshape(self, *shape: int) -> Ints:
        """Reshape; -1 takes the rest."""
        if self.known is not None:
            return Ints(self._emit, self.known.reshape(shape))
        return Ints(self._emit, self._emit.reshape(self.value, *shape))


def vector(emit: Emitter, *parts: Ints | int) -> ir.Value:
    """Join sizes into one vector, such as a shape or a list of pads."""
    sizes = [part if isinstance(part, Ints) else Ints(emit, part) for part in parts]
    known = [size.known.item() for size in sizes if size.known is not None]
    if len(known) == len(sizes):
        return emit.ints(*known)
    return emit.op("Concat", *(size.value for size in sizes), axis=0)


def regroup(emit: Emitter, x: ir.Value, *sizes: Ints | int) -> ir.Value:
    """Reshape all but the batch axis. Every size is given, since -1 fails on an empty batch."""
    target = vector(emit, 0, *sizes)
    free = sum(isinstance(size, Ints) and size.known is None for size in sizes)
    batch = (proved.sizes(emit.anchor.inputs[0]) or [None])[0]
    if free == 1 and not isinstance(batch, int):
        # The runtime would put -1 in the place of the one computed size of a Concat.
        target = emit.op("Abs", target)
    return emit.op("Reshape", x, target)
