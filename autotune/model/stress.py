"""Stress inputs: feeds made to break what a transform may have assumed of the real ones."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from autotune.model.facts import Port
from autotune.model.feeds import Arrays, Feed, Feeds
from autotune.model.padding import padding_masks
from autotune.model.resize import (
    Group,
    Sizes,
    batch_axes,
    free_axes,
    joint_sizes,
    resized,
    separate_sizes,
)

Kind = Literal["other sizes", "short masks", "other batches", "extreme batches", "large values"]
# A lossy recipe is fitted to the values of the feeds, so it is not held to the limit on these.
EXTREME: tuple[Kind, ...] = ("extreme batches", "large values")

_MAX_VALUES = 1 << 26
# An input with fewer values is taken for a setting, such as a speed or a threshold.
_MIN_VALUES = 16
_BATCH = 3
# An input's bound is so many times the largest magnitude that it has in the search feeds.
_BOUND, _WITHIN_BOUND = 2.0, 0.999
_LEAST_BOUND, _MOST_BOUND = 1e-30, 1e30


@dataclass(frozen=True)
class Stress:
    """One stress input, which is made when it is needed.

    With a `batch`, only the first of so many samples is judged. With `broadcasts`, axes that the
    feeds keep equal differ, and one of them is 1. One of another size has `size` values.
    """

    kind: Kind
    make: Callable[[], Feed]
    batch: int = 0
    broadcasts: bool = False
    size: int = 0


def stress_inputs(
    feeds: Feeds, inputs: Sequence[Port], bounds: Mapping[str, float] | None = None
) -> list[Stress]:
    """List a model's stress inputs. The kinds take turns, since time may run out.

    `bounds` are the magnitudes of inputs up to which a candidate rounds.
    """
    feed, seen = feeds.typical, set[frozenset[object]]()
    masks = _masks(inputs, feeds.search)
    data = _data(feed, inputs, masks)
    kinds = (
        _sized(feed, inputs, joint_sizes(feed, inputs), seen, separate=False),
        _sized(feed, inputs, separate_sizes(feed, inputs), seen, separate=True),
        (Stress("short masks", partial(_shortened, feed, m, n)) for n in (1, 2, 3) for m in masks),
        _batches(feeds, inputs, data),
        _large(feed, data),
        within_bounds(feed, bounds or {}),
    )
    return [each for turn in itertools.zip_longest(*kinds) for each in turn if each]


def input_bounds(feeds: Feeds, inputs: Sequence[Port]) -> dict[str, float]:
    """Give each input of float32 data a magnitude that the search feeds stay well within.

    One that is always 0, or ever not finite, has none.
    """
    single = [port for port in inputs if port.dtype == "float32"]
    data = _data(feeds.typical, single, _masks(inputs, feeds.search))
    every = (feed.arrays for feed in feeds.search)
    peaks = np.max([[_peak(arrays[name]) for name in data] for arrays in every], axis=0)
    found = zip(data, (_BOUND * peaks).tolist(), strict=True)
    return {name: bound for name, bound in found if _LEAST_BOUND < bound < _MOST_BOUND}


def within_bounds(feed: Feed, bounds: Mapping[str, float]) -> Iterator[Stress]:
    """Scale inputs to their bounds, after each offset of the large values and a small one.

    A guard sees only magnitudes, so it lets a faint signal on an offset be rounded.
    """

    def moved(offset: float) -> Feed:
        arrays = dict(feed.arrays)
        for name, bound in bounds.items():
            x = _affine(arrays[name], 1, offset)
            arrays[name] = _affine(x, _WITHIN_BOUND * bound / (_peak(x) or bound), 0)
        words = f"offset by {offset:,g} times its size and " * bool(offset)
        return Feed(f"{feed.name} {words}scaled to its bounds", arrays)

    for offset in (100, 0, -3, 1e4) if bounds else ():
        yield Stress("large values", partial(moved, offset))


def perturbed(feed: Feed, seed: int = 0) -> Feed:
    """Move each float up or down by its last bit. Whole numbers may be counts, and stay."""
    rng, arrays = np.random.default_rng(seed), dict(feed.arrays)
    for name, array in arrays.items():
        if array.dtype.kind == "f":
            toward = np.where(rng.random(array.shape) < 0.5, -np.inf, np.inf).astype(array.dtype)
            whole = not np.any(np.isfinite(array) & (array != np.rint(array)))
            stays = whole | (array == 0) | ~np.isfinite(array)
            arrays[name] = np.where(stays, array, np.nextafter(array, toward))
    return Feed(f"{feed.name} moved by its last bit", arrays)


def first_sample(outputs: Arrays, batch: int) -> Arrays:
    """Blank all but the first sample of a batch, and every output that has no such axis."""
    kept = {name: np.zeros_like(array) for name, array in outputs.items()}
    for name, array in outputs.items():
        if batch in array.shape:
            axis = array.shape.index(batch)
            kept[name].swapaxes(0, axis)[0] = array.swapaxes(0, axis)[0]
    return kept


def _sized(
    feed: Feed,
    inputs: Sequence[Port],
    variants: Iterator[Sizes],
    seen: set[frozenset[object]],
    *,
    separate: bool,
) -> Iterator[Stress]:
    free = free_axes(feed, inputs)
    for sizes in variants:
        changed = frozenset[object](item for item in sizes.items() if item[1] != free[item[0]])
        shapes = (
            [sizes.get((n, i), s) for i, s in enumerate(own)] for n, own in feed.shapes.items()
        )
        size = sum(map(math.prod, shapes))
        if changed and size <= max(_MAX_VALUES, feed.size) and changed not in seen:
            seen.add(changed)
            broadcasts = separate and free[min(sizes)] == 1
            yield Stress(
                "other sizes", partial(resized, feed, sizes), broadcasts=broadcasts, size=size
            )


def _masks(inputs: Sequence[Port], feeds: Sequence[Feed]) -> list[str]:
    """Feeds without any padding do not show a mask, so its name counts too."""
    first = feeds[0].arrays
    named = (p.name for p in inputs if "mask" in p.name.lower() and first[p.name].ndim == 2)
    full = [name for name in named if first[name].size and np.all(first[name] == 1)]
    return list(dict.fromkeys([*padding_masks(inputs, feeds), *full]))


def _data(feed: Feed, inputs: Sequence[Port], masks: Sequence[str]) -> list[str]:
    floats = (port.name for port in inputs if "float" in port.dtype and port.name not in masks)
    return [name for name in floats if math.prod(feed.shapes[name]) >= _MIN_VALUES]


def _peak(array: NDArray[Any]) -> float:
    return float(np.abs(array).max(initial=0))


def _shortened(feed: Feed, mask: str, length: int) -> Feed:
    short = np.zeros_like(feed.arrays[mask])
    short[:, :length] = 1
    return Feed(f"{feed.name} with '{mask}' shortened to {length}", feed.arrays | {mask: short})


def _batches(feeds: Feeds, inputs: Sequence[Port], data: Sequence[str]) -> Iterator[Stress]:
    feed, axes, size = feeds.typical, batch_axes(inputs), _BATCH
    if not axes:  # A fixed batch is the leading axis that all inputs of data share.
        sizes = {feed.shapes[name][0] for name in data if len(feed.shapes[name]) > 1}
        size = sizes.pop() if len(sizes) == 1 else 1
        axes = frozenset((name, 0) for name, own in feed.shapes.items() if own[:1] == (size,))
    if size == 1 or not all(feed.shapes[name][axis] for name, axis in axes):
        return
    others = [other for other in feeds.search if other is not feed and other.size] or [feed]
    mixed = partial(_mixed, feed, others, axes, size)
    yield Stress("other batches", mixed)
    for factor in (np.nan, 1e20) if any(name in data for name, _ in axes) else ():
        yield Stress(
            "extreme batches", partial(_with_extremes, mixed, axes, data, factor), batch=size
        )


def _mixed(feed: Feed, others: Sequence[Feed], axes: Group, size: int) -> Feed:
    """Put a feed's first sample before samples of other feeds, brought to its shape."""
    arrays = dict(resized(feed, dict.fromkeys(axes, size)).arrays)
    for index, other in enumerate(others[: size - 1], 1):
        for name, axis in axes:
            sample = other.arrays[name]
            if sample.ndim == arrays[name].ndim and sample.size:
                steps = (
                    np.arange(n) % m for n, m in zip(arrays[name].shape, sample.shape, strict=True)
                )
                fitted = sample[np.ix_(*steps)]
                arrays[name].swapaxes(0, axis)[index] = fitted.swapaxes(0, axis)[index]
    return Feed(f"{feed.name} in a batch with other feeds", arrays)


