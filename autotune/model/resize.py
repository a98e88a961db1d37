"""Feeds at other sizes, made by tiling or slicing a real one along its free axes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from autotune.model.facts import Port
from autotune.model.feeds import Feed, Feeds

# An input's name, and the index of one of its axes.
Place = tuple[str, int]
Group = frozenset[Place]
Sizes = Mapping[Place, int]

# Of more axes than this, not every subset is tried.
_FEW_AXES = 4
_MAX_PARTS = 16
_ROUNDING = 1e-2


def joint_sizes(feed: Feed, inputs: Sequence[Port]) -> Iterator[Sizes]:
    """Resize the axes of one name or one size together. The model may reject some of these."""
    free = free_axes(feed, inputs)
    for rank in range(8):
        for group in _groups(feed, inputs):
            size = free[min(group)]
            # Odd sizes leave partial tiles; multiples suit models that need one. Rounding errors
            # average out least in the smallest input, and a model may refuse a size of 1.
            small = [max(size // divisor, 1) for divisor in (4, 8, 16)]
            others = (size // 2 | 1, 1, size + 3, 2 * size, small[0], 4 * size, *small[1:])
            other = ((2, 5) * 4 if size == 1 else others)[rank]
            yield dict.fromkeys(group, other)
            # A decoder's mask is as long as its cache and its new tokens together.
            rest = {own for place, own in free.items() if place not in group}
            if sums := [place for place, own in free.items() if own - size in rest]:
                yield {p: free[p] + other - size for p in sums} | dict.fromkeys(group, other)


def separate_sizes(feed: Feed, inputs: Sequence[Port]) -> Iterator[Sizes]:
    """Resize some of the axes that look alike and leave the others: a name proves nothing."""
    free = free_axes(feed, inputs)
    for group in _groups(feed, inputs):
        size = free[min(group)]
        for part in itertools.islice(_parts([p for p in free if p in group]), _MAX_PARTS):
            yield from (dict.fromkeys(part, other) for other in (max(size // 4, 2), 3 * size))


def free_axes(feed: Feed, inputs: Sequence[Port]) -> dict[Place, int]:
    """Give the size that a feed has on each free axis, unless it is empty there."""
    return {place: feed.shapes[place[0]][place[1]] for place in _declared(feed, inputs)}


def bound_shapes(inputs: Sequence[Port], feeds: Sequence[Feed]) -> dict[str, list[int | None]]:
    """Give each input's shape, with None for an axis on which the feeds differ."""
    shapes = {}
    for port in inputs:
        seen = {feed.shapes[port.name] for feed in feeds}
        if len({len(shape) for shape in seen}) == 1:
            axes = zip(*seen, strict=True)
            shapes[port.name] = [a[0] if len(set(a)) == 1 else None for a in axes]
    return shapes


def shape_profile(inputs: Sequence[Port], feeds: Feeds) -> str:
    """Write the least, usual and largest shapes of the inputs with free axes, as TensorRT does."""
    free = dict.fromkeys(name for feed in feeds.search for name, _ in free_axes(feed, inputs))
    seen = {name: {feed.shapes[name] for feed in feeds.weights} for name in free}
    if not seen or any(len({*map(len, shapes)}) > 1 for shapes in seen.values()):
        return ""
    least = {name: [*map(min, zip(*shapes, strict=True))] for name, shapes in seen.items()}
    most = {name: [*map(max, zip(*shapes, strict=True))] for name, shapes in seen.items()}
    return "\n".join(
        ",".join(f"{name}:{'x'.join(map(str, shapes[name]))}" for name in free)
        for shapes in (least, feeds.typical.shapes, most)
    )


def resized(feed: Feed, sizes: Sizes) -> Feed:
    """Tile or slice a feed."""
    arrays = dict(feed.arrays)
    for (name, axis), size in sizes.items():
        arrays[name] = np.take(arrays[name], np.arange(size), axis, mode="wrap")
    changed = Feed("", {name: arrays[name] for name in sorted({name for name, _ in sizes})[:4]})
    return Feed(f"{feed.name} resized to {changed.shape}", arrays)


def batch_axes(inputs: Sequence[Port]) -> Group:
    """Find the batch: the first free leading axis, wherever else it occurs."""
    leading = [
        port.shape[0] for port in inputs if port.shape and not isinstance(port.shape[0], int)
    ]
    if not leading:
        return frozenset()
    shapes = {port.name: port.shape or () for port in inputs}
    # Nameless axes tell nothing, so each input's first one stands for the batch.
    return frozenset((n, s.index(leading[0])) for n, s in shapes.items() if leading[0] in s)


def stacks(first: np.ndarray, second: np.ndarray, whole: np.ndarray) -> bool:
    """Tell whether the outputs of two calls, joined along one axis, are those of one call."""
    grown = [axis for axis in range(first.ndim) if whole.shape[axis:][:1] != first.shape[axis:][:1]]
    if len(grown) != 1 or first.shape != second.shape:
        return False
    apart = np.concatenate([first, second], grown[0])
    if apart.shape != whole.shape or whole.dtype.kind != "f":
        return np.array_equal(apart, whole)
    finite = np.isfinite(apart)
    if not np.array_equal(apart[~finite], whole[~finite], equal_nan=True):
        return False
    expected, found = (each[finite].astype(np.float64) for each in (apart, whole))
    return bool(np.linalg.norm(expected - found) <= _ROUNDING * np.linalg.norm(expected))


def batched(feed: Feed, inputs: Sequence[Port], factor: int) -> Feed:
    """Repeat a feed along the batch."""
    group = batch_axes(inputs)
    name, axis = min(group)
    return resized(feed, dict.fromkeys(group, feed.shapes[name][axis] * factor))


def _declared(feed: Feed, inputs: Sequence[Port]) -> dict[Place, str | None]:
    found = {}
    for port in inputs:
        shape = feed.shapes[port.name]
        declared = port.shape if port.shape is not None else (None,) * len(shape)
        for index, (axis, size) in enumerate(zip(declared, shape, strict=True)):
            if size and not isinstance(axis, int):
                found[port.name, index] = axis
    return found


def _groups(feed: Feed, inputs: Sequence[Port]) -> list[Group]:
    """Axes that may have to move together: those of one name, and those of one size."""
    groups: dict[object, set[Place]] = {}
    for (name, index), axis in _declared(feed, inputs).items():
        groups.setdefault(axis or (name, index), set()).add((name, index))
        groups.setdefault(feed.shapes[name][index], set()).add((name, index))
    return list(dict.fromkeys(map(frozenset, groups.values())))


def _parts(axes: Sequence[Place]) -> Iterator[Sequence[Place]]:
    """Give proper subsets. Inputs that belong together are listed side by side, or alternate."""
    if len(axes) <= _FEW_AXES:
        for count in range(1, len(axes)):
            yield from itertools.combinations(axes, count)
        return
    half = len(axes) // 2
    yield from (axes[:half], axes[half:], axes[::2], axes[1::2], axes[:2], axes[-2:])
    yield from ([axis] for axis in (*axes[:_FEW_AXES], *axes[-_FEW_AXES:]))
