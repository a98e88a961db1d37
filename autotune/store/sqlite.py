"""A database in a file, which is the default."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout
from optuna.storages import RDBStorage

from autotune.disk import is_full
from autotune.errors import Stalled
from autotune.store.database import FAILURES, NoStudy, Storage, cause

_BUSY_SECONDS = 30


class SQLite:
    """Serves the processes of one machine."""

    patience = 0.0

    def __init__(self, path: Path) -> None:
        self.path = path
        self.url = f"sqlite:///{path}"

    @contextmanager
    def connect(
        self, kind: type[Storage], *, create: bool = False, read_only: bool = False
    ) -> Iterator[Storage]:
        def opened() -> sqlite3.Connection:
            connection = sqlite3.connect(self.path, _BUSY_SECONDS, check_same_thread=False)
            if create:  # Readers then never block the study, and a commit costs less.
                connection.execute("PRAGMA journal_mode=WAL")
            connection.execute("PRAGMA synchronous=NORMAL")
            # With mode=ro instead, the journal's files would be left behind in the folder.
            connection.execute(f"PRAGMA query_only={read_only:d}")
            return connection

        if not create:
            self._check()
        label = f"sqlite:///{quote(self.path.name)}"  # `opened` is what opens the file.
        try:
            storage = kind(label, {"creator": opened}, skip_table_creation=not create)
        except FAILURES as error:
            raise Stalled(self.trouble(error)) from None
        try:
            yield storage
        finally:
            storage.remove_session()
            storage.engine.dispose()

    @contextmanager
    def exclusive(self, storage: RDBStorage) -> Iterator[None]:
        try:
            with FileLock(self.path.with_name(f".{self.path.name}-lock"), _BUSY_SECONDS):
                yield
        except Timeout:
            raise Stalled(f"A command that may be suspended keeps {self.path} locked.") from None

    def now(self, storage: RDBStorage) -> float:
        return time.time()

    def trouble(self, error: Exception) -> str:
        if is_full(self.path.parent, cause(error)):
            return f"The disk is full: {self.path} cannot be written."
        return f"{self.path} cannot be used as a study: {cause(error)}."

    def _check(self) -> None:
        if not self.path.is_file():
            raise NoStudy(f"The database {self.path} is missing.")
        try:
            with closing(sqlite3.connect(self.path, _BUSY_SECONDS)) as connection:
                connection.execute("SELECT count(*) FROM studies")
        except sqlite3.DatabaseError as error:
            raise Stalled(self.trouble(error)) from None
