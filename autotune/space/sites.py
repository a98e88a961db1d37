"""Which kernel, in which variant, replaces each node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from autotune.model.case import Tile
from autotune.space.evidence import Site
from autotune.space.recipe import SiteChoice

# Speed-ups over the stock kernel: by kernel, then case label, then variant.
SiteTimings = Mapping[str, Mapping[str, Mapping[str, float]]]

AUTO = "auto"
NEAR = "near"
ALL = "all"
# A smaller gain on one node is as likely to be noise.
WIN = 1.05
_CLEAR_LOSS = 0.85
# The speed-up that a site needs under each choice of the fastest variant.
LEAST_GAINS = {AUTO: WIN, NEAR: 1 / WIN, ALL: 0.0}
# Rounding grows about threefold with each further output in a tile.
_SMALL_TILE = 4


class KernelParameters(BaseModel, frozen=True, coerce_numbers_to_str=True):
    """What knobs can set of a kernel. A catalog is refused any other parameter.

    Sites below `min_size` keep the stock kernel. The first `small_tiles` percent of the others
    keep to small tiles, since their rounding has the longest way to grow.
    """

    variant: str = AUTO
    min_size: int = 0
    small_tiles: int = 0


def choose_sites(
    kernels: Mapping[str, KernelParameters],
    sites: Mapping[str, Sequence[Site]],
    timings: SiteTimings,
) -> dict[str, SiteChoice]:
    """Give each site to the fastest variant of any kernel, and to the earlier one among equals."""
    best: dict[str, tuple[float, SiteChoice]] = {}
    for kernel, parameters in kernels.items():
        large = [site for site in sites[kernel] if site.size >= parameters.min_size]
        for index, site in enumerate(large):
            measured = timings.get(kernel, {}).get(site.case.label, {})
            gains = _gains(parameters.variant, site, measured)
            if gains and index < len(large) * parameters.small_tiles / 100:
                small = [v for v in site.variants if max(Tile.named(v).sizes) <= _SMALL_TILE]
                gains = {variant: measured.get(variant, 0.0) for variant in small}
            for variant, gain in gains.items():
                if site.id not in best or gain > best[site.id][0]:
                    best[site.id] = gain, SiteChoice(kernel, variant, site.case.input_shape)
    return {name: choice for name, (_, choice) in best.items()}


def lost_in_its_layer(
    choices: Mapping[str, SiteChoice], sites: Mapping[str, Sequence[Site]], timings: SiteTimings
) -> bool:
    """Tell whether a choice was slower than the stock kernel, or than another, when it was timed.

    One that was not timed goes by the best that was, unless it was left out for its greater work.
    """
    for kernel, own in sites.items():
        for site in own:
            if (choice := choices.get(site.id)) and choice.kernel == kernel:
                measured = timings.get(kernel, {}).get(site.case.label, {})
                best = max(measured.values(), default=0)
                if best and choice.variant not in (*site.variants, *measured):
                    return True
                if 0 < measured.get(choice.variant, best) < _CLEAR_LOSS * max(1, best):
                    return True
    return False


def _gains(asked: str, site: Site, measured: Mapping[str, float]) -> dict[str, float]:
    """`near` and `all` need no win: beside its neighbours, a loser may save a change of layout."""
    if asked not in LEAST_GAINS:
        return {asked: measured.get(asked, 0.0)}
    gains = {variant: measured.get(variant, 0.0) for variant in site.variants}
    return {variant: gain for variant, gain in gains.items() if gain >= LEAST_GAINS[asked]}
