"""Centering: fitting a native layer's rounding to the channels of its usual input.

The error of a rounded product grows with the norm of the row times that of the column. Both shrink
if each channel is scaled so that its spread and its weights are alike in size, and if the row's
projection on the mean row is multiplied in float. native/c/rounding.h does that at run time.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from autotune.model.calibration import Centering
from autotune.native.layer import DOMAIN, Layer
from autotune.native.schedule import INTEGER_FORMATS, Schedule
from autotune.native.steps import CENTERING, SCHEDULE
from autotune.transforms.graph.emit import Array

# Each channel counts for this share of the average one, since it may be larger on other inputs.
_FLOOR = 0.15
# It costs some time, so it has to divide a layer's error by this much.
_WORTHWHILE = 1.2
_FEWEST_ROWS = 32


def fit_centering(layer: Layer, rows: Array, weights: Array) -> Centering | None:
    """Fit a layer to a sample of its input's rows, unless that gains little."""
    if len(rows) < _FEWEST_ROWS or not np.isfinite(rows).all():
        return None
    rows = rows.astype(np.float64)
    spreads, sizes = rows.std(0), _channel_norms(layer, weights)
    if not (spreads.any() and sizes.any() and np.isfinite(sizes).all()):
        return None
    factors = np.sqrt((sizes / sizes.mean() + _FLOOR) / (spreads / spreads.mean() + _FLOOR))
    scaled = rows * factors
    direction = scaled.mean(0)
    direction /= np.linalg.norm(direction) or 1
    rest = scaled - np.outer(scaled @ direction, direction)
    before = np.linalg.norm(rows) * np.linalg.norm(sizes)
    if before < _WORTHWHILE * np.linalg.norm(rest) * np.linalg.norm(sizes / factors):
        return None
    return Centering(tuple(factors.round(3).tolist()), tuple(direction.round(5).tolist()))


def set_centering(
    model: ir.Model, layers: Mapping[str, Layer], fitted: Mapping[str, Centering]
) -> None:
    """Give their centering to the native nodes whose schedules round rows."""
    for node in model.graph.all_nodes():
        if node.domain != DOMAIN or (own := fitted.get(str(node.name))) is None:
            continue
        layer = layers[str(node.name)]
        format = Schedule.of_numbers(node.attributes[SCHEDULE].as_ints()).format
        if format in INTEGER_FORMATS and layer.can_center and layer.channels == len(own.factors):
            values = [*own.factors, *own.direction]
            node.attributes[CENTERING] = ir.AttrFloat32s(CENTERING, values)


def _channel_norms(layer: Layer, weights: Array) -> Array:
    axis = int(layer.kind == "conv" or layer.transposed)
    axes = list(range(weights.ndim))
    return np.asarray(np.sqrt(np.einsum(weights, axes, weights, axes, [axis])), np.float64)
