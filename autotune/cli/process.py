"""Setting up the command's process: its signals and its standard streams."""

from __future__ import annotations

import errno
import io
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from autotune.errors import without_passwords

# A closed pipe, the same on Windows, and a terminal that has hung up.
_NO_READER = (errno.EPIPE, errno.EINVAL, errno.EIO)
_CLEANUP_SECONDS = 5.0
_REPEAT_SECONDS = 0.2


class _Stop(KeyboardInterrupt):
    """A signal to stop.

    If KeyboardInterrupt itself passes through an `exec`, as in a dataclass that is being
    defined, CPython takes it for unhandled and ends by SIGINT, whatever the exit status.
    """


def stop_on_signals() -> None:
    """Give SIGTERM, SIGHUP and Ctrl-Break the same clean stop as Ctrl-C."""
    stopped = -math.inf

    def stop(number: int, _: object) -> None:
        nonlocal stopped
        # A closing terminal sends SIGHUP twice, and the second must not cut the cleanup short.
        if number == signal.SIGINT or time.monotonic() - stopped > _CLEANUP_SECONDS:
            stopped = time.monotonic()
            raise _Stop

    sys.unraisablehook = _repeat_a_lost_stop
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, stop)
    elif signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, stop)


def _repeat_a_lost_stop(lost: sys.UnraisableHookArgs) -> None:
    """Python discards what a finalizer raises, and a signal can arrive inside any of them."""
    if isinstance(lost.exc_value, _Stop):
        again = threading.Timer(_REPEAT_SECONDS, signal.raise_signal, [signal.SIGINT])
        again.daemon = True
        again.start()
    else:
        sys.__unraisablehook__(lost)


def guard_streams() -> None:
    """Let the command outlive whoever reads its output."""
    sys.stdout = _Stream(sys.stdout)
    # A usage error repeats the words that it did not expect.
    secret = any(without_passwords(word) != word for word in sys.argv)
    sys.stderr = _Stream(sys.stderr, hide_passwords=secret)


class _Stream(io.TextIOWrapper):
    """A standard stream that discards what is written once its reader has gone."""

    def __init__(self, stream: TextIO, *, hide_passwords: bool = False) -> None:
        # Names from a model can hold characters that the terminal's encoding lacks.
        super().__init__(stream.buffer, stream.encoding, "replace", line_buffering=True)
        self._hide_passwords = hide_passwords

    def write(self, text: str) -> int:
        hide = self._hide_passwords and isinstance(text, str)
        with self._while_read():
            super().write(without_passwords(text) if hide else text)
        return len(text)

    def flush(self) -> None:
        with self._while_read():
            super().flush()

    @contextmanager
    def _while_read(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_READER:
                raise
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.fileno())
