"""Three ways to multiply the data at each Toom-Cook point by that point's weight matrix.

Each takes weights of shape [points, depth, filters], and returns the products and any bias that
is still to be added. The first point reaches every output unscaled, so a bias added there is
added to all of them.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.indices import Ints, regroup

Result = tuple[ir.Value, Array | None]
Form = Callable[[Emitter, ir.Value, Ints, Array, Array | None], Result]

# The number of tiles assumed where a spatial axis is free.
USUAL_TILES = 128
FEW_TILES = 20
# The runtime's blocked convolution needs whole blocks of channels in each group.
CHANNEL_BLOCK = 16


def choose(shape: tuple[int, ...], tiles: int | None) -> Form:
    """Choose the form that copies least for this many tiles, or for an unknown number."""
    count, depth, filters = shape
    if count == 1:
        return separate
    rows = USUAL_TILES if tiles is None else tiles
    if depth * filters < 0.6 * rows * (depth + filters):
        return batched
    return grouped if in_blocks(shape) and rows <= FEW_TILES else separate


def in_blocks(shape: tuple[int, ...]) -> bool:
    """Tell whether weights of this shape suit `grouped`."""
    return shape[0] > 1 and shape[1] % CHANNEL_BLOCK == shape[2] % CHANNEL_BLOCK == 0


def batched(emit: Emitter, z: ir.Value, tiles: Ints, points: Array, bias: Array | None) -> Result:
    """One MatMul on [batch, points, tiles, depth]: no data is copied, but weights are, each run."""
    count, depth, _ = points.shape
    return emit.op("MatMul", regroup(emit, z, count, tiles, depth), emit.const(points)), bias


def separate(emit: Emitter, z: ir.Value, tiles: Ints, points: Array, bias: Array | None) -> Result:
    """A MatMul a point on [batch, points, tiles, depth]: the runtime packs each weight once."""
    count, depth, _ = points.shape
    z = regroup(emit, z, count, tiles, depth)
    parts = emit.multi("Split", count, z, axis=1, num_outputs=count) if count > 1 else [z]
    products = [emit.op("MatMul", x, emit.const(w)) for x, w in zip(parts, points, strict=True)]
    products[0] = emit.plus(products[0], bias)
    return emit.op("Concat", *products, axis=1) if count > 1 else products[0], None


def grouped(emit: Emitter, z: ir.Value, tiles: Ints, points: Array, bias: Array | None) -> Result:
    """A 1x1 Conv with a group a point on [batch, tiles, points, depth].

    With few tiles the time goes to reading the weights, which the Conv kernel does faster.
    """
    count, depth, filters = points.shape
    constants = [emit.const(points.swapaxes(1, 2).reshape(-1, depth, 1, 1))]
    if bias is not None:
        constants.append(emit.const(np.pad(bias, (0, (count - 1) * filters))))
    z = emit.transpose(regroup(emit, z, 1, tiles, count * depth), 0, 3, 1, 2)
    return emit.transpose(emit.op("Conv", z, *constants, group=count), 0, 2, 3, 1), None
