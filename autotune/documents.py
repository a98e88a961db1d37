"""Reading the TOML files that users write, and those that ship in the package."""

from __future__ import annotations

import codecs
import re
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from autotune.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
# The parser takes quadratic time over a long dotted key, so those are found before it runs.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")


def read_limited(path: Path, kind: str) -> bytes:
    """Read a user's file of some kind, unless it is too large to be one."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for {kind}.")
    return data


def read_toml(path: Path) -> dict[str, Any]:
    """Read a user's file, however their editor encoded it."""
    data = read_limited(path, "a study file or a catalog")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    too_deep = InputError(f"{path} is nested too deeply (over {MAX_DEPTH} levels).")
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
        if _LONG_KEY.search(text):
            raise too_deep
        document = tomllib.loads(text)
        if _depth(document) > MAX_DEPTH:
            raise too_deep
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_hint(text, error)}") from None
    except ValueError:
        raise InputError(f"{path} holds a number with too many digits.") from None
    except RecursionError:
        raise too_deep from None
    return document


def _depth(value: object) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, items), default=-1)


def _hint(text: str, error: tomllib.TOMLDecodeError) -> str:
    number = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1 if number else -1]
    if re.search(r"[^\S \t\r]|\u200b", line):
        return " The line has a no-break or invisible space. Type an ordinary one."
    if "\\" in line:
        return " Write a path with /, or between single quotes."
    if re.match(r"[^=]+=\s*(True|False)", line):
        return " Write true and false in lower case."
    if re.match(r"""[^=]+=\s*[^\s"'\[{]""", line):
        return ' Text goes between straight quotes, as in budget = "90s".'
    return ""


def shipped(folder: str) -> dict[str, dict[str, Any]]:
    """Read every TOML file in one of the package's data folders, by name."""
    files = sorted(resources.files(f"autotune.data.{folder}").iterdir(), key=lambda f: f.name)
    return {
        file.name.removesuffix(".toml"): tomllib.loads(file.read_text("utf-8"))
        for file in files
        if file.name.endswith(".toml")
    }
