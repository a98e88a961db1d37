"""Where a folder's study is kept: in its own study.db, or in the storage that it points to."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from autotune.disk import write_whole
from autotune.errors import InputError, require_utf8
from autotune.store.database import Database, NoStudy
from autotune.store.sqlite import SQLite

DATABASE = "study.db"
POINTER = "storage.json"
OWN_NAME = "autotune"
_EXAMPLE = "postgresql://USER:PASSWORD@HOST:5432/DATABASE"


@dataclass(frozen=True)
class Address:
    """A database, and a study's name in it."""

    database: Database
    name: str

    @classmethod
    def of(cls, folder: Path, url: str | None = None) -> Address:
        """Find a folder's study. A `url` stands in for the one that it points to."""
        require_utf8(folder.resolve())
        if (folder / DATABASE).is_file():
            if url:
                raise InputError(f"This study is in its own {DATABASE}. Leave --storage out.")
            return cls(SQLite(folder / DATABASE), OWN_NAME)
        if not (folder / POINTER).is_file():
            inside = next((file.parent for file in sorted(folder.glob(f"*/{POINTER}"))), None)
            wanted = (
                f"that of one study, such as {inside}" if inside else "the folder that `tune` wrote"
            )
            raise NoStudy(f"{folder} holds no {DATABASE}. Give {wanted}.")
        try:
            pointer = json.loads((folder / POINTER).read_bytes())
            if pointer["version"] != 1:
                raise InputError(f"{folder / POINTER} is of a later version. Upgrade autotune.")
            # A copied project has its own copy of a database file.
            if not url and (own := folder.resolve() / pointer.get("file", "")).is_file():
                return cls(SQLite(own.resolve()), str(pointer["study"]))
            return cls(database_at(url or str(pointer["url"])), str(pointer["study"]))
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{folder / POINTER} is not as autotune writes it.") from None

    def point(self, folder: Path) -> None:
        """Make this the folder's study."""
        pointer = {"version": 1, "url": self.database.url, "study": self.name}
        if isinstance(self.database, SQLite):
            with suppress(ValueError):  # They may be on different drives.
                pointer["file"] = os.path.relpath(self.database.path.resolve(), folder.resolve())
        write_whole(folder / POINTER, json.dumps(pointer, indent=2).encode() + b"\n")


def holds_study(folder: Path) -> bool:
    """Tell whether `tune` wrote a study into a folder."""
    return any((folder / name).is_file() for name in (DATABASE, POINTER))


def database_at(text: str) -> Database:
    """Read a `--storage` URL. No message repeats it, since it may hold a password."""
    import sqlalchemy.exc
    from sqlalchemy.engine import make_url

    from autotune.store.postgres import Postgres

    try:
        url = make_url(text.strip())
    except (sqlalchemy.exc.ArgumentError, ValueError):
        url = None
    # With a bare @ or / in the password, a part of it would be taken for the host.
    if url is None or "@" in f"{url.host}{url.database if url.host else ''}{dict(url.query)}":
        raise InputError(
            f"--storage takes a URL such as {_EXAMPLE}. In a password, write @ as %40 and / as %2F."
        )
    backend = url.get_backend_name().lower()
    if backend in ("postgresql", "postgres"):
        return Postgres(url)
    if backend == "sqlite" and url.database not in (None, "", ":memory:"):
        return SQLite(Path(str(url.database)).expanduser().absolute())
    raise InputError(f"--storage takes {_EXAMPLE}, or sqlite:///FILE on one machine.")
