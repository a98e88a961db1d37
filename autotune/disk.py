"""Where the cache is, writing a file whole, and telling when the disk is full."""

from __future__ import annotations

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import platformdirs

_LAST_BYTES = 1 << 20
_FULL = re.compile("no space left|not enough space|quota exceeded|disk is full", re.IGNORECASE)


def cache_folder() -> Path:
    """Return the platform's cache folder for autotune, unless the environment names another."""
    default = platformdirs.user_cache_dir("onnx-autotune", appauthor=False)
    return Path(os.environ.get("AUTOTUNE_CACHE_DIR") or default).expanduser()


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file, whole or not at all."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.new")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_full(folder: Path, error: object) -> bool:
    """Tell whether an error came of a full disk. Native code does not always say so."""
    with suppress(OSError):
        if shutil.disk_usage(folder).free < _LAST_BYTES:
            return True
    return bool(_FULL.search(str(error)))
