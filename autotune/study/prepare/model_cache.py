"""What the cache remembers of a model, so that its next study starts where the last one ended.

An entry is a hint or a fact that can be found again, so one that cannot be read or written
costs only time.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from autotune.disk import cache_folder, write_whole
from autotune.space.recipe import digest

T = TypeVar("T")


class _Entry(BaseModel, Generic[T]):
    version: Literal[1] = 1
    value: T


@dataclass(frozen=True)
class ModelCache(Generic[T]):
    """One file of the cache. `name` and `key`, which has all that its value depends on, name it."""

    kind: type[T]
    name: str
    key: object

    def read(self) -> T | None:
        """Return the value, if there is one."""
        with suppress(OSError, ValidationError):
            return self._entry.model_validate_json(self._path.read_bytes()).value
        return None

    def write(self, value: T) -> None:
        """Replace the value, whole or not at all."""
        with suppress(OSError):
            write_whole(self._path, self._entry(value=value).model_dump_json().encode())

    @property
    def _entry(self) -> type[_Entry[T]]:
        return _Entry[self.kind]  # type: ignore[name-defined]

    @property
    def _path(self) -> Path:
        return cache_folder() / "models" / f"{digest([self.name, self.key])}.json"
