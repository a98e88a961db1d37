"""A child process that answers requests, and whose crash or hang is an ordinary error."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from autotune.disk import is_full
from autotune.errors import AutotuneError, Unavailable
from autotune.measure import machine
from autotune.measure.clock import Clock, OutOfTime
from autotune.measure.protocol import BOUND_TO_PARENT, Message, read_message, write_message
from autotune.model.feeds import Arrays

# Waiting in short steps keeps Ctrl-C prompt on Windows too.
_WAIT_STEP = 0.1
_EXIT_SECONDS = 5
# A request that a deadline cuts after this many seconds may have hung.
_LONG_WAIT = 60.0
# Windows documents its crashes in hexadecimal, such as 0xC0000005.
_WINDOWS_FAULT = 0xC0000000
_MEMORY_SHARE = 0.9
# A process that gets less than this share of a processor is waiting, not working.
_IDLE_SHARE = 0.01
_PIPE_BYTES = 256 << 10
# Settings of glibc's allocator, with which large models load faster. Huge pages also change the
# time of a run, so they are for processes that time nothing.
HUGE_PAGES = "glibc.malloc.hugetlb=1"
KEEP_FREED_MEMORY = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2 << 30}"


class ChildError(AutotuneError):
    """A request did not get its answer."""


class RequestFailed(ChildError):
    """The request raised an exception in the child, which is still running."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind


class Crashed(ChildError):
    """The child died, or was ended for exceeding its time or memory limit."""


class Stalled(Crashed):
    """The child was ended since it neither answered nor used the processor, as in a deadlock."""


class Unanswered(OutOfTime):
    """The deadline passed during a long request, which the message names."""


