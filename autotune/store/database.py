"""What a study needs of its database, beside Optuna's storage."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import optuna
import sqlalchemy.exc
from optuna.storages import RDBStorage

from autotune.errors import InputError

Storage = TypeVar("Storage", bound=RDBStorage)
# Optuna wraps most of the driver's errors, but not all.
FAILURES = (optuna.exceptions.StorageInternalError, sqlalchemy.exc.DBAPIError)


class NoStudy(InputError):
    """The study is not there, or not yet."""


class Database(Protocol):
    """A file or a server. `url` never holds a password.

    `patience` is the seconds for which a failed request is tried again.
    """

    url: str
    patience: float

    def connect(
        self, kind: type[Storage], *, create: bool = False, read_only: bool = False
    ) -> AbstractContextManager[Storage]:
        """Open it as an Optuna storage. If `read_only`, the database refuses every change."""

    def exclusive(self, storage: RDBStorage) -> AbstractContextManager[object]:
        """Keep every other process out of its own such block. A killed one releases it."""

    def now(self, storage: RDBStorage) -> float:
        """Read the one clock that all its users share, in seconds."""

    def trouble(self, error: Exception) -> str:
        """Say what one of the `FAILURES` means to the user."""


def cause(error: BaseException) -> str:
    """Give the driver's own words for a failure, without the statement and its values."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0].rstrip(".")
