"""What a study needs of its database, beside Optuna's storage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol, TypeVar

import optuna
import sqlalchemy.exc
from optuna.storages import RDBStorage

from autotune.errors import InputError, Unavailable

Storage = TypeVar("Storage", bound=RDBStorage)
# Optuna wraps most of the driver's errors, but not all.
FAILURES = (optuna.exceptions.StorageInternalError, sqlalchemy.exc.DBAPIError)
# What reading a record raises when the database holds something else than was written.
UNREADABLE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    AssertionError,
    sqlalchemy.exc.InvalidRequestError,
)


class Damaged(InputError):
    """The database does not hold what was written, and nobody can say how much is lost."""

    def __init__(self, database: object, problem: str) -> None:
        super().__init__(
            f"{database} is damaged: {problem:.200}. Restore it from a backup, or tune again with "
            "another --out. A bundle does not need it, and `autotune replay` checks one."
        )


class NoStudy(InputError):
    """The study is not there, or not yet."""


class WrongPassword(Unavailable):
    """The server wants a password, or another one. Waiting does not help."""


class Database(Protocol):
    """A file or a server. `url` never holds a password.

    `retry_seconds` is the seconds for which a failed request is tried again.
    """

    url: str
    retry_seconds: float

    def connect(
        self, kind: type[Storage], *, create: bool = False, read_only: bool = False
    ) -> AbstractContextManager[Storage]:
        """Open it as an Optuna storage. If `read_only`, the database refuses every change."""

    def exclusive(self, storage: RDBStorage) -> AbstractContextManager[object]:
        """Keep every other process out of its own such block. A killed one releases it."""

    def now(self, storage: RDBStorage) -> float:
        """Read the one clock that all its users share, in seconds."""

    def explain(self, error: Exception) -> InputError:
        """Say what one of the `FAILURES` means to the user."""


@contextmanager
def disposing(storage: Storage) -> Iterator[Storage]:
    """Close a storage's connections after a block."""
    try:
        yield storage
    finally:
        storage.remove_session()
        storage.engine.dispose()


def root_cause(error: BaseException) -> BaseException:
    """Give the driver's own error."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def cause(error: BaseException) -> str:
    """Give the driver's own words for a failure, without the statement and its values."""
    return str(root_cause(error)).strip().partition("\n")[0].rstrip(".")
