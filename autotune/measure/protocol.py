"""The messages between a parent and its child processes.

A message, in either direction, is a line of JSON followed by the bytes of the arrays that it
describes. NPY would not do: in Python 3.11, two threads cannot parse its headers at once.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import math
import os
import select
import shutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np

Message = tuple[dict[str, Any], dict[str, Any]]
BOUND_TO_PARENT = "AUTOTUNE_BOUND_TO_PARENT"
_WATCH_STEP = 0.5


def write_message(stream: IO[bytes], header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Send a header and its arrays."""
    layouts = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
    stream.write(json.dumps({"header": header, "arrays": layouts}).encode() + b"\n")
    for array in arrays.values():
        stream.write(array.tobytes())
    stream.flush()


def read_message(stream: IO[bytes]) -> Message:
    """Receive a header and its arrays; raise EOFError once the other side is gone."""
    line = b""
    # A start-up script of this Python may have printed before the protocol began.
    while not line.startswith(b'{"header"'):
        line = stream.readline()
        if not line.endswith(b"\n"):
            raise EOFError
    envelope = json.loads(line)
    arrays = {}
    for name, (dtype, shape) in envelope["arrays"].items():
        blob = bytearray(np.dtype(dtype).itemsize * math.prod(shape))
        if stream.readinto(blob) < len(blob):  # type: ignore[attr-defined]
            raise EOFError
        arrays[name] = np.frombuffer(blob, dtype).reshape(shape)
    return envelope["header"], arrays


def serve(
    handle: Callable[[dict[str, Any], dict[str, Any]], Message], scratch: Path | None = None
) -> None:
    """Answer messages on standard input until it closes, then remove the folder `scratch`."""
    if sys.platform == "linux" and os.environ.pop(BOUND_TO_PARENT, ""):
        # Native code that hangs with the interpreter's lock would stop the thread below.
        ctypes.CDLL(None).prctl(1, 9)  # PR_SET_PDEATHSIG, SIGKILL
        with contextlib.suppress(OSError):  # When memory runs out, the system kills this first.
            Path("/proc/self/oom_score_adj").write_text("1000")
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Nothing else may read the protocol,
    os.dup2(2, 1)  # and whatever a library prints must not reach it.

    def end() -> NoReturn:
        if scratch:
            with contextlib.suppress(OSError):  # Windows keeps a working folder.
                os.chdir(scratch.parent)
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    def watch() -> None:
        _wait_until_closed(incoming.fileno())
        end()

    # A thread, so that a child stuck inside native code still ends with its parent.
    threading.Thread(target=watch, daemon=True).start()
    while True:
        try:
            request = read_message(incoming)
        except (EOFError, OSError):
            end()
        try:
            reply = handle(*request)
        except Exception as error:  # noqa: BLE001 - the parent decides what a failure means
            sys.excepthook(type(error), error, error.__traceback__)
            reply = {"error": str(error) or type(error).__name__, "kind": type(error).__name__}, {}
        write_message(replies, *reply)


def _wait_until_closed(pipe: int) -> None:
    """Wait without reading: on Windows, a pending read holds locks that libraries wait for."""
    if sys.platform == "win32":
        import msvcrt

        handle = ctypes.c_void_p(msvcrt.get_osfhandle(pipe))
        while ctypes.windll.kernel32.PeekNamedPipe(handle, None, 0, None, None, None):
            time.sleep(_WATCH_STEP)
    else:
        poll = select.poll()
        poll.register(pipe, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
        poll.poll()
