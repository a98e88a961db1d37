"""Feeds, and their division into a part to search on and a part held out."""

from __future__ import annotations

import hashlib
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
# How the shape of a decoder's first step begins, which keeps it apart wherever feeds are grouped.
FIRST_STEP = "first step: "
_CACHE = re.compile("past|cache", re.IGNORECASE)
# Optimum's merged decoders have a dummy cache on their first step, and this input says so.
_USES_CACHE = "use_cache_branch"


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
        return FIRST_STEP * self.first_step + " ".join(f"{k}={size}" for k, size in sizes.items())

    @cached_property
    def first_step(self) -> bool:
        """Whether it is the call that begins a sequence, with nothing in its cache."""
        if _USES_CACHE in self.shapes:
            return not self.arrays[_USES_CACHE].any()
        return any(0 in shape and _CACHE.search(name) for name, shape in self.shapes.items())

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

    `weights` has every feed, with the number of the user's feeds that it stands for.
    """

    search: tuple[Feed, ...]
    held_out: tuple[Feed, ...]
    weights: Mapping[Feed, int]
    made_up: bool
    sha256: str
    notices: tuple[str, ...]
    # Those of the notices that name a size which was guessed.
    guesses: tuple[str, ...] = ()
    # Files with runs of consecutive calls, from a recording.
    sequences: tuple[Path, ...] = ()

    @cached_property
    def typical(self) -> Feed:
        """A search feed of the shape with the most work, on which probes look at the model."""
        work: Counter[str] = Counter()
        for feed, weight in self.weights.items():
            work[feed.shape] += weight * feed.size
        return max(self.search, key=lambda feed: work[feed.shape])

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
    weights: Mapping[str, int] = {},
) -> Feeds:
    """Drop repeats, shuffle, and hold out half, rounded down, or more.

    The result depends on the feeds' contents only, not on their names or order. But the feeds
    named in `seen`, on which an earlier search chose its champion, are never held out.
    A feed counts in the time as often as it occurs, or as `weights` says of its name.
    """
    unique: dict[str, Feed] = {}
    counts: Counter[Feed] = Counter()
    for feed in feeds:
        counts[unique.setdefault(feed.digest(), feed)] += weights.get(feed.name, 1)
    if repeats := len(feeds) - len(unique):
        repeated = f"{repeats} of {len(feeds)} feeds repeat another, and count only in the times."
        notices = [*notices, repeated]
    digests = sorted(unique)
    shuffled = [unique[digests[i]] for i in np.random.default_rng(seed).permutation(len(digests))]
    shuffled.sort(key=lambda feed: feed.name not in seen)
    count = sum(f.name in seen for f in shuffled) or min((len(shuffled) + 1) // 2, search_limit)
    search = shuffled[:count]
    return Feeds(
        search=tuple(search),
        held_out=tuple(shuffled[count:]),
        weights={feed: counts[feed] for feed in shuffled},
        made_up=made_up,
        sha256=hashlib.sha256("".join(digests).encode()).hexdigest(),
        notices=tuple(notices),
    )
