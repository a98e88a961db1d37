"""Finding the input that marks padding, from the feeds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from autotune.model.facts import Port
from autotune.model.feeds import Feed

# With fewer padded feeds, a rewrite that relies on the mask would hardly be checked.
_PADDED_SHARE = 0.5


def padding_mask(inputs: Sequence[Port], feeds: Sequence[Feed]) -> str | None:
    """Name an input of ones that most feeds end with columns of zeros."""
    found = {}
    for port in inputs:
        masks = [feed.arrays[port.name] for feed in feeds]
        if all(m.ndim == 2 and m.size and m.dtype.kind in "biuf" for m in masks):
            flags = all(np.isin(mask, (0, 1)).all() and mask[:, 0].any() for mask in masks)
            if flags and sum(not mask[:, -1].any() for mask in masks) >= _PADDED_SHARE * len(masks):
                found[port.name] = sum(np.count_nonzero(mask) for mask in masks)
    # Segment ids look much the same, with fewer ones.
    return max(found, key=found.__getitem__, default=None)
