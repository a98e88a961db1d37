"""Starting the user's program with the hooks in every Python process of it."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.apps.hooks.counts import Shapes, read_counts
from autotune.apps.hooks.observe import ABOUT, MODELS
from autotune.apps.hooks.start import JOB
from autotune.errors import InputError, quoted

_STARTUP = Path(__file__).parent / "hooks" / "startup"
_BY_SIGNAL = 128


@dataclass(frozen=True)
class ProcessRecord:
    """What one process noted of one model, in a `folder`: calls and seconds for each shape."""

    folder: Path
    about: dict[str, Any]
    counts: list[tuple[Shapes, int, float]]

    @property
    def seconds(self) -> float:
        """The time of all its calls."""
        return sum(seconds for _, _, seconds in self.counts)


@dataclass(frozen=True)
class Finished:
    """A run of the program. Its `status` is as a shell gives it."""

    status: int
    seconds: float
    output: bytes
    parts: list[ProcessRecord]


def run_program(
    command: Sequence[str],
    scratch: Path,
    champions: Sequence[dict[str, Any]] = (),
    *,
    timed: bool = False,
    record: bool = False,
    capture: bool = False,
) -> Finished:
    """Run a program to its end. With `capture`, it reads nothing and its output is returned."""
    (scratch / MODELS).mkdir(parents=True)
    job = {"champions": champions, "times": str(scratch) * (timed or record), "record": record}
    (scratch / "job.json").write_bytes(json.dumps(job).encode())
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, JOB: str(scratch / "job.json")}
    stdin, stdout = (subprocess.DEVNULL, subprocess.PIPE) if capture else (None, None)
    start = time.perf_counter()
    try:
        process = subprocess.Popen(
            command, env=environment, stdin=stdin, stdout=stdout, close_fds=False
        )
    except OSError as error:
        python = f" Write: -- {quoted(['python', *command])}" * command[0].endswith(".py")
        raise InputError(f"Cannot start {command[0]}: {error.strerror}.{python}") from None
    with process, _signals_passed_on(process):
        output = process.communicate()[0] or b""
    seconds, code = time.perf_counter() - start, process.returncode
    parts = [
        ProcessRecord(about.parent, json.loads(about.read_bytes()), [*read_counts(about.parent)])
        for about in sorted(scratch.glob(f"*/{ABOUT}"))
        if about.stat().st_size
    ]
    return Finished(code if code >= 0 else _BY_SIGNAL - code, seconds, output, parts)


@contextmanager
def _signals_passed_on(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Leave it to the program when to stop, so that a server can be recorded until Ctrl-C."""

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not _in_foreground():
            process.send_signal(number)

    names = ("SIGINT", "SIGTERM", "SIGHUP")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    heard = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heard}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    """Tell whether a terminal sends its Ctrl-C to the program by itself."""
    if os.name == "nt":
        return True
    try:
        with Path(os.ctermid()).open("rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
