"""DFT and STFT as products with the Fourier basis.

A short transform is one MatMul. A longer one of N = P * Q points takes two, by Cooley and Tukey's
split: with n = Q * p + q, k = j + P * m and w = exp(-2 pi i / N),

    X[k] = sum over q of w^(q * k) * (sum over p of w^(Q * p * j) * x[n]).

The inner sum is one matrix for all q, and the outer one a matrix for each j. An STFT first gathers
its frames, in the longest pieces that both the frame and the step are made of.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.indices import Ints
from autotune.transforms.graph.nodes import operand, optional, rank, scalar
from autotune.transforms.operators.rule import fixed_size, rewriting
from autotune.transforms.operators.views import extents, product, view

_LONGEST_UNSPLIT = 256
_SMALLEST_FACTOR = 4
# The most numbers that a basis may add to the model.
_LARGEST_BASIS = 1 << 22


@dataclass(frozen=True)
class _Transform:
    """A transform of `points` numbers, each of 1 or 2 `parts`, that keeps the first `bins`."""

    points: int
    parts: int
    onesided: bool
    inverse: bool = False

    @property
    def bins(self) -> int:
        return self.points // 2 + 1 if self.onesided else self.points

    @property
    def factor(self) -> int:
        """P, or 1 for a transform that is not split."""
        tried = range(_SMALLEST_FACTOR, math.isqrt(self.points) + 1)
        factors = [p for p in tried if self.points % p == 0 and self.points > _LONGEST_UNSPLIT]
        return max(factors, default=1)

    @property
    def fits(self) -> bool:
        return 0 < 4 * self.parts * self.bins * self.points // self.factor <= _LARGEST_BASIS

    def roots(self, exponents: Array) -> Array:
        turns = exponents % self.points / self.points
        return np.asarray(np.exp((2j if self.inverse else -2j) * np.pi * turns))

    def basis(self, n: Array, k: Array) -> Array:
        """Give what each part of input n adds to bin k, as [*k's leading axes, n, parts, k]."""
        roots = self.roots(n[:, None, None] * k[..., None, None, :])
        scale = 1 / self.points if self.inverse else 1
        return np.asarray(roots * np.array([[scale], [1j * scale]])[: self.parts])


def _pairs(values: Array) -> Array:
    return np.stack([values.real, values.imag], -1)


def _spectrum(emit: Emitter, x: ir.Value, leading: Sequence[Ints], dft: _Transform) -> ir.Value:
    """Transform each of the `leading` signals that `x` holds, to [*leading, bins, 2]."""
    rows, p = product(emit, leading), dft.factor
    q, steps = dft.points // p, -(-dft.bins // p)
    if p == 1:
        basis = _pairs(dft.basis(np.arange(q), np.arange(steps))).reshape(q * dft.parts, -1)
        y = emit.op("MatMul", view(emit, x, rows, len(basis)), emit.const(basis))
        return view(emit, y, *leading, dft.bins, 2)
    inner = _pairs(dft.roots(q * np.outer(np.arange(p), np.arange(p)))).transpose(0, 2, 1)
    outer = dft.basis(np.arange(q), np.arange(p)[:, None] + p * np.arange(steps))
    outer = _pairs(np.stack([outer, 1j * outer], 1)).reshape(p, -1, 2 * steps)
    y = emit.op("MatMul", emit.const(inner.reshape(-1, p)), view(emit, x, rows, p, q * dft.parts))
    y = emit.transpose(view(emit, y, rows, p, 2 * q * dft.parts), 1, 0, 2)
    y = view(emit, emit.op("MatMul", y, emit.const(outer)), p, rows * steps, 2)
    y = view(emit, emit.transpose(y, 1, 0, 2), *leading, p * steps, 2)
    if p * steps == dft.bins:
        return y
    return emit.op("Slice", y, emit.ints(0), emit.ints(dft.bins), emit.ints(len(leading)))


def _dft(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, length, count = operand(node), optional(node, 1), rank(operand(node))
    axis = _axis(node)
    if axis is None or count < 3 or (axis := axis % count) == count - 1:
        return None
    given = fixed_size(x, axis)
    points = given if length is None else int(scalar(length) or 0)
    onesided, inverse = (bool(node.attributes.get_int(name)) for name in ("onesided", "inverse"))
    dft = _Transform(points, fixed_size(x, -1), onesided, inverse)
    if not (dft.fits and dft.parts <= 2 and 0 < given <= points) or (onesided and inverse):
        return None
    others = [i for i in range(count - 1) if i != axis]
    shape, order = extents(emit, x), [*others, axis, count - 1]
    if given < points:
        x = emit.op("Pad", x, emit.ints(0, points - given), None, emit.ints(axis))
    if axis == count - 2:
        return _spectrum(emit, x, shape[:-2], dft)
    y = _spectrum(emit, emit.transpose(x, *order), [shape[i] for i in others], dft)
    return emit.transpose(y, *(order.index(i) for i in range(count)))


def _axis(node: ir.Node) -> int | None:
    """Opset 20 made the axis an input, with another default."""
    if (given := optional(node, 2)) is not None:
        return None if (axis := scalar(given)) is None else int(axis)
    if "axis" in node.attributes:
        return node.attributes.get_int("axis")
    root = node.graph
    assert root is not None
    # A subgraph does not know the opset, but on three axes both defaults agree.
    opset = root.opset_imports.get("")
    return 1 if rank(operand(node)) == 3 else opset and (1 if opset < 20 else -2)


def _stft(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, step = operand(node), int(scalar(node.inputs[1]) or 0)
    window, length = optional(node, 2), optional(node, 3)
    points = int(scalar(length) or 0) if window is None else fixed_size(window, 0)
    dft = _Transform(points, 1, bool(node.attributes.get_int("onesided", 1)))
    real = rank(x) == 2 or (rank(x) == 3 and fixed_size(x, 2) == 1)
    if not real or step < 1 or not dft.fits:
        return None
    (batch, samples), piece = extents(emit, x)[:2], math.gcd(points, step)
    frames, pieces = (samples - (points - step)) // step, samples // piece
    x = emit.op("Slice", x, emit.ints(0), (pieces * piece).value, emit.ints(1))
    chosen = frames.range(step // piece).reshape(-1, 1) + np.arange(points // piece)
    x = emit.op("Gather", view(emit, x, batch, pieces, piece), chosen.value, axis=1)
    if window is not None:
        x = emit.op("Mul", view(emit, x, batch, frames, points), window)
    return _spectrum(emit, x, [batch, frames], dft)


fourier_matmul = rewriting("fourier", "no DFT or STFT has a fixed length", DFT=_dft, STFT=_stft)
