"""Feeds, and their division into a part to search on and a part held out."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

_TIMED_SHAPES = 8
_TIMED_OF_ONE_SHAPE = 4


class Feed:
    """One complete set of inputs, with a name for messages.

    `arrays` may have to be read from disk, so hold those of one feed at a time. All else is known
    without reading: `shapes`, `dtypes` and the number of bytes in all, `nbytes`.
    """

    def __init__(self, name: str, arrays: Arrays) -> None:
        self.name = name
        self.shapes: dict[str, tuple[int, ...]] = {key: a.shape for key, a in arrays.items()}
        self.dtypes: dict[str, np.dtype[Any]] = {key: a.dtype for key, a in arrays.items()}
        self.nbytes = sum(array.nbytes for array in arrays.values())
        self._arrays = arrays

    def __repr__(self) -> str:
        return f"<Feed {self.name}: {self.shape}>"

    @property
    def arrays(self) -> Arrays:
        """The values, by the name of their input. Do not change them in place."""
        return self._arrays

    @cached_property
    def shape(self) -> str:
        """The shapes of all inputs, such as `ids=1x64 mask=1x64`."""
        sizes = {key: "x".join(map(str, shape)) or "scalar" for key, shape in self.shapes.items()}
        return " ".join(f"{key}={size}" for key, size in sizes.items())

    @property
    def size(self) -> int:
        """The number of values in all inputs."""
        return sum(map(math.prod, self.shapes.values()))

    def digest(self) -> str:
        """Hash the contents, whatever file they came from."""
        digest = hashlib.sha256()
        for key, array in sorted(self._arrays.items()):
            digest.update(f"{key}|{array.dtype.str}|{array.shape}".encode())
            digest.update(array.tobytes())
        return digest.hexdigest()


@dataclass(frozen=True)
class Feeds:
    """A study's feeds. Only finalists see `held_out`.

    Trials are timed on `timed`, a few of `search`. Finalists are timed on `workload`, which
    also has the shapes that only held-out feeds have. `sizes` has the shape and size of every feed.
    """

    search: tuple[Feed, ...]
    held_out: tuple[Feed, ...]
    timed: tuple[Feed, ...]
    workload: tuple[Feed, ...]
    sizes: tuple[tuple[str, int], ...]
    made_up: bool
    sha256: str
    notices: tuple[str, ...]

    @property
    def typical(self) -> Feed:
        """The timed feed that stands for the most work, on which probes look at the model."""
        counts = self.counts(self.timed)
        return max(self.timed, key=lambda feed: counts[feed.shape] * feed.size)

    def relay(self) -> Iterator[tuple[Feed, ...]]:
        """Yield the workload again and again, each time with the next feeds of the same shapes.

        Time can depend on values, as with padding, and a few feeds would not stand for the rest.
        """
        every = (*self.search, *self.held_out)
        queues = {
            shape: itertools.cycle([feed for feed in every if feed.shape == shape])
            for shape in _shapes(self.workload)
        }
        while True:
            yield tuple(next(queues[feed.shape]) for feed in self.workload)

    def counts(self, timed: Sequence[Feed]) -> Counter[str]:
        """Count the feeds that each timed shape stands for: its own, and those nearest in size."""
        sizes = {feed.shape: feed.size for feed in timed}
        return Counter(
            shape if shape in sizes else min(sizes, key=lambda each: abs(sizes[each] - size))
            for shape, size in self.sizes
        )

    @property
    def calibration(self) -> tuple[Feed, ...]:
        """Two thirds of `search`, so that every trial also meets feeds that set no range."""
        return self.search[: max(2 * len(self.search) // 3, 1)]


def divide(
    feeds: Sequence[Feed],
    *,
    search_limit: int,
    seed: int,
    made_up: bool,
    notices: Sequence[str],
    seen: Collection[str] = (),
) -> Feeds:
    """Drop repeats, shuffle, and hold out at least half.

    The result depends on the feeds' contents only, not on their names or order. But the feeds
    named in `seen`, on which an earlier search chose its champion, are never held out.
    """
    unique: dict[str, Feed] = {}
    for feed in feeds:
        unique.setdefault(feed.digest(), feed)
    if repeats := len(feeds) - len(unique):
        notices = [*notices, f"Left out {repeats} of {len(feeds)} feeds that repeat another."]
    digests = sorted(unique)
    shuffled = [unique[digests[i]] for i in np.random.default_rng(seed).permutation(len(digests))]
    shuffled.sort(key=lambda feed: feed.name not in seen)
    count = sum(f.name in seen for f in shuffled) or min((len(shuffled) + 1) // 2, search_limit)
    search = shuffled[:count]
    return Feeds(
        search=tuple(search),
        held_out=tuple(shuffled[count:]),
        timed=_to_time(search),
        workload=_to_time(search if _shapes(search) == _shapes(shuffled) else shuffled),
        sizes=tuple((feed.shape, feed.size) for feed in shuffled),
        made_up=made_up,
        sha256=hashlib.sha256("".join(digests).encode()).hexdigest(),
        notices=tuple(notices),
    )


def _shapes(feeds: Sequence[Feed]) -> set[str]:
    return {feed.shape for feed in feeds}


def _to_time(feeds: Sequence[Feed]) -> tuple[Feed, ...]:
    """Pick the commonest shape, and others from the smallest to the largest, one feed each."""
    by_shape = {feed.shape: feed for feed in reversed(feeds)}
    if len(by_shape) == 1:
        return tuple(feeds[:_TIMED_OF_ONE_SHAPE])
    commonest = by_shape[Counter(feed.shape for feed in feeds).most_common(1)[0][0]]
    ordered = sorted(by_shape.values(), key=lambda feed: feed.size)
    if len(ordered) <= _TIMED_SHAPES:
        return tuple(ordered)
    steps = _TIMED_SHAPES - 2
    picked = {commonest, *(ordered[i * (len(ordered) - 1) // steps] for i in range(steps + 1))}
    return tuple(feed for feed in ordered if feed in picked)
