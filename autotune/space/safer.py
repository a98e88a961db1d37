"""The values of a lossy recipe that round less, so that a given share of its error is left."""

from __future__ import annotations

from autotune.native.settings import MARGIN, WHOLE_MARGIN
from autotune.space.precision import KEEP_FLOAT, QUANTIZE
from autotune.space.space import Space
from autotune.spec import Value


def more_in_float(space: Space, knobs: dict[str, Value], share: float) -> dict[str, Value] | None:
    """Keep more groups of a quantized recipe in float, if enough of its gain is left."""
    ranking = space.rankings.get(str(knobs.get(QUANTIZE)))
    if ranking is None or KEEP_FLOAT in space.pinned:
        return None
    count = ranking.safer(int(knobs.get(KEEP_FLOAT, 0)), share)
    return knobs | {KEEP_FLOAT: count} if count else None


def larger_margins(space: Space, knobs: dict[str, Value], share: float = 1) -> list[Value]:
    """List the margins of native kernels that would do, from the least."""
    if MARGIN not in knobs:
        return []
    own = int(knobs[MARGIN])
    least = WHOLE_MARGIN - share * (WHOLE_MARGIN - own)
    margins = (each for knob in space.free if knob.name == MARGIN for each in knob.choices)
    return sorted((each for each in margins if own < int(each) >= least), key=int)
