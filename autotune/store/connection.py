"""A connection to a database that outlasts the database's restart."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from optuna.storages import RDBStorage

from autotune.store.database import FAILURES, Database

T = TypeVar("T")
_PAUSE = 0.5


class _Depth(threading.local):
    persisting = False
    exclusive = False


class Connection:
    """Runs requests. One may run twice, so each must come to the same if it does.

    `last_failure` is on the monotonic clock.
    """

    def __init__(self, database: Database, storage: RDBStorage) -> None:
        self.database = database
        self.storage = storage
        self.last_failure = -math.inf
        self._patience = database.patience
        self._within = _Depth()

    def persist(self, request: Callable[[], T]) -> T:
        """Run a request until the database answers, or its patience is at an end."""
        if self._within.persisting:
            return request()
        give_up = time.monotonic() + self._patience
        self._within.persisting = True
        try:
            while True:
                try:
                    return request()
                except FAILURES as error:
                    self.last_failure = time.monotonic()
                    if self.last_failure >= give_up:
                        self.stop_waiting()
                        raise self.database.trouble(error) from None
                    time.sleep(_PAUSE)
        except KeyboardInterrupt:
            self.stop_waiting()
            raise
        finally:
            self._within.persisting = False

    def atomically(self, request: Callable[[], T]) -> T:
        """Persist with a request that no other process's such request overlaps."""

        def alone() -> T:
            with self.database.exclusive(self.storage):
                self._within.exclusive = True
                try:
                    return request()
                finally:
                    self._within.exclusive = False

        return request() if self._within.exclusive else self.persist(alone)

    def now(self) -> float:
        """Read the clock that all of the database's users share."""
        return self.persist(lambda: self.database.now(self.storage))

    def stop_waiting(self) -> None:
        """Give every later request one try: what follows is only clearing up."""
        self._patience = 0
