"""A stream of calls made from separate feeds, into which a model's own state is put."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence

import numpy as np

from autotune.model.feeds import Arrays, Feed, Feeds
from autotune.model.state import Feedback

_MAX_FEEDS = 32
_MAX_BYTES = 256 << 20
_MASK = re.compile("mask|bias", re.IGNORECASE)
_POSITION = re.compile(r"pos|len(?!c)|offset", re.IGNORECASE)


class Stream:
    """Each step takes the inputs that are not state from one of the feeds, in a seeded order.

    Where a cache `grows`, masks and positions follow its length. `caches` are then the outputs
    whose entries are computed once: all but the fixed-size states that each step rewrites.
    """

    def __init__(
        self,
        pairs: Sequence[Feedback],
        feeds: Feeds,
        outputs: Sequence[Arrays],
        among: Sequence[Feed],
    ) -> None:
        self._pairs = pairs
        self._state = {pair.input for pair in pairs}
        # The best start is a later step of a sequence, with few new tokens and room to go on.
        start, own = min(
            zip(feeds.search, outputs, strict=True),
            key=lambda each: (not self._has_state(each[0]), each[0].size),
        )
        growth = [
            (pair.input, axis, before, after)
            for pair in pairs
            for axis, (before, after) in enumerate(
                zip(start.shapes[pair.input], np.shape(own.get(pair.output, ())), strict=False)
            )
            if after > before
        ]
        self.grows = bool(growth)
        ends = {p.output: (start.arrays[p.input], own.get(p.output, np.empty(0))) for p in pairs}
        self.caches = {
            y for y, (a, b) in ends.items() if growth and (a.shape != b.shape or (a == b).all())
        }
        self._cache, self._masks, self._positions = ("", 0), set[str](), set[str]()
        if growth:
            name, axis, before, after = growth[0]
            self._cache = name, axis
            self._link(start, before, after)
        self.first = {name: start.arrays[name] for name in self._state}
        alike = [feed for feed in (start, *among) if self._layout(feed) == self._layout(start)]
        count = max(1, min(_MAX_FEEDS, _MAX_BYTES // max(start.nbytes, 1)))
        self._inputs = [
            ({n: a for n, a in feed.arrays.items() if n not in self._state}, self._past(feed))
            for feed in list(dict.fromkeys(alike))[:count]
        ]

    def feed(self, step: int, state: Arrays) -> Feed:
        """Give the inputs of a step."""
        arrays, past = random.Random(step).choice(self._inputs)
        more = self._past(Feed("", state)) - past
        arrays = arrays | {name: np.asarray(arrays[name] + more) for name in self._positions}
        for name in self._masks:
            columns = np.arange(arrays[name].shape[-1] + more)
            arrays[name] = np.take(arrays[name], columns, -1, mode="clip")
        return Feed(f"step {step + 1} on its own state", arrays | state)

    def after(self, state: Arrays, outputs: Arrays) -> Arrays:
        """Give the next state. A decoder returns an empty cache where the old one still holds."""
        new = {p.input: outputs[p.output] for p in self._pairs if p.output in outputs}
        return state | {name: array for name, array in new.items() if array.size}

    def _has_state(self, feed: Feed) -> bool:
        return all(0 not in feed.shapes[name] for name in self._state)

    def _past(self, feed: Feed) -> int:
        name, axis = self._cache
        return feed.shapes[name][axis] if self.grows else 0

    def _link(self, start: Feed, before: int, after: int) -> None:
        """Find the inputs that depend on a cache which grows from `before` to `after`."""
        for name, array in start.arrays.items():
            if name in self._state or not array.size:
                continue
            if array.shape[-1:] == (after,) and (before or _MASK.search(name)):
                self._masks.add(name)
            elif array.dtype.kind in "iu" and _POSITION.search(name):
                self._positions.add(name)

    def _layout(self, feed: Feed) -> object:
        """Give what two feeds must share to be steps of one stream."""
        shapes = {n: s[:-1] if n in self._masks else s for n, s in feed.shapes.items()}
        return self._has_state(feed), {n: s for n, s in shapes.items() if n not in self._state}
