"""What a worker keeps on its machine: the models that it was sent, and providers' caches."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_KEPT_MODELS, _KEPT_COMPILED = 16, 8
_COMPLETE = ".complete"


def received(digest: str) -> Path | None:
    """Give the folder of a model that was sent before, if it is still here."""
    if not (folder := _root("received") / digest).is_dir():
        return None
    os.utime(folder)
    return folder


def keep_received(incoming: Path, digest: str, hashes: dict[str, str]) -> None:
    """Keep a model that has arrived, in place of the one that was unused for longest."""
    for name, expected in hashes.items():
        if file_hash(incoming / name) != expected:
            raise OSError(f"{name} was damaged in transfer")
    (root := _root("received")).mkdir(parents=True, exist_ok=True)
    draft = Path(shutil.move(incoming, root / f"{digest}.{os.getpid()}"))
    with contextlib.suppress(OSError):  # Another worker was first.
        draft.rename(root / digest)
    shutil.rmtree(draft, ignore_errors=True)
    received(digest)
    _drop_oldest(root, _KEPT_MODELS)


@contextlib.contextmanager
def provider_folders(keys: dict[str, str]) -> Iterator[dict[str, str]]:
    """Give each provider option the folder of its key, for a block that opens a session.

    A folder whose last session did not open is emptied, since its files may be half written.
    """
    folders = {option: _root("compiled") / key for option, key in keys.items()}
    for folder in folders.values():
        if not (folder / _COMPLETE).exists():
            shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _COMPLETE).unlink(missing_ok=True)
    yield {option: str(folder) for option, folder in folders.items()}
    for folder in folders.values():
        with contextlib.suppress(OSError):  # Another worker has emptied it.
            (folder / _COMPLETE).touch()
        _drop_oldest(folder.parent, _KEPT_COMPILED)


def file_hash(path: Path) -> str:
    """Give a file's SHA-256."""
    found = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            found.update(chunk)
    return found.hexdigest()


def _root(name: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "autotune")
    return Path(os.environ.get("AUTOTUNE_CACHE_DIR") or cache, name).expanduser()


def _drop_oldest(root: Path, kept: int) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another worker is doing the same.
        for old in sorted(root.iterdir(), key=os.path.getmtime)[:-kept]:
            shutil.rmtree(old, ignore_errors=True)
