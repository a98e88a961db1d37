"""Two 8-bit values for each number: five times less error from an integer product twice as long.

A whole number `t` is written as `4a - 3b`, with `p = 3a + 4b` as near to zero as it can be. That is
within 12, so `a` and `b` fit 8 bits for `t` up to 778. With a weight `u = 4c - 3d` and its `q`,

    25 (a c + b d)  =  t u + p q

and `p q` is smaller than the error of rounding to `t` and `u`. A high and a low byte would need
three products, since each side's low byte has to meet the other's high one.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.quantization import grids
from autotune.transforms.quantization.scheme import Scheme

# With `k` nearest to `7t / 25`, `a = t - 3k` and `b = t - 4k`.
_SLOPE = 7 / 25
# `a` and `b` are about these multiples of `t`, and at most `_SLACK` away from them.
_FIRST, _SECOND, _SLACK = 4 / 25, -3 / 25, 2.5
TOP = int((127 - _SLACK) / _FIRST)


def inputs(emit: Emitter, t: ir.Value, middle: ir.Value) -> ir.Value:
    """Round rows of numbers up to `TOP` to rows of twice the length: all `a`, then all `b`."""
    k = emit.op("Round", emit.op("Mul", t, emit.const(_SLOPE)))
    a = emit.op("Sub", t, emit.op("Mul", k, emit.const(3)))
    halves: Sequence[ir.Value] = a, emit.op("Sub", a, k)
    rounded = (emit.op("QuantizeLinear", half, emit.const(1), middle) for half in halves)
    return emit.op("Concat", *rounded, axis=-1)


def weights(matrix: Array, scheme: Scheme) -> grids.Grid:
    """Round a matrix of inputs by outputs to one with twice the rows, to meet those inputs."""
    ideal = np.concatenate([np.float32(_FIRST) * matrix, np.float32(_SECOND) * matrix])
    scale = grids.symmetric_scale(ideal, scheme, 2 * _SLACK)
    u = np.rint(matrix / scale)
    k = np.rint(u * np.float32(_SLOPE))
    return grids.centered(np.concatenate([u - 3 * k, u - 4 * k]), 25 * scale, scheme)
