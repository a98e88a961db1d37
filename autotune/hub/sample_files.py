"""What `--samples` can name."""

from __future__ import annotations

import re
from pathlib import Path

from autotune.errors import InputError

SUFFIXES = {
    "text": (".txt", ".md"),
    "image": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    "sound": (".wav", ".flac", ".ogg", ".mp3"),
}
TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
_DATA_SET = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?(?:@([\w.-]+))?")


def data_set(source: str) -> re.Match[str] | None:
    """Give a data set's name, subset and split, or None for a file or folder. Refuse all else."""
    path = Path(source)
    if path.is_dir() or path.is_file():
        return None
    named = _DATA_SET.fullmatch(source)
    if not named or path.suffix.lower() in (*TABLES, *SUFFIXES["text"]):
        raise InputError(f"{source} does not exist. A data set is named as OWNER/NAME.")
    return named
