"""The assumptions that remain in a champion: neither proved from its graph nor guarded in it.

docs/assumptions.md lists every assumption, these included.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from autotune.native.schedule import STOCK, Schedule
from autotune.native.settings import NATIVE, WHOLE_MARGIN, Schedules
from autotune.space.from_plugins import assumptions
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import FREEZE, Recipe

FOURIER = "fourier_matmul"
_EXTREME = "a NaN, an infinity or a huge value such as 1e20"
_PADDING = (
    "Padding is skipped, so a NaN or an overflow at a padded position, which spoils the "
    "original's outputs, may not show in the champion's."
)
_OF_CHANGE = {
    FREEZE: "The inputs' sizes are frozen, so the champion refuses inputs of other sizes.",
    "freeze_weights": "The weights are frozen, so they can no longer be fed as inputs.",
    "toom_cook": (
        f"A Toom-Cook tile spreads {_EXTREME} to the other outputs of its tile, "
        "within the same sample, and rounds relative to the largest input of the tile."
    ),
    "subpixel": (
        f"The subpixel form of a ConvTranspose can spread {_EXTREME} to nearby outputs "
        "of the same sample."
    ),
    FOURIER: (
        "Fourier transforms are more exact than the runtime's own, which leaks a large offset "
        "into other frequencies, so the outputs differ on a signal with such an offset."
    ),
    "merge_groups": (
        "Merged groups of a Conv spread a NaN or an infinity to the channels of the groups "
        "beside it, within the same sample."
    ),
    "pool_first": (
        "A maximum is taken before its activation, so a NaN among the pooled values, which the "
        "runtime sometimes skips, may reach that sample's output where it did not, or the reverse."
    ),
    "strassen": (
        f"Strassen's product spreads {_EXTREME} from one row to the row beside it, "
        "within the same sample."
    ),
    "drop_nan_guards": (
        "Guards against NaN and infinity were removed, so such a value, as from a row that is "
        "masked entirely, reaches the outputs where the original replaced it."
    ),
    "clamp_masks": (
        "Attention masks were raised to a finite floor, so a row that is masked entirely, or "
        "whose scores differ by nearly as much as that floor, comes out differently."
    ),
}
_ATTENTION = (
    "The runtime's fused attention takes masks of 0 and 1, with no more rows than there are "
    "samples; a row that is masked entirely may come out differently."
)
_FIXED_RANGES = (
    "Quantization ranges are fixed from the calibration feeds, so larger values are clipped, "
    "and a NaN becomes a number."
)
_SHARED_SCALE = (
    "Dynamic quantization takes a scale from a whole tensor, so the samples of a batch change "
    "each other's rounding, and a NaN, an infinity or a huge value in one can spoil the others."
)
_SHARED_OUTSIDE_PRODUCTS = (
    "Each row of a quantized product has its own scale. A quantized convolution, attention or "
    "recurrent operator has one for a whole batch, so there one sample can spoil the others."
)
_SMOOTHED = (
    "Quantization was fitted to the channels of the calibration feeds, so its error can be "
    "larger on inputs unlike them."
)
_NATIVE = (
    "The gain needs the bundle's native library, which is for {}; elsewhere the champion "
    "runs its standard operators. A native layer can spread a NaN or an infinity to the nearby "
    "outputs of the same sample."
)
_ROUNDED = (
    "Native layers round to {} bits, within the limit on every input that was checked. "
    "Each block of a row rounds relative to its largest values. Errors average out less in "
    "much smaller inputs."
)
_CENTERED = " Inputs unlike the calibration feeds can round worse."
_BOUNDED = (
    "A run in which any value has a magnitude over {} is in float. It loses much of the gain, and "
    "the first one packs the weights again, which takes more memory."
)
_HALF = "Nodes that compute in float16 overflow on values beyond 65504."


def caveats(recipe: Recipe, changed: Mapping[str, int]) -> tuple[str, ...]:
    """Give a sentence for each one; `changed` counts the sites of each transform and kernel."""
    acted = {name for name, sites in changed.items() if sites}
    found = [sentence for name, sentence in (_OF_CHANGE | assumptions()).items() if name in acted]
    if "transformer" in acted and recipe.transforms.get("transformer", {}).get("attention"):
        found.append(_ATTENTION)
    if acted & {"pack_tokens", "trim_padding", "skip_masked_keys"}:
        found.append(_PADDING)
    if recipe.bounds_shapes:
        found.append("The engine is built for the range of the feeds' sizes, and refuses others.")
    if NATIVE in acted:
        found += _of_native(recipe.transforms.get(NATIVE, {}))
    if QUANTIZE in acted:
        found += _of_quantization(recipe)
    return tuple(found)


def _of_native(given: Mapping[str, Any]) -> list[str]:
    tuned = Schedules(**given)
    texts = (*tuned.layers.values(), *tuned.sites.values())
    formats = {Schedule.parse(text).format for text in texts if text != STOCK}
    formats |= {"int16"} if given.get("margin", WHOLE_MARGIN) < WHOLE_MARGIN else set()
    bits = sorted({int(name.strip("intw")) for name in formats - {"float"}}, reverse=True)
    found = [_NATIVE.format(f"{given.get('instructions')} on {given.get('system')}")]
    rounded = _ROUNDED.format(" or ".join(map(str, bits))) + _CENTERED * tuned.centered
    bounds = " or ".join(f"{bound:.3g} in '{name}'" for name, bound in tuned.bounds.items())
    return found + [rounded] * bool(bits) + [_BOUNDED.format(bounds)] * bool(bounds)


def _of_quantization(recipe: Recipe) -> list[str]:
    given = recipe.transforms.get(QUANTIZE, {})
    mode = str(given.get("mode", "dynamic"))
    if mode.startswith("static"):
        return [_FIXED_RANGES]
    by_row = given.get("rotation") and given.get("per_row", True)
    shared = _SHARED_OUTSIDE_PRODUCTS if by_row else _SHARED_SCALE
    own = {"dynamic": [shared], "float16": [_HALF]}.get(mode, [])
    return own + [_SMOOTHED] * (recipe.quantizer_calibration is not None)
