"""The cache and its scratch space, writing a file whole, and telling when the disk is full."""

from __future__ import annotations

import os
import platform
import re
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

import platformdirs
from filelock import FileLock

from autotune.errors import require_utf8

T = TypeVar("T")
_SHARING_TRIES, _SHARING_PAUSE = (200 if sys.platform == "win32" else 0), 0.05
_LAST_BYTES = 1 << 20
_FULL = re.compile("no space left|not enough space|quota exceeded|disk is full", re.IGNORECASE)


def cache_folder() -> Path:
    """Return the platform's cache folder for autotune, unless the environment names another."""
    default = platformdirs.user_cache_dir("onnx-autotune", appauthor=False)
    folder = Path(os.environ.get("AUTOTUNE_CACHE_DIR") or default).expanduser()
    require_utf8(folder.absolute(), "Set AUTOTUNE_CACHE_DIR to another folder for the cache.")
    return folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a folder for one command, and clear away those of commands that were killed."""
    root = cache_folder().absolute() / "scratch" / platform.node()
    with ExitStack() as stack:
        try:
            for stale in filter(Path.is_dir, root.glob("*")):
                with suppress(OSError), FileLock(stale.with_suffix(".lock"), timeout=0):
                    _remove(stale)
            folder = root / uuid.uuid4().hex[:12]
            stack.enter_context(FileLock(folder.with_suffix(".lock")))
            folder.mkdir()
            stack.callback(_remove, folder)
        except OSError:  # The cache cannot be written.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield folder


def unnamed_file() -> IO[bytes]:
    """Open a file that is gone once it is closed, or its process is killed."""
    try:  # Not the system's temporary folder, which may be held in memory.
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder())
    except OSError:  # The cache cannot be written.
        return tempfile.TemporaryFile()


def when_released(action: Callable[[], T]) -> T:
    """Act on a file. Windows refuses that while another process reads or replaces it, so wait."""
    for _ in range(_SHARING_TRIES):
        with suppress(PermissionError):
            return action()
        time.sleep(_SHARING_PAUSE)
    return action()


def remove_folder(folder: Path) -> None:
    """Remove as much as can be of a folder, in which a killed process may still hold a file."""
    with suppress(OSError):
        when_released(lambda: shutil.rmtree(folder))
    shutil.rmtree(folder, ignore_errors=True)


def _remove(folder: Path) -> None:
    remove_folder(folder)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file, whole or not at all."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.new")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(data)
        when_released(lambda: draft.replace(path))
    finally:
        draft.unlink(missing_ok=True)


def is_full(folder: Path, error: object) -> bool:
    """Tell whether an error came of a full disk. Native code does not always say so."""
    with suppress(OSError):
        if shutil.disk_usage(folder).free < _LAST_BYTES:
            return True
    return bool(_FULL.search(str(error)))
