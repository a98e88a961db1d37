"""Test on each run what a proof needs of the inputs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.padding.facts import InputAxis
from autotune.transforms.padding.proof import Proof


def begins_with_one(emit: Emitter, mask: ir.Value) -> ir.Value:
    """Test the first column of a mask, and give the results as a column."""
    return is_one(emit, emit.op("Slice", mask, emit.ints(0), *[emit.ints(1)] * 2), mask.dtype)


def is_one(emit: Emitter, x: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    """Compare elements of a mask of any type with 1."""
    exact = ir.DataType.DOUBLE if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    return emit.op("Equal", emit.op("Cast", x, to=exact), emit.const(1, exact.numpy()))


def sizes_hold(
    emit: Emitter, proof: Proof, shape: Callable[[ir.Value], ir.Value]
) -> list[ir.Value]:
    """Test the equalities and the limits of the inputs' sizes, as vectors of booleans."""

    def extents(axes: list[InputAxis]) -> ir.Value:
        inputs = list(dict.fromkeys(value for value, _ in axes))
        starts = np.cumsum([0, *(len(value.shape or ()) for value in inputs)])
        at = [int(starts[inputs.index(value)]) + axis for value, axis in axes]
        return emit.op("Gather", emit.op("Concat", *map(shape, inputs), axis=0), emit.ints(*at))

    holds = []
    if proof.equal:
        sides = zip(*proof.equal, strict=True)
        holds.append(emit.op("Equal", *(extents(list(side)) for side in sides)))
    if proof.limits:
        most = emit.ints(*proof.limits.values())
        holds.append(emit.op("LessOrEqual", extents(list(proof.limits)), most))
    return holds
