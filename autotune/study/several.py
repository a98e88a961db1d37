"""What commands on several studies share, be those of a program's models or of several targets."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from autotune.errors import InputError, quoted

# A study needs at least this many seconds.
LEAST_SECONDS = 1.0
_COMMON = ("budget", "trials", "runner", "leave_out", "memory_limit", "sampler")


def require_common(settings: Iterable[str], example: Path, owner: str) -> None:
    """Refuse to resume all studies with a setting that belongs to one, such as the `example`."""
    if other := [name for name in settings if name not in _COMMON]:
        flag, words = other[0].replace("_", "-"), quoted(["autotune", "resume", str(example)])
        raise InputError(f"--{flag} is for one {owner}'s study, as in: {words}")
