"""Dotted paths into a provider's JSON file. In a list, a step picks the entry of that `name`."""

from __future__ import annotations

from typing import Any

from autotune.spec import Value


def lookup(document: Any, path: str) -> Any:
    """Return the value at a path, or None."""
    for step in path.split("."):
        if isinstance(document, list):
            document = _entry(document, step)
        else:
            document = document.get(step) if isinstance(document, dict) else None
    return document


def assign(document: Any, path: str, value: Value) -> None:
    """Set the value at a path, adding the tables and entries on the way."""
    *steps, last = path.split(".")
    for step in steps:
        if isinstance(document, list):
            if _entry(document, step) is None:
                document.append({"name": step})
            document = _entry(document, step)
        else:
            document = document.setdefault(step, {})
    document[last] = value


def _entry(entries: list[Any], name: str) -> Any:
    return next((e for e in entries if isinstance(e, dict) and e.get("name") == name), None)


def is_read(document: Any, path: str) -> bool:
    """Tell whether a path lies outside the passes, or in one that the file's target runs."""
    top, name, *_ = [*path.split("."), ""]
    return top != "passes" or name in (
        lookup(document, f"targets.{lookup(document, 'target')}.pass") or ()
    )
