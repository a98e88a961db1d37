"""Feeds that stay on disk, and are read when they are needed."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable

from autotune.errors import InputError, Unavailable
from autotune.model.feeds import Arrays, Feed

CACHE_BYTES = 128 << 20
MAX_FEED_BYTES = 1 << 30
MAX_TOTAL_BYTES = 32 << 30


def require_within(limit: int, size: int, what: str, advice: str) -> None:
    """Refuse arrays of `size` bytes if they are past a limit."""
    if size > limit:
        raise InputError(
            f"{what} would take {size / 2**30:,.2f} GiB, and the limit is {limit >> 30} GiB. "
            f"{advice}"
        )


class FeedCache:
    """The arrays of the feeds that were used last: `CACHE_BYTES` of them, or else one feed."""

    def __init__(self) -> None:
        self._held: OrderedDict[Feed, Arrays] = OrderedDict()
        self._bytes = 0
        # The reference and a candidate are fed from two threads.
        self._lock = threading.Lock()

    def get(self, feed: Feed, read: Callable[[], Arrays]) -> Arrays:
        """Return a feed's arrays, calling `read` unless they are held."""
        with self._lock:
            if feed not in self._held:
                while self._held and self._bytes + feed.nbytes > CACHE_BYTES:
                    self._bytes -= self._held.popitem(last=False)[0].nbytes
                self._held[feed] = read()
                self._bytes += feed.nbytes
            self._held.move_to_end(feed)
            return self._held[feed]


class StoredFeed(Feed):
    """A feed that `read` gives: once now, for its shapes and digest, and again when needed."""

    def __init__(
        self, name: str, read: Callable[[], Arrays], origin: object, cache: FeedCache
    ) -> None:
        arrays = read()
        super().__init__(name, arrays)
        self._digest = super().digest()
        self._arrays = {}
        self._read = read
        self._origin = origin
        self._cache = cache
        cache.get(self, lambda: arrays)

    @property
    def arrays(self) -> Arrays:
        return self._cache.get(self, self._read_again)

    def digest(self) -> str:
        return self._digest

    def _read_again(self) -> Arrays:
        changed = f"{self._origin} was changed or removed while it was in use."
        try:
            arrays = self._read()
        except InputError as error:
            raise Unavailable(f"{changed} {error}") from None
        if Feed(self.name, arrays).digest() != self._digest:
            raise Unavailable(f"{changed} It now holds other values.")
        return arrays
