"""Rounding weights to integers, on arrays alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from autotune.model.calibration import Channels
from autotune.transforms.graph.emit import Array
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.steering import Moments, steered

# x86 without VNNI adds two neighbouring uint8 x int8 products in 16 bits, and 255 x 128 fits.
# Rounding can add one to the sum of a pair.
_PAIR_LIMIT = 127
_HALF = np.finfo(np.float16)
# A channel that was near zero in range calibration must not be scaled up without bound.
_PEAK_FLOOR = 0.25
# Below this many times the median, setting channels apart costs more time than it saves error.
_OUTLIER_RATIO = 4


@dataclass(frozen=True)
class Grid:
    """Integers that stand for `(values - zero) * scale`."""

    values: Array
    scale: Array
    zero: Array


def by_column(matrix: Array, scheme: Scheme, moments: Moments | None = None) -> Grid:
    """Round a matrix of inputs by outputs to 8 bits, with a scale for each output or for all."""
    if scheme.weight_type.startswith("u") and not scheme.symmetric_weights:
        axis, top = 0 if scheme.per_channel else None, 2 * _top(scheme) + 1
        low, high = np.minimum(matrix.min(axis), 0), np.maximum(matrix.max(axis), 0)
        scale = _positive((high - low) / top)
        zero = np.rint(-low / scale)
        values = _steps(matrix, scale, -zero, top - zero, moments) + zero
        return Grid(values.astype(np.uint8), scale, np.asarray(zero, np.uint8))
    scale, top = symmetric_scale(matrix, scheme), _top(scheme)
    return centered(_steps(matrix, scale, -top, top, moments), scale, scheme)


def symmetric_scale(matrix: Array, scheme: Scheme, room: float = 0) -> Array:
    """Give the least step with which the weights fit the scheme's range, less some steps."""
    axis = 0 if scheme.per_channel else None
    scale = np.maximum(matrix.max(axis), -matrix.min(axis)) / (_top(scheme) - room)
    signed = not scheme.weight_type.startswith("u")
    if scheme.reduce_range == "pairs" and signed and len(matrix) > 1:
        pairs = np.abs(matrix[:-1:2] + matrix[1::2]).max(axis)
        scale = np.maximum(scale, pairs / (_PAIR_LIMIT - room))
    return _positive(scale)


def centered(steps: Array, scale: Array, scheme: Scheme) -> Grid:
    """Store signed whole numbers in the scheme's type."""
    kind, middle = (np.uint8, 128) if scheme.weight_type.startswith("u") else (np.int8, 0)
    return Grid(
        (steps + middle).astype(kind), np.asarray(scale), np.full(scale.shape, middle, kind)
    )


def by_block(rows: Array, bits: int, block: int, moments: Moments | None = None) -> Grid:
    """Round each row in blocks, padded with zeros, to `[rows, blocks, block]` signed integers.

    A scale takes the sign that puts its block's peak on the longer, negative side of the range.
    Scales are float16 where that can hold them.
    """
    width = rows.shape[1]
    if padding := -width % block:
        rows = np.pad(rows, ((0, 0), (0, padding)))
    blocks = rows.reshape(len(rows), -1, block)
    half = 1 << (bits - 1)
    scale = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2) / np.float32(-half)
    sizes = np.abs(scale)
    if sizes.max() < _HALF.max and sizes.mean() > _HALF.tiny / 8:
        scale = scale.astype(np.float16)
    step = np.where(scale == 0, np.finfo(np.float32).max, scale.astype(np.float32))
    values = _steps(blocks, step, -half, half - 1, None)
    if moments:
        each = np.repeat(step[:, :, 0].T, block, axis=0)[:width]
        whole = steered(rows[:, :width].T, each, -half, half - 1, moments)
        values = np.pad(whole.T, ((0, 0), (0, padding))).reshape(blocks.shape)
    return Grid(values.astype(np.int8), scale, np.zeros((), np.int8))


def smoothing(channels: Channels, matrices: list[Array], percent: int) -> Array:
    """Give the factors that move outliers from an input's channels into the weights' rows.

    This is SmoothQuant: `x @ W = (x / s) @ (s W)` with `s = peak(x)^a / peak(W)^(1 - a)`.
    """
    return balancing(*_peaks(channels, matrices), percent)


def sizes(channels: Channels, matrices: list[Array]) -> tuple[Array, Array]:
    """Give each input channel's RMS value, and the norm of the weights that it meets."""
    inputs = np.sqrt(np.square(channels.rest) + np.square(channels.principal()).sum(0))
    squares = [np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64) for matrix in matrices]
    return inputs, np.sqrt(np.sum(squares, 0))


def balancing(inputs: Array, weights: Array, percent: int) -> Array:
    """Give the factors that even out the sizes of each channel's inputs and weights."""
    if not percent:
        return np.ones(len(inputs), np.float32)
    strength = percent / 100
    factors = _floored(inputs) ** strength / _floored(weights) ** (1 - strength)
    return np.asarray(factors / np.median(factors), np.float32)


def outliers(channels: Channels, matrices: list[Array], count: int) -> Array:
    """Choose up to `count` channels whose inputs times weights far exceed the others'."""
    reach = np.multiply(*_peaks(channels, matrices))
    largest = np.argsort(-reach, kind="stable")[: min(count, len(reach) // 8)]
    if not largest.size or reach.max() <= _OUTLIER_RATIO * np.median(reach):
        return largest[:0]
    return np.sort(largest)


def _top(scheme: Scheme) -> int:
    return 63 if scheme.reduce_range == "true" else 127


def _peaks(channels: Channels, matrices: list[Array]) -> tuple[Array, Array]:
    inputs = np.maximum(np.abs(channels.low), np.abs(channels.high))
    return inputs, np.max([np.abs(matrix).max(1) for matrix in matrices], axis=0)


def _steps(
    weights: Array, scale: Array, low: Array | int, high: Array | int, moments: Moments | None
) -> Array:
    if moments:
        return steered(weights, scale, low, high, moments)
    steps: Array = weights / scale
    return np.clip(np.rint(steps, out=steps), low, high, out=steps)


def _floored(peaks: Array) -> Array:
    floor = _PEAK_FLOOR * float(np.median(peaks)) or float(peaks.mean()) or 1.0
    return np.maximum(peaks.astype(np.float64), floor)


def _positive(scale: Array) -> Array:
    return np.asarray(np.where(scale > np.finfo(np.float32).tiny, scale, 1), np.float32)
