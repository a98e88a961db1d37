"""The errors that users see."""

from __future__ import annotations

import difflib
import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path

# A URL that went through `Path` has lost one of its slashes.
_PASSWORD = re.compile(
    r"(?i)(\b[a-z][a-z\d+]{1,20}:/+[^\s/:]*):(?!\d+/)[^@\n]*(?:@\S*)?@|(password=)[^\s&]+"
)


class AutotuneError(Exception):
    """A failure whose message is complete without a traceback."""

    exit_status = 1


class InputError(AutotuneError):
    """The model, the feeds or a setting cannot be used."""

    exit_status = 2


class Unavailable(InputError):
    """The disk is full, or the database or a feed is away. No trial is at fault; it may pass."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a study that can be resumed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(
            f"Interrupted. No finished trial is lost. Go on with: {resume_command(folder)}"
        )
        self.folder = folder


def out_of_memory(error: MemoryError) -> str:
    """Describe a lack of memory in this process, not in a session."""
    detail = f" ({error})" if str(error) else ""
    return f"autotune ran out of memory{detail}. Allow it more, or give smaller feeds."


def require_utf8(path: Path | str, advice: str = "Rename it, or use another.") -> None:
    """Refuse a path that ONNX Runtime, which takes text and opens its UTF-8, would not find."""
    if (raw := os.fsencode(path)) != str(path).encode(errors="replace"):
        shown = raw.decode(errors="backslashreplace")
        raise InputError(f"The path {shown} is not UTF-8, which ONNX Runtime needs. {advice}")


def resume_command(folder: Path) -> str:
    """Write the command that goes on with a study, ready to paste."""
    return quoted(["autotune", "resume", str(folder)])


def quoted(words: list[str]) -> str:
    """Join a command's words as this platform's shell reads them."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Describe a name that does not exist, with the nearest one that does."""
    names = {each.lower(): each for each in sorted(known)}
    if near := difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5):
        return InputError(f"Unknown {kind} '{name}'. Did you mean '{names[near[0]]}'?")
    choices = ", ".join(names.values()) or "there are none"
    return InputError(f"Unknown {kind} '{name}'. Choose from: {choices}.")


def without_passwords(text: str) -> str:
    """Take the passwords out of any URLs in a text."""
    return _PASSWORD.sub(lambda found: f"{found[1]}@" if found[1] else f"{found[2]}...", text)
