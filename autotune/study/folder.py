"""A study's folder: choosing it, and holding it against other commands."""

from __future__ import annotations

import errno
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from autotune.bundle.contents import BUNDLE
from autotune.errors import InputError, require_utf8, resume_command
from autotune.spec import Spec
from autotune.store.address import holds_study

SCRATCH = ".autotune-scratch"
LOCK = ".autotune-lock"
# What marks a folder with a study for each of a program's models, or for each of several targets.
PROGRAM_PLAN, TARGETS_PLAN = "program.json", "targets.json"


def choose(spec: Spec) -> Path:
    """Return `--out`, or else a name in the working folder that nothing has yet."""
    if spec.out:
        return spec.out
    return unused(spec.model.parent.name if spec.model.stem == "model" else spec.model.stem)


def unused(stem: str) -> Path:
    """Give a name in the working folder that nothing has yet."""
    names = (f"{stem}{f'-{n}' if n > 1 else ''}.autotune" for n in itertools.count(1))
    return next(path for name in names if not (path := Path(name).absolute()).exists())


def require_unused(folder: Path) -> None:
    """Refuse a folder in which a new study would overwrite something."""
    several = any((folder / name).is_file() for name in (PROGRAM_PLAN, TARGETS_PLAN))
    if several or holds_study(folder):
        held = "studies" if several else "a study"
        raise InputError(
            f"{folder} holds {held} already. Go on with `{resume_command(folder)}`, "
            "or choose another --out."
        )
    if taken := sorted(folder.glob(f"{BUNDLE}*")):
        raise InputError(f"{taken[0]} exists and could be overwritten. Choose another --out.")


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """Take the folder's lock, which the system releases even after `kill -9`."""
    require_utf8(folder.resolve())
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another autotune command is working in {folder}.") from None
    except OSError as error:
        denied = error.errno in (errno.EROFS, errno.EACCES, errno.EPERM) and holds_study(folder)
        advice = " The study is read-only: copy its folder to go on with it." * denied
        raise InputError(f"Cannot write to {folder}: {error.strerror}.{advice}") from None
    try:
        yield
    finally:
        lock.release()


def is_held(folder: Path) -> bool:
    """Tell whether a command is working in a folder."""
    try:
        with FileLock(folder / LOCK, timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


@contextmanager
def tentative(folder: Path) -> Iterator[None]:
    """Leave a folder as it was found, unless a study has begun in it."""
    existed, locked = folder.exists(), (folder / LOCK).exists()
    try:
        yield
    finally:
        if not (holds_study(folder) or locked):
            with suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                if not existed:
                    folder.rmdir()