@dataclass(eq=False)
class Child:
    """Starts a command in `folder`, where its temporary files and its log also go.

    A command with a `bootstrap`, which it is sent first and answers, is the user's own. It
    starts in the user's working folder, from which its paths count. `memory` is the most bytes
    that it may hold, by default nearly all that the machine has. `allocator` is one of the
    settings above.
    """

    role: str
    command: Sequence[str]
    folder: Path
    clock: Clock
    bootstrap: bytes = b""
    memory: int | None = None
    allocator: str = ""

    def __post_init__(self) -> None:
        self._max_bytes = self.memory or int(_MEMORY_SHARE * machine.memory())
        self._wrapped = bool(self.bootstrap) or sys.platform == "win32"
        self._family: list[psutil.Process] = []
        self._started = time.time()
        handle, log = tempfile.mkstemp(".log", dir=self.folder)
        self._log = Path(log)
        environment = os.environ | {
            "ORT_DISABLE_TELEMETRY": "1",
            # NumPy's own threads would compete with the session's.
            "OPENBLAS_NUM_THREADS": "1",
            # Third-party graph passes iterate over sets; builds must give the same bytes.
            "PYTHONHASHSEED": "0",
            **dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self.folder)),
            BOUND_TO_PARENT: "" if self.bootstrap else "1",
        }
        if self.allocator and not self.memory:  # Both settings hold more than a plain process.
            environment.setdefault("GLIBC_TUNABLES", self.allocator)
        # Its own process group: Ctrl-C goes to the parent alone, which then ends the child.
        own_group: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            own_group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        with os.fdopen(handle, "wb") as stderr:
            self._process = subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                pipesize=_PIPE_BYTES,
                cwd=None if self.bootstrap else self.folder,
                env=environment,
                **own_group,
            )

    @property
    def alive(self) -> bool:
        """Whether it can still answer."""
        return self._process.poll() is None

    def ask(
        self, header: dict[str, Any], arrays: Arrays | None, limit: float, idle: float = math.inf
    ) -> Message:
        """Send a request and wait for the reply, at most `limit` seconds, or `idle` of no work."""
        self.clock.check()
        replies: list[Message] = []
        self._out_of_memory = False
        # In a thread, because a write blocks just like a read when the child hangs.
        exchange = threading.Thread(target=self._exchange, args=(header, arrays, replies))
        exchange.daemon = True
        start = time.monotonic()
        exchange.start()
        next_look, worked = start + idle, -math.inf
        try:
            while exchange.is_alive():
                if time.monotonic() > start + limit:
                    raise Crashed(f"the {self.role} gave no answer within {limit:.3g} s")
                if time.monotonic() > next_look:
                    next_look, before, worked = time.monotonic() + idle, worked, self._cpu_seconds()
                    if 0 <= worked - before < _IDLE_SHARE * idle:
                        raise Stalled(f"the {self.role} did nothing for {idle:.3g} s")
                self.clock.check()
                exchange.join(min(_WAIT_STEP, limit))
                self.check_memory(self._held_bytes(answered=bool(replies)))
            if self._out_of_memory:
                raise MemoryError
        except BaseException as error:
            self._kill()
            if isinstance(error, OutOfTime) and (waited := time.monotonic() - start) > _LONG_WAIT:
                step = header.get("do") or header.get("job", "start")
                raise Unanswered(
                    f"the {self.role} had been at '{step}' for {waited:.0f} s"
                ) from None
            raise
        if replies and "error" not in replies[0][0]:
            return replies[0]
        reply = replies[0][0] if replies else {"error": self._describe_exit()}
        if is_full(self.folder, reply["error"]):
            raise Unavailable(f"The disk is full: the {self.role} could not write its files.")
        raise RequestFailed(reply["error"], reply["kind"]) if replies else Crashed(reply["error"])

    def check_memory(self, held: int) -> None:
        """End it if it holds more bytes than its limit."""
        if held > self._max_bytes:
            self._kill()
            limit = f"{self._max_bytes / 1e6:.0f} MB"
            raise Crashed(f"the {self.role} exceeded the memory limit of {limit}")

    def log(self) -> str:
        """Return what it has written to standard error."""
        # The runtime logs in UTF-16 on Windows; without the zero bytes that reads as ASCII.
        return self._log.read_bytes().replace(b"\0", b"").decode(errors="replace")

    def close(self) -> None:
        """End it, whatever it is doing."""
        self._kill()
        for stream in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                assert stream is not None
                stream.close()
        with contextlib.suppress(OSError):
            self._log.unlink()

    def _held_bytes(self, *, answered: bool) -> int:
        """Count its children too: on Windows, an environment's Python only starts the real one."""
        with contextlib.suppress(psutil.Error):
            if answered and not self._family:
                own = psutil.Process(self._process.pid)
                self._family = [own, *(own.children(recursive=True) if self._wrapped else ())]
            return sum(process.memory_info().rss for process in self._family)
        self._family = []  # One of them has ended.
        return 0

    def _cpu_seconds(self) -> float:
        """Count its children too: some providers compile in another process."""
        with contextlib.suppress(psutil.Error):
            own = psutil.Process(self._process.pid)
            return sum(sum(each.cpu_times()[:4]) for each in (own, *own.children(recursive=True)))
        return -math.inf

    def _kill(self) -> None:
        others: list[psutil.Process] = []
        if self._process.returncode is None:
            with contextlib.suppress(OSError, psutil.Error):
                if sys.platform == "win32":
                    others = psutil.Process(self._process.pid).children(recursive=True)
                else:  # A runner may be a script around the worker.
                    os.killpg(self._process.pid, signal.SIGKILL)
        running = self._process.returncode is None
        self._process.kill()
        self._process.wait()
        if running and sys.platform == "win32":
            others += self._late_children()
        for process in others:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(others, _EXIT_SECONDS)  # Until then Windows keeps their files locked.

    def _late_children(self) -> list[psutil.Process]:
        """Find one that Windows' launcher was just starting, and that would stay suspended.

        An older process may name an earlier parent that had the same id.
        """
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.ppid() == self._process.pid and process.create_time() >= self._started:
                    found.append(process)
        return found

    def _exchange(self, header: dict[str, Any], arrays: Arrays | None, into: list[Message]) -> None:
        assert self._process.stdin is not None and self._process.stdout is not None
        try:
            if self.bootstrap:
                self._process.stdin.write(self.bootstrap)
                self._process.stdin.flush()
                self.bootstrap = b""
                read_message(self._process.stdout)
            write_message(self._process.stdin, header, arrays or {})
            into.append(read_message(self._process.stdout))
        except (OSError, EOFError, ValueError):
            pass  # The child has ended, and `ask` says how.
        except MemoryError:  # This process's own, which is not the candidate's failure.
            self._out_of_memory = True

    def _describe_exit(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._kill()
        status = self._process.returncode
        cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        cause = f"status 0x{status:X}" if status >= _WINDOWS_FAULT else cause
        cause += ", as when the system runs out of memory" * (cause == "SIGKILL")
        lines = self.log().replace(">>> ", "").strip().splitlines()
        log_tail = " ".join(line.strip() for line in lines[-2:]).strip()
        return f"the {self.role} died ({cause})" + (f": {log_tail[-600:]}" if log_tail else "")
