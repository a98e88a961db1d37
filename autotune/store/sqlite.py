"""A database in a file, which is the default."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout
from optuna.storages import RDBStorage

from autotune.disk import is_full
from autotune.errors import InputError, Unavailable, require_utf8
from autotune.store.database import (
    FAILURES,
    UNREADABLE,
    Damaged,
    NoStudy,
    Storage,
    cause,
    disposing,
    root_cause,
)

_BUSY_SECONDS = 30
_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_NO_ACCESS = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM)
_CANNOT_WRITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, *_NO_ACCESS)


class SQLite:
    """Serves the processes of one machine."""

    retry_seconds = 0.0

    def __init__(self, path: Path) -> None:
        require_utf8(path)
        self.path = path
        self.url = f"sqlite:///{path}"

    def connect(
        self, kind: type[Storage], *, create: bool = False, read_only: bool = False
    ) -> AbstractContextManager[Storage]:
        def opened() -> sqlite3.Connection:
            connection = self._open()
            if create:  # Readers then never block the study, and a commit costs less.
                connection.execute("PRAGMA journal_mode=WAL")
            connection.execute("PRAGMA synchronous=NORMAL")
            # With mode=ro instead, the journal's files would be left behind in the folder.
            connection.execute(f"PRAGMA query_only={read_only:d}")
            return connection

        if not create:
            self._check(read_only=read_only)
        label = f"sqlite:///{quote(self.path.name)}"  # `opened` is what opens the file.
        try:
            storage = kind(label, {"creator": opened}, skip_table_creation=not create)
        except FAILURES as error:
            raise self.explain(error) from None
        except (*UNREADABLE, RuntimeError) as error:
            problem = f"its tables are not those of this version of Optuna ({cause(error)})"
            raise Damaged(self.path, problem) from None
        return disposing(storage)

    @contextmanager
    def exclusive(self, storage: RDBStorage) -> Iterator[None]:
        try:
            with FileLock(self.path.with_name(f".{self.path.name}-lock"), _BUSY_SECONDS):
                yield
        except Timeout:
            raise Unavailable(
                f"A command that may be suspended keeps {self.path} locked."
            ) from None

    def now(self, storage: RDBStorage) -> float:
        return time.time()

    def explain(self, error: Exception) -> InputError:
        """Only a full disk and a lock are known to leave the trials as they were."""
        code = getattr(root_cause(error), "sqlite_errorcode", 0) & 0xFF
        if code in _CANNOT_WRITE and is_full(self.path.parent, cause(error)) and self._writable:
            return Unavailable(f"The disk is full: {self.path} cannot be written.")
        if code in _LOCKED:
            return Unavailable(f"Another program keeps {self.path} locked.")
        if code in _CANNOT_WRITE:
            return InputError(f"{self.path} cannot be used as a study: {cause(error)}.")
        return Damaged(self.path, cause(error).partition(" with text ")[0])

    @property
    def _writable(self) -> bool:
        there = (path for path in (self.path, self.path.parent) if path.exists())
        return all(os.access(path, os.W_OK) for path in there)

    def _open(self) -> sqlite3.Connection:
        """A reader creates the journal's files, so one that cannot has to do without them."""
        if self._writable:
            return sqlite3.connect(self.path, _BUSY_SECONDS, check_same_thread=False)
        journal, index = (Path(f"{self.path}-{end}").exists() for end in ("wal", "shm"))
        how = "immutable=1" if not journal else "mode=ro" if index else "mode=ro&vfs=unix-none"
        uri = f"{self.path.absolute().as_uri()}?{how}"
        connection = sqlite3.connect(uri, _BUSY_SECONDS, check_same_thread=False, uri=True)
        if journal and not index:  # This keeps the journal's index in memory.
            connection.execute("PRAGMA locking_mode=EXCLUSIVE")
        return connection

    def _check(self, *, read_only: bool) -> None:
        if not self.path.is_file():
            raise NoStudy(f"The database {self.path} is missing.")
        if not (read_only or self._writable):
            raise InputError(f"{self.path} is read-only. Copy the study's folder to go on with it.")
        try:
            with closing(self._open()) as connection:
                problem = self._problem(connection)
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self.explain(error) from None
        if problem:
            raise Damaged(self.path, problem)

    def _problem(self, connection: sqlite3.Connection) -> str:
        def answer(question: str) -> str:
            return str(connection.execute(question).fetchone()[0])

        # SQLite reads the missing end of a page as zeros.
        if self.path.stat().st_size % int(answer("PRAGMA page_size")):
            return "its end is cut off"
        if (found := answer("PRAGMA integrity_check(1)")) != "ok":
            return found.splitlines()[-1]
        # Optuna would fill these tables, and so change the file.
        for table in ("version_info", "alembic_version"):
            if answer(f"SELECT count(*) FROM {table}") != "1":
                return f"its table {table} is not as Optuna writes it"
        return ""
