"""Rounding weights so that their errors cancel on the inputs that a layer really sees.

Rounding to nearest makes each weight's error least, but the output's error is `x @ E`. Where
inputs have the second moments `diag(d) + D.T @ D`, that costs `sum(d E^2) + |D E|^2`. Rows are
rounded one at a time, each compensating for the part of `D E` that the earlier ones left. This is
the error feedback of GPTQ; with few directions `D` it needs no matrix of inputs by inputs.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

from autotune.model.calibration import Channels
from autotune.transforms.graph.emit import Array

# Range calibration saw few inputs, so no channel is taken to be much smaller than the average.
_DAMPING = 0.1
_BATCH = 16
# Most trials round the same matrices in the same way, and this is most of a build's time.
_CACHE_BYTES = 256 << 20
_cache: dict[bytes, Array] = {}


@dataclass(frozen=True)
class Moments:
    """The second moments of a layer's inputs: `diag(rest) + directions.T @ directions`."""

    rest: Array
    directions: Array

    @classmethod
    def of(
        cls, channels: Channels | None, count: int, shrink: Array | float = 1.0
    ) -> Moments | None:
        """Keep `count` directions, for inputs that are first multiplied by `shrink`."""
        if channels is None or not count or not channels.lengths:
            return None
        directions = channels.principal() * shrink
        rest = np.square(np.array(channels.rest) * shrink) + np.square(directions[count:]).sum(0)
        floor = _DAMPING * rest.mean() + 1e-6 * np.square(directions).mean()
        return cls(rest + floor, directions[:count]) if floor > 0 else None


def steered(matrix: Array, scale: Array, low: Array | int, high: Array | int, on: Moments) -> Array:
    """Round a matrix of inputs by outputs to whole steps of `scale`, from `low` to `high`."""
    digest = hashlib.sha256(repr(matrix.shape).encode())
    for part in (matrix, scale, low, high, on.rest, on.directions):
        digest.update(np.ascontiguousarray(part).data)
    if (key := digest.digest()) not in _cache:
        _cache[key] = _steer(matrix, scale, low, high, on).astype(np.int16)
    steps = _cache[key] = _cache.pop(key)
    while sum(each.nbytes for each in _cache.values()) > _CACHE_BYTES:
        del _cache[next(iter(_cache))]
    return steps.astype(np.float32)


def _steer(matrix: Array, scale: Array, low: Array | int, high: Array | int, on: Moments) -> Array:
    # The largest inputs go first, while many rows are left to make up for them.
    order = np.argsort(-(np.square(on.directions).sum(0) / on.rest), kind="stable")
    directions = on.directions.T[order]
    weighted = directions / on.rest[order, None]
    remaining = np.cumsum((weighted[:, :, None] * directions[:, None, :])[::-1], axis=0)[::-1]
    gains = np.linalg.solve(remaining + np.eye(directions.shape[1]), weighted[:, :, None])[:, :, 0]
    directions, gains = directions.astype(np.float32), gains.astype(np.float32)
    matrix = np.ascontiguousarray(matrix)
    scale = np.broadcast_to(scale, matrix.shape)
    steps = np.empty(matrix.shape, np.float32)
    left = np.zeros((directions.shape[1], matrix.shape[1]), np.float32)
    # Within a batch, rows see each other's errors directly, and `left` is updated once.
    for start in range(0, len(order), _BATCH):
        part = slice(start, start + _BATCH)
        wanted = matrix[order[part]] - gains[part] @ left
        coupling, errors = gains[part] @ directions[part].T, np.zeros_like(wanted)
        for i, row in enumerate(order[part]):
            whole = np.rint((wanted[i] - coupling[i, :i] @ errors[:i]) / scale[row])
            steps[row] = np.minimum(np.maximum(whole, low), high)
            errors[i] = steps[row] * scale[row] - matrix[row]
        left += directions[part].T @ errors
    return steps
