"""The rows of a product as one row of an image's pixels, so that a 1x1 Conv can multiply them."""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter


def as_pixels(emit: Emitter, x: ir.Value, depth: int) -> tuple[ir.Value, ir.Value]:
    """Give `x` as [1, depth, 1, rows], and the sizes of all its axes but the last."""
    leading = emit.op("Shape", x, end=-1)
    rows, one = emit.op("ReduceProd", leading), emit.ints(1)
    # A Conv takes an empty batch but not an empty row.
    sizes = emit.op("Min", rows, one), one, emit.op("Max", rows, one), emit.ints(depth)
    row = emit.op("Reshape", x, emit.op("Concat", *sizes, axis=0), allowzero=1)
    return emit.transpose(row, 0, 3, 1, 2), leading


def as_rows(emit: Emitter, pixels: ir.Value, leading: ir.Value, width: int) -> ir.Value:
    """Undo `as_pixels` on a result with `width` channels."""
    y = emit.transpose(pixels, 0, 2, 3, 1)
    return emit.op("Reshape", y, emit.op("Concat", leading, emit.ints(width), axis=0), allowzero=1)
