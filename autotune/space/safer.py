"""The values of a lossy recipe that round less, so that a given share of its error is left."""

from __future__ import annotations

from autotune.native.settings import MARGIN, WHOLE_MARGIN
from autotune.space.precision import DOUBLED, KEEP_FLOAT, QUANTIZE
from autotune.space.space import Space
from autotune.spec import Value

# Two 8-bit values for each number leave at most this share of the error.
_DOUBLED_ERROR = 0.25


def more_in_float(space: Space, knobs: dict[str, Value], share: float) -> dict[str, Value] | None:
    """Keep more groups of a quantized recipe in float, if enough of its gain is left."""
    ranking = space.rankings.get(str(knobs.get(QUANTIZE)))
    if ranking is None or KEEP_FLOAT in space.pinned:
        return None
    count = ranking.safer(int(knobs.get(KEEP_FLOAT, 0)), share)
    return knobs | {KEEP_FLOAT: count} if count else None


def doubled(space: Space, knobs: dict[str, Value], share: float = 1) -> dict[str, Value] | None:
    """Double the products of a quantized recipe, and keep in float only what then has to be."""
    ranking, values = space.rankings.get(str(knobs.get(QUANTIZE))), knobs | {DOUBLED: True}
    if ranking is None or knobs.get(DOUBLED) or not space.settled(values).get(DOUBLED):
        return None
    wanted = share * ranking.strain(int(knobs.get(KEEP_FLOAT, 0))) / _DOUBLED_ERROR
    useful = (count for count, group in enumerate(ranking.groups) if group.gain > 0)
    count = next((each for each in useful if ranking.strain(each) <= wanted), None)
    return None if count is None else values | {KEEP_FLOAT: count}


def fastest_safer(
    space: Space, knobs: dict[str, Value], share: float, *, long_tail: bool = False
) -> dict[str, Value] | None:
    """Double the products or keep more of them in float, whichever should stay faster.

    Doubling helps every feed. The rare feeds of a `long_tail` have sensitive layers of their own,
    which the ranking has not seen, so more has to stay in float than it says.
    """
    if not (double := doubled(space, knobs, share)):
        return more_in_float(space, knobs, share)
    if not (plain := more_in_float(space, knobs, share**2 if long_tail else share)):
        return double
    ranking = space.rankings[str(knobs[QUANTIZE])]
    pays = ranking.doubled_gain(int(double[KEEP_FLOAT])) > ranking.gain(int(plain[KEEP_FLOAT]))
    return double if pays else plain


def larger_margins(space: Space, knobs: dict[str, Value], share: float = 1) -> list[Value]:
    """List the margins of native kernels that would do, from the least."""
    if MARGIN not in knobs:
        return []
    own = int(knobs[MARGIN])
    least = WHOLE_MARGIN - share * (WHOLE_MARGIN - own)
    margins = (each for knob in space.free if knob.name == MARGIN for each in knob.choices)
    return sorted((each for each in margins if own < int(each) >= least), key=int)
