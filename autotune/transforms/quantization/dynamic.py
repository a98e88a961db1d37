"""Dynamic quantization: 8-bit weights, and activations that are rounded on each run.

The operators are those that the runtime's quantizer writes and its sessions fuse. That
quantizer has one scale for a whole activation and cannot smooth, which is too coarse for
transformers, so products are written here:

    x @ W  =  peak * (int8(x / s / peak) @ int8(s W))  +  x[outliers] @ W[outliers]

`peak` is each row's own, `s` smooths the channels, and the few `outliers` are left out of the
integer product.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from autotune.model.calibration import Ranges
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.nodes import attributes_of, operand, optional
from autotune.transforms.quantization import grids
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.sites import matrix_of, sharing, weight_of
from autotune.transforms.quantization.steering import Moments

_FLOAT = int(ir.DataType.FLOAT)
# Keeps a row of zeros from dividing by zero.
_TINY = 1e-30


@dataclass(frozen=True)
class _Rounded:
    """An activation in 8 bits, and what was divided out of it first."""

    values: ir.Value
    scale: ir.Value
    zero: ir.Value
    peaks: ir.Value | None
    factors: Array
    moments: Moments | None
    # The channels that stay in float, and their values.
    outliers: Array
    in_float: ir.Value | None


def products(nodes: Sequence[ir.Node], scheme: Scheme, ranges: Ranges) -> None:
    """Replace MatMul and Gemm nodes. Those that read the same input round it once."""
    for group in sharing(nodes, operand):
        rounded = _round_input(group, scheme, ranges)
        for node in group:
            _product(node, rounded, scheme)


def convolution(node: ir.Node, scheme: Scheme) -> None:
    """Replace a Conv by ConvInteger."""
    emit, weight = Emitter(node, "int8"), array(weight_of(node))
    # The kernel takes one zero point, and pairs weights in an order of its own.
    scheme = replace(scheme.unpaired(), symmetric=True, weight_symmetric="auto")
    grid = grids.by_column(weight.reshape(len(weight), -1).T, scheme)
    x, scale, zero = emit.multi("DynamicQuantizeLinear", 3, node.inputs[0])
    kind, along = grid.values.dtype, (-1, *[1] * (weight.ndim - 2))
    stored = emit.const(grid.values.T.reshape(weight.shape), kind)
    attributes = attributes_of(node)
    y = emit.op("ConvInteger", x, stored, zero, emit.const(grid.zero.flat[0], kind), **attributes)
    scales = emit.op("Mul", scale, emit.const(grid.scale.reshape(along)))
    y = emit.op("Mul", emit.op("Cast", y, to=_FLOAT), scales)
    if (bias := optional(node, 2)) is not None:
        y = emit.op("Add", y, emit.reshape(bias, *along))
    emit.replace(y)


def _round_input(group: Sequence[ir.Node], scheme: Scheme, ranges: Ranges) -> _Rounded:
    emit, x = Emitter(group[0], "round"), operand(group[0])
    channels, matrices = ranges.channels.get(str(x.name)), [matrix_of(node) for node in group]
    factors, outliers = np.ones(len(matrices[0]), np.float32), np.zeros(0, np.int64)
    if channels:
        factors = grids.smoothing(channels, matrices, scheme.smoothing)
        outliers = grids.outliers(channels, matrices, scheme.outliers)
    in_float = (
        emit.op("Gather", x, emit.const(outliers, np.int64), axis=-1) if outliers.size else None
    )
    shrink = 1 / factors
    shrink[outliers] = factors[outliers] = 0
    if (shrink != 1).any():
        x = emit.op("Mul", x, emit.const(shrink))
    peaks = None
    if scheme.per_row:
        peaks = emit.op("ReduceMax", emit.op("Abs", x), emit.ints(-1))
        peaks = emit.op("Add", peaks, emit.const(_TINY))
        x = emit.op("Mul", x, emit.op("Reciprocal", peaks))
    values, scale, zero = emit.multi("DynamicQuantizeLinear", 3, x)
    moments = Moments.of(channels, scheme.steering, shrink)
    return _Rounded(values, scale, zero, peaks, factors, moments, outliers, in_float)


def _product(node: ir.Node, x: _Rounded, scheme: Scheme) -> None:
    emit, matrix = Emitter(node, "int8"), matrix_of(node)
    grid = grids.by_column(matrix * x.factors[:, None], scheme, x.moments)
    stored, zero = (emit.const(part, grid.values.dtype) for part in (grid.values, grid.zero))
    y = emit.op("Cast", emit.op("MatMulInteger", x.values, stored, x.zero, zero), to=_FLOAT)
    y = emit.op("Mul", y, emit.op("Mul", x.scale, emit.const(grid.scale, np.float32)))
    if x.peaks is not None:
        y = emit.op("Mul", y, x.peaks)
    if x.in_float is not None:
        y = emit.op("Add", y, emit.op("MatMul", x.in_float, emit.const(matrix[x.outliers])))
    emit.replace(emit.plus(y, optional(node, 2)))
