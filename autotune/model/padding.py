"""Finding the inputs that mark padding, from the feeds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.model.facts import Port
from autotune.model.feeds import Feed

# Packing copies tensors, so it pays only if it leaves out at least this share of the positions.
LEAST_PADDING = 0.05


def padding_masks(inputs: Sequence[Port], feeds: Sequence[Feed]) -> tuple[str, ...]:
    """Name the 2-D inputs of zeros and ones that look like padding masks in these feeds.

    In some feed a row of a mask ends in zeros, and in every feed some row begins with a one,
    which segment ids do not. Whether the model uses it as a mask is for the graph to show.
    """
    candidates, padded = [port.name for port in inputs], set()
    for feed in feeds:
        if not candidates:
            break
        arrays = feed.arrays
        candidates = [name for name in candidates if _is_mask(arrays[name])]
        padded |= {name for name in candidates if not arrays[name][:, -1].all()}
    return tuple(name for name in candidates if name in padded)


def trimmable_masks(inputs: Sequence[Port], feeds: Sequence[Feed]) -> tuple[str, ...]:
    """Name the padding masks whose last column is padding in all rows of some feed."""
    masks = padding_masks(inputs, feeds)
    return tuple(m for m in masks if not all(feed.arrays[m][:, -1].any() for feed in feeds))


def ragged_masks(inputs: Sequence[Port], feeds: Sequence[Feed]) -> tuple[str, ...]:
    """Name the padding masks whose rows differ enough in length to be worth packing."""
    found = []
    for mask in padding_masks(inputs, feeds):
        lengths = [_lengths(feed.arrays[mask]) for feed in feeds]
        trimmed = sum(rows.size * rows.max() for rows in lengths)
        if sum(rows.sum() for rows in lengths) < (1 - LEAST_PADDING) * trimmed:
            found.append(mask)
    return tuple(found)


def _lengths(mask: np.ndarray) -> np.ndarray:
    """Count the positions that each row needs: all of them unless it begins with a one."""
    lengths: np.ndarray = mask.shape[1] - mask[:, ::-1].argmax(axis=1)
    lengths[mask[:, 0] == 0] = mask.shape[1]
    return lengths


def _is_mask(array: np.ndarray) -> bool:
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        return False
    return bool(np.isin(array, (0, 1)).all() and array[:, 0].any())
