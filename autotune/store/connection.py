"""A connection to a database that survives the database's restart."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from optuna.storages import RDBStorage

from autotune.store.database import FAILURES, Database

P = ParamSpec("P")
T = TypeVar("T")
_PAUSE = 0.5


class _Nesting(threading.local):
    retrying = False
    exclusive = False


class Connection:
    """Runs requests. One may run twice, so each must be idempotent.

    `last_failure` is on the monotonic clock.
    """

    def __init__(self, database: Database, storage: RDBStorage) -> None:
        self.database = database
        self.storage = storage
        self.last_failure = -math.inf
        self._retry_seconds = database.retry_seconds
        self._within = _Nesting()

    def retry(self, request: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a request until the database answers, for at most its `retry_seconds`."""
        if self._within.retrying:
            return request(*args, **kwargs)
        deadline = time.monotonic() + self._retry_seconds
        self._within.retrying = True
        try:
            while True:
                try:
                    return request(*args, **kwargs)
                except FAILURES as error:
                    self.last_failure = time.monotonic()
                    if self.last_failure >= deadline:
                        self.stop_waiting()
                        raise self.database.explain(error) from None
                    time.sleep(_PAUSE)
        except KeyboardInterrupt:
            self.stop_waiting()
            raise
        finally:
            self._within.retrying = False

    def atomically(self, request: Callable[[], T]) -> T:
        """Like `retry`, while no other process runs such a request."""

        def locked() -> T:
            with self.database.exclusive(self.storage):
                self._within.exclusive = True
                try:
                    return request()
                finally:
                    self._within.exclusive = False

        return request() if self._within.exclusive else self.retry(locked)

    def now(self) -> float:
        """Read the clock that all of the database's users share."""
        return self.retry(self.database.now, self.storage)

    def stop_waiting(self) -> None:
        """Give every later request one try: what follows is only cleanup."""
        self._retry_seconds = 0
