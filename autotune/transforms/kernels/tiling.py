"""A dense convolution, channels last, as Gather and MatMul over tiles of outputs.

Along one axis, F(m, r) gives m outputs of an r-tap filter from m + r - 1 products:

    y = A [(G w) * (B x)]

G evaluates the filter's polynomial at m + r - 1 points, and A and B are the transposes of
evaluation and interpolation. Summed over channels, the product at each point is a MatMul.

A filter that is long or strided is cut into runs of r evenly spaced taps, whose inputs are
stacked like further channels. With m = r = 1 every tap is a run, and this is im2col.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.indices import Ints, regroup, vector
from autotune.transforms.kernels import convolution, products
from autotune.transforms.kernels.convolution import Axis, Image

# Rounding grows about threefold with each point, and the growth of two axes multiplies.
MOST_POINTS = {1: 14, 2: 9}


@dataclass(frozen=True)
class Tiling:
    """F(tile, run) along one axis."""

    axis: Axis
    tile: int
    run: int

    @property
    def points(self) -> int:
        """The number of products in a tile."""
        return self.tile + self.run - 1

    @property
    def spacing(self) -> int:
        """The distance between a tile's outputs; as many tiles interleave to fill a block."""
        if self.tile == 1:
            return 1
        return self.axis.dilation // math.gcd(self.axis.stride, self.axis.dilation)

    @property
    def starts(self) -> list[int]:
        """The first tap of each run."""
        phases = _phases(self.axis)
        return [tap for tap in range(self.axis.taps) if tap // phases % self.run == 0]

    def count(self, outputs: int) -> int:
        """Count the tiles that cover this many outputs."""
        return math.ceil(outputs / (self.tile * self.spacing)) * self.spacing

    def matrices(self) -> tuple[Array, Array, Array]:
        """Give A [tile, points], G [points, runs, taps] and B [points, points]."""
        # The points tan(angle) are spread evenly over the projective line, the point 1 first.
        angles = (np.pi / 4 + np.pi * np.arange(self.points) / self.points)[:, None]

        def powers(count: int) -> Array:
            degree = np.arange(count)
            return np.asarray(np.sin(angles) ** degree * np.cos(angles) ** degree[::-1])

        taps = np.add.outer(self.starts, np.arange(self.run) * _phases(self.axis))
        picks = taps[..., None] == np.arange(self.axis.taps)
        # With largest entry 1 in each column of A, the point 1 reaches every output unscaled.
        scale = np.abs(powers(self.tile)).max(axis=1, keepdims=True)
        weight = np.einsum("pr,grt->pgt", powers(self.run) * scale, picks)
        return (powers(self.tile) / scale).T, weight, np.linalg.inv(powers(self.points)).T


def _phases(axis: Axis) -> int:
    """Count the interleaved sub-filters, each of which slides over its inputs one by one."""
    return axis.stride // math.gcd(axis.stride, axis.dilation)


def plan(axes: Sequence[Axis], tiles: Sequence[int]) -> list[Tiling]:
    """Tile each axis as asked, in runs short enough to keep rounding small."""
    lengths = [math.ceil(axis.taps / _phases(axis)) for axis in axes]
    tiles = [tile if length > 1 else 1 for tile, length in zip(tiles, lengths, strict=False)]
    most = MOST_POINTS[max(1, sum(tile > 1 for tile in tiles))]
    tilings = []
    for axis, asked, length in zip(axes, tiles, lengths, strict=True):
        tile = min(asked, most - 1)
        runs = math.ceil(length / (most - tile + 1))
        tilings.append(Tiling(axis, tile, math.ceil(length / runs) if tile > 1 else 1))
    return tilings


def replace_conv(emit: Emitter, tiles: Sequence[int], form: products.Form | None = None) -> None:
    """Replace the anchor, a Conv, using the first of `tiles` for its first axis and so on."""
    weight, bias, axes = convolution.operands(emit.anchor)
    image = convolution.channels_last(emit, len(axes))
    image = convolve(emit, image, weight, bias, plan(axes, tiles), form)
    emit.replace(convolution.channels_first(emit, image.value, len(axes)))


def convolve(
    emit: Emitter,
    image: Image,
    weight: Array,
    bias: Array | None,
    tilings: Sequence[Tiling],
    form: products.Form | None = None,
) -> Image:
    """Convolve with a weight of shape [filters, channels, *taps], by default in the usual form."""
    filters, channels = weight.shape[:2]
    extents = [t.axis.extent(emit, n) for t, n in zip(tilings, image.sizes, strict=True)]
    fronts, outputs = zip(*extents, strict=True)
    blocks = [n.ceil_div(t.tile * t.spacing) for t, n in zip(tilings, outputs, strict=True)]
    tiled = [t for t in tilings if t.tile > 1]
    points = _weight_at_points(weight, tilings)

    if all(t.axis.is_pointwise for t in tilings):
        z = emit.op("MatMul", image.value, emit.const(points[0]))
        return Image(emit.plus(z, bias), image.sizes)
    if not tiled:  # Its shapes are constants, which matters where a run takes microseconds.
        rows, index = _rows(emit, image, channels, tilings, fronts, blocks, by_tile=True)
        z = emit.op("Gather", rows, index.value, axis=1)
        z = emit.reshape(z, 0, *[0] * len(tilings), points.shape[1])
        return Image(emit.plus(emit.op("MatMul", z, emit.const(points[0])), bias), outputs)

    counts = [n * t.spacing for t, n in zip(tilings, blocks, strict=True)]
    tiles = math.prod(counts[1:], start=counts[0])
    tile_count = None if tiles.known is None else tiles.known.item()
    form = form or products.choose(points.shape, tile_count)
    by_tile = form is products.grouped
    rows, index = _rows(emit, image, channels, tilings, fronts, blocks, by_tile=by_tile)
    z = emit.op("Gather", rows, index.reshape(-1).value, axis=1)
    inward = [t.matrices()[2] for t in tiled]
    z = _transform(emit, z, inward, tiles, points.shape[1], by_tile=by_tile)
    z, bias = form(emit, z, tiles, points, bias)
    z = _transform(emit, z, [t.matrices()[0] for t in tiled], tiles, filters, by_tile=by_tile)
    area = math.prod(t.tile for t in tiled)
    if bias is not None:
        # The runtime broadcasts row by row, so long rows are faster.
        z = emit.op("Add", regroup(emit, z, tiles, area * filters), emit.const(np.tile(bias, area)))

    places = _places(emit, tilings, blocks, outputs, by_tile=by_tile)
    rows = regroup(emit, z, tiles * area, filters)
    return Image(emit.op("Gather", rows, places.value, axis=1), outputs)


def _transform(
    emit: Emitter, z: ir.Value, matrices: Sequence[Array], tiles: Ints, row: int, *, by_tile: bool
) -> ir.Value:
    """Multiply each axis of points by its matrix; a tile has `row` numbers at each point."""
    for i, matrix in enumerate(matrices):
        outer = math.prod(len(done) for done in matrices[:i])
        inner = row * math.prod(later.shape[1] for later in matrices[i + 1 :])
        if by_tile:
            z = regroup(emit, z, tiles * outer, matrix.shape[1], inner)
        else:
            z = regroup(emit, z, outer, matrix.shape[1], tiles * inner)
        z = emit.op("MatMul", emit.const(matrix), z)
    return z


def _weight_at_points(weight: Array, tilings: Sequence[Tiling]) -> Array:
    """Transform the weight to [points, runs * channels, filters]."""
    spread: Array = np.ones((1, 1, 1))
    for tiling in tilings:
        spread = np.kron(spread, tiling.matrices()[1])
    count, runs, taps = spread.shape
    by_tap = weight.reshape(*weight.shape[:2], taps).T.reshape(taps, -1).astype(np.float64)
    points = np.empty((count, runs, by_tap.shape[1]), np.float32)
    for point, rows in zip(points, spread, strict=True):
        point[:] = rows @ by_tap
    return points.reshape(count, -1, len(weight))


def _rows(
    emit: Emitter,
    image: Image,
    channels: int,
    tilings: Sequence[Tiling],
    fronts: Sequence[Ints],
    blocks: Sequence[Ints],
    *,
    by_tile: bool,
) -> tuple[ir.Value, Ints]:
    """Give the padded rows, and the indices of overlapping tiles as [*points, *tiles, *runs].

    With `by_tile`, the tiles come before the points.
    """
    rank = len(tilings)
    runs = math.prod(len(tiling.starts) for tiling in tilings)
    backs, lengths, index, wide = [], [], Ints(emit, 0), 1
    for i, tiling in enumerate(tilings):
        axis, block = tiling.axis, tiling.tile * tiling.spacing
        within = np.arange(tiling.points) * tiling.spacing * axis.stride
        offsets = np.add.outer(within, np.array(tiling.starts) * axis.dilation)
        # Tiles that interleave along the last axis lie side by side, and move as one long row.
        side_by_side = i == rank - 1 and axis.stride == 1 and runs == 1 and not by_tile
        wide = tiling.spacing if side_by_side else 1
        span = (tiling.spacing - 1) * axis.stride + int(offsets.max()) + 1
        if blocks[i].known is None and wide == 1 and not axis.auto_pad.startswith("SAME"):
            # Padding for the worst size is cheaper than working it out on each run.
            backs.append(Ints(emit, max(axis.pads[1] + span - axis.reach, 0)))
        else:
            needed = blocks[i] * (block * axis.stride) + (span - block * axis.stride)
            backs.append((needed - fronts[i] - image.sizes[i]).at_least(0))

        corners = blocks[i].range(block * axis.stride // wide)
        if tiling.spacing > wide:
            corners = corners.reshape(-1, 1) + np.arange(tiling.spacing) * axis.stride
        shape = [1] * 3 * rank
        shape[i + rank * (not by_tile)] = -1
        corners = corners.reshape(*shape)
        shape = [1] * 3 * rank
        shape[i + rank * by_tile], shape[i + 2 * rank] = offsets.shape
        along = corners + offsets.reshape(shape) // wide
        lengths.append((image.sizes[i] + (fronts[i] + backs[i])) // wide)
        index = index * lengths[i] + along if i else along

    z = image.value
    if not all(pad.equals(0) for pad in (*fronts, *backs)):
        z = emit.op("Pad", z, vector(emit, 0, *fronts, 0, 0, *backs, 0))
    if rank > 1 or wide > 1:
        z = regroup(emit, z, math.prod(lengths[1:], start=lengths[0]), wide * channels)
    return z, index


def _places(
    emit: Emitter,
    tilings: Sequence[Tiling],
    blocks: Sequence[Ints],
    outputs: Sequence[Ints],
    *,
    by_tile: bool,
) -> Ints:
    """Find each output's row in [*places in a tile, *tiles], or the reverse with `by_tile`."""
    counts = [n * tiling.spacing for tiling, n in zip(tilings, blocks, strict=True)]
    if by_tile:
        place_step, tile_step = Ints(emit, 1), Ints(emit, math.prod(t.tile for t in tilings))
    else:
        place_step, tile_step = math.prod(counts[1:], start=counts[0]), Ints(emit, 1)
    index = None
    for i, tiling in reversed(list(enumerate(tilings))):
        place, phase = np.divmod(np.arange(tiling.tile * tiling.spacing), tiling.spacing)
        corners = blocks[i].range(tiling.spacing) * tile_step
        along = corners.reshape(-1, 1) + (place_step * place + tile_step * phase)
        along = along.reshape(-1).head(outputs[i])
        index = along if index is None else along.reshape(-1, 1) + index
        if i:
            place_step, tile_step = place_step * tiling.tile, tile_step * counts[i]
    assert index is not None
    return index
