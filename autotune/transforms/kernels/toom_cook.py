"""Conv by the Toom-Cook (Winograd) algorithm, which trades multiplications for copies.

A tile of m outputs of an r-tap filter takes m + r - 1 products a channel instead of m * r,
along each axis; `autotune.transforms.kernels.tiling` has the algebra. A variant is the tile: "4" on
every axis that has more than one tap, or "4x2" for height and width apart, where 1 leaves
an axis untiled. With a "c" after it, the products are one grouped Conv: which of the runtime's
kernels multiplies faster depends on the processor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from autotune.model.case import Case, Tile
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.kernels import convolution, products, tiling

LINEAR = ("2", "4", "6", "8", "10")
PLANAR = (
    *(str(tile) for tile in range(2, 8)),
    *(f"{h}x{w}" for h in range(1, 8) for w in range(1, 8) if h != w),
)


def decline(case: Case) -> str:
    """Say why the case is not a dense Conv whose outputs share inputs."""
    if reason := convolution.decline_dense(case):
        return reason
    return "" if _tiled_axes(case) else "neighbouring outputs share no input"


def size(case: Case) -> int:
    """Give the harmonic mean of channels and filters: the products saved for each copy made."""
    return convolution.width(case)


def variants(case: Case) -> Sequence[str]:
    """List the three tiles with the least estimated work, and "4", which suits any size.

    The first two also come as a Conv. Where that is the usual form anyway, all say so, since a
    model with free axes does not show how few tiles there are.
    """
    by_work: dict[float, str] = {}
    for name in LINEAR if _tiled_axes(case) == 1 else PLANAR:
        # Equal work means the same tiling or its mirror image.
        by_work.setdefault(_work(case, name), name)
    ranked = [by_work[work] for work in sorted(by_work)]
    names = []
    for index, tile in enumerate(ranked[:4] if "4" in ranked[:4] else [*ranked[:3], "4"]):
        shape, tiles = _products(case, tile)
        if products.choose(shape, tiles) is not products.grouped:
            names.append(tile)
        if tile not in names or (index < 2 and products.in_blocks(shape)):
            names.append(f"{tile}c")
    return names


def ladder() -> Sequence[Case]:
    """List 3x3 layers of growing width."""
    return [convolution.conv_case(n, n, (28, 28), 3) for n in (8, 16, 24, 32, 48, 64, 96, 128)]


def replace(node: ir.Node, variant: str) -> None:
    """Replace a Conv."""
    form = products.grouped if Tile.named(variant).as_conv else None
    tiling.replace_conv(Emitter(node, "toom_cook"), Tile.named(variant).sizes * 2, form)


def _plan(case: Case, variant: str) -> list[tiling.Tiling]:
    return tiling.plan(convolution.case_axes(case), Tile.named(variant).sizes * 2)


def _tiled_axes(case: Case) -> int:
    return sum(t.tile > 1 for t in _plan(case, "2"))


def _products(case: Case, variant: str) -> tuple[tuple[int, int, int], int]:
    """Give the shape [points, depth, filters] of the transformed weight, and count the tiles."""
    tilings = _plan(case, variant)
    outputs = convolution.case_outputs(case)
    tiles = math.prod(t.count(n) for t, n in zip(tilings, outputs, strict=True))
    filters, channels = case.weight_shape[:2]
    depth = channels * math.prod(len(t.starts) for t in tilings)
    return (math.prod(t.points for t in tilings), depth, filters), tiles


def _work(case: Case, variant: str) -> float:
    """Estimate the time in multiply-adds; it only ranks the variants that are then timed."""
    (points, depth, filters), tiles = _products(case, variant)
    rows, tilings = case.input_shape[0] * tiles, _plan(case, variant)
    # Reading a weight from memory costs about seven products, and copying a datum fourteen.
    per_datum = 14 + sum(t.points for t in tilings if t.tile > 1)
    return points * (depth * filters * (rows + 7) + per_datum * rows * (depth + filters))