def _with_extremes(
    mixed: Callable[[], Feed], axes: Group, data: Sequence[str], factor: float
) -> Feed:
    feed = mixed()
    for name, axis in axes:
        if name in data:
            with np.errstate(all="ignore"):
                feed.arrays[name].swapaxes(0, axis)[1:] *= factor
    what = "NaN" if np.isnan(factor) else f"values {factor:g} times as large"
    return Feed(f"a batch whose other samples hold {what}", feed.arrays)


def _large(feed: Feed, data: Sequence[str]) -> Iterator[Stress]:
    def moved(words: str, scale: float, offset: float) -> Feed:
        arrays = {name: _affine(feed.arrays[name], scale, offset) for name in data}
        return Feed(f"{feed.name} {words}", feed.arrays | arrays)

    if data:
        yield Stress("large values", partial(moved, "offset by 100 times its size", 1, 100))
        yield Stress("large values", partial(moved, "times 100", 100, 0))
        yield Stress("large values", partial(moved, "offset by 10,000 times its size", 1, 1e4))


def _affine(array: NDArray[Any], scale: float, offset: float) -> NDArray[Any]:
    wide = array.astype(np.float64)
    size = np.sqrt(np.mean(np.square(np.where(np.isfinite(wide), wide, 0))))
    with np.errstate(over="ignore"):
        return np.asarray(wide * scale + offset * size, array.dtype)
