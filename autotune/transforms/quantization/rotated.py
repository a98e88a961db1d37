"""Dynamic quantization of products after a rotation, which spreads each large value over a block.

    x @ W  =  step * (int8((x / s) R / step) @ int8(R' s W))  +  x[outliers] @ W[outliers]

`R` is a Hadamard matrix on each block of channels, as in QuaRot. Smoothing and outliers help only
with channels that are always large; this also helps with the few values that a GELU lets through,
which are others in each row. Rotated rows are about symmetric, so each needs only a `step` of its
own, and no row changes another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autotune.model.calibration import Channels, Ranges
from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, operand, optional
from autotune.transforms.quantization import doubled, grids
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.sites import matrix_of, sharing
from autotune.transforms.quantization.steering import Moments

_TOP = 127
_ZERO = 128
# Keeps a row of zeros from dividing by zero.
_TINY = 1e-30
# The noise has to be so many times as large without a safeguard, or it is not worth its time.
_FOR_BALANCING, _FOR_OUTLIERS = 1.1, 1.3


def products(nodes: Sequence[ir.Node], scheme: Scheme, ranges: Ranges) -> None:
    """Replace MatMul and Gemm nodes. Those that read the same input round it once."""
    for group in sharing(nodes, operand):
        _replace(group, scheme, ranges.channels.get(str(operand(group[0]).name)))


def _replace(group: Sequence[ir.Node], scheme: Scheme, channels: Channels | None) -> None:
    emit, x = Emitter(group[0], "rotate"), operand(group[0])
    matrices = [matrix_of(node) for node in group]
    size = math.gcd(len(matrices[0]), scheme.rotation)
    rotation = _hadamard(size) * _signs(size)
    factors, outliers = _smoothing_and_outliers(channels, matrices, scheme, size)
    in_float = (
        emit.op("Gather", x, emit.const(outliers, np.int64), axis=-1) if outliers.size else None
    )
    shrink = np.divide(1, factors, out=np.zeros_like(factors), where=factors != 0)
    if (shrink != 1).any():
        x = emit.op("Mul", x, emit.const(shrink))
    if size > 1:
        blocks = emit.op("MatMul", emit.reshape(x, -1, size), emit.const(rotation.T))
        x = emit.op("Reshape", blocks, emit.op("Shape", x), allowzero=1)
    values, step, middle = (
        _rounded(emit, x, scheme)
        if scheme.per_row or scheme.doubled
        else emit.multi("DynamicQuantizeLinear", 3, x)
    )
    if moments := Moments.of(channels, 0 if scheme.doubled else scheme.steering, shrink):
        rest = moments.rest.reshape(-1, size).mean(1).repeat(size)
        moments = Moments(rest, _rotated(moments.directions.T, rotation).T)
    for node, matrix in zip(group, matrices, strict=True):
        emit = Emitter(node, "int8")
        turned = _rotated(matrix * factors[:, None], rotation)
        grid = (
            doubled.weights(turned, scheme)
            if scheme.doubled
            else grids.by_column(turned, scheme, moments)
        )
        stored, zero = (emit.const(part, grid.values.dtype) for part in (grid.values, grid.zero))
        # Written out, this would be fused with the bias, which the kernel adds before a row's step.
        inputs = values, stored, step, emit.const(grid.scale), middle, zero
        y = emit.op("MatMulIntegerToFloat", *inputs, domain=RUNTIME_DOMAIN)
        if in_float is not None:
            y = emit.op("Add", y, emit.op("MatMul", in_float, emit.const(matrix[outliers])))
        emit.replace(emit.plus(y, optional(node, 2)))


def _smoothing_and_outliers(
    channels: Channels | None, matrices: list[Array], scheme: Scheme, block: int
) -> tuple[Array, Array]:
    """Give each channel's factor, and the outliers, whose factor is 0.

    Each costs passes over the input or the output, so it is used only where it lowers the noise.
    """
    factors, outliers = np.ones(len(matrices[0]), np.float32), np.zeros(0, np.int64)
    if channels is None:
        return factors, outliers
    inputs, weights = grids.sizes(channels, matrices)

    def noise(factors: Array) -> float:
        """A row's step follows its largest block, and the weights pass its error on."""
        scaled = np.divide(inputs, factors, out=np.zeros_like(inputs), where=factors != 0)
        step = np.linalg.norm(scaled.reshape(-1, block), axis=1).max()
        return float(step * np.linalg.norm(weights * factors))

    balanced = grids.balancing(inputs, weights, scheme.smoothing)
    apart, without = grids.outliers(channels, matrices, scheme.outliers), balanced.copy()
    without[apart] = 0
    choices = (
        (noise(factors), factors, outliers),
        (_FOR_BALANCING * noise(balanced), balanced, outliers),
        (_FOR_OUTLIERS * noise(without), without, apart),
    )
    return min(choices, key=lambda choice: choice[0])[1:]


def _rounded(emit: Emitter, x: ir.Value, scheme: Scheme) -> Sequence[ir.Value]:
    """Give the rows in 8 bits, the step of each or of all, and the zero point."""
    sizes, top = emit.op("Abs", x), doubled.TOP if scheme.doubled else _TOP
    if scheme.per_row:
        peaks = emit.op("ReduceMax", sizes, emit.ints(-1))
    else:
        peaks = emit.op("ReduceMax", sizes, keepdims=0)
    steps = emit.op("Add", emit.op("Mul", peaks, emit.const(1 / top)), emit.const(_TINY))
    x, middle = emit.op("Mul", x, emit.op("Reciprocal", steps)), emit.const(_ZERO, np.uint8)
    if scheme.doubled:
        return doubled.inputs(emit, x, middle), steps, middle
    return emit.op("QuantizeLinear", x, emit.const(1), middle), steps, middle


def _hadamard(size: int) -> Array:
    """Give the Hadamard matrix of a power of two, scaled so that it is its own inverse."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return np.asarray(matrix / math.sqrt(size), np.float32)


def _rotated(matrix: Array, rotation: Array) -> Array:
    blocks = matrix.reshape(-1, len(rotation), matrix.shape[1])
    return np.asarray((rotation @ blocks).reshape(matrix.shape))


def _signs(count: int) -> Array:
    """Rudin and Shapiro's signs. Without them a block's mean would gather in its first channel."""
    return np.array([(-1) ** (i & i >> 1).bit_count() for i in range(count)], np.float32)
