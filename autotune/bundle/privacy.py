"""Taking this machine's paths and any password out of the texts that go into a bundle."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from autotune.errors import without_passwords

# Node names such as /encoder/layer.0/MatMul look like paths, so only those of files count.
_FOLDERS = re.compile(
    r"(?<![\w./:-])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'\":]+)+[/\\]"
    r"(?=[^\s/\\]+\.(?:onnx|data|bin|dlc|json|toml|xml|txt|log"
    r"|np[yz]|py|cc|cpp|hp*|so|dll|dylib)\b)"
)


def scrubbed(data: Any, folders: Iterable[Path], feeds: Iterable[str] = ()) -> Any:
    """Return JSON data in whose strings a file has only its name, and these feeds have none."""
    names = "|".join(map(re.escape, sorted(feeds, key=len, reverse=True))) or "(?!)"
    private = re.compile(rf"(?<![\w.-])(?:{names})(?!\w)")
    known = {*folders, Path.home(), Path(sys.prefix)}
    longest_first = sorted((str(f) for f in known if len(f.parts) > 1), key=len, reverse=True)
    under = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, longest_first))})(?![\w.-])")

    def scrub(item: Any) -> Any:
        if isinstance(item, str):
            item = private.sub("a feed", item)
            return without_passwords(_FOLDERS.sub("", under.sub("...", item)))
        if isinstance(item, dict):
            return {key: scrub(value) for key, value in item.items()}
        return [*map(scrub, item)] if isinstance(item, list) else item

    return scrub(data)


def private_settings(data: Any, key: str = "") -> list[str]:
    """Name the settings that hold an absolute path or a password, which a provider needs whole."""
    if isinstance(data, dict):
        return [found for name, item in data.items() for found in private_settings(item, name)]
    if isinstance(data, list):
        return [found for item in data for found in private_settings(item, key)]
    named = isinstance(data, str) and "node" not in key.lower()
    found = named and (re.match(r"/|[A-Za-z]:[/\\]", data) or without_passwords(data) != data)
    return [key] if found else []
