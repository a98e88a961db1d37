"""The builder process: all graph work runs there, where a crash or a hang costs one job.

A job is a function in `child/`. Its arguments and its result travel as JSON, by its annotations.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from autotune.builder.child import main
from autotune.errors import InputError
from autotune.measure.child import HUGE_PAGES, Child, RequestFailed
from autotune.measure.clock import Clock

P = ParamSpec("P")
R = TypeVar("R")

_START_LIMIT = 120.0


class Builder:
    """Keeps one builder process alive across jobs, and replaces it when it dies."""

    def __init__(self, folder: Path, clock: Clock, libraries: Sequence[Path] = ()) -> None:
        self._libraries = [str(path) for path in libraries]
        self._folder = folder
        self._clock = clock
        self._imported = False
        self._pending: list[Future[Any]] = []
        self._start()

    def ready(self) -> None:
        """Wait until a living child has imported the graph libraries, and is free."""
        self.wait()
        if not self._child.alive:
            self._child.close()
            self._start()
        if not self._imported:
            self._child.ask({"libraries": self._libraries}, None, _START_LIMIT)
            self._imported = True

    def run(self, limit: float, job: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a job, for at most `limit` seconds."""
        self.ready()
        return self._ask(limit, job, *args, **kwargs)

    def submit(
        self, limit: float, job: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[R]:
        """Begin a job, for which the next one will wait."""
        self.ready()  # In this thread, since a child ends with the thread that started it.
        pool = ThreadPoolExecutor(1)
        self._pending = [future := pool.submit(partial(self._ask, limit, job, *args, **kwargs))]
        pool.shutdown(wait=False)
        return future

    def wait(self) -> None:
        """Wait for a job that was submitted. Its failure stays in its future."""
        wait(self._pending)
        self._pending = []

    def close(self) -> None:
        """End the child."""
        self._child.close()

    def _ask(self, limit: float, job: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        given, types = inspect.signature(job).bind(*args, **kwargs).arguments, main.adapters(job)
        data = {name: types[name].dump_python(value, mode="json") for name, value in given.items()}
        request = {"module": job.__module__, "job": job.__name__, "arguments": data}
        try:
            reply, _ = self._child.ask(request, None, limit)
        except RequestFailed as error:
            if error.kind == InputError.__name__:
                raise InputError(str(error)) from None
            raise
        result: R = types["return"].validate_python(reply["result"])
        return result

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", main.__name__]
        self._child = Child("builder", command, self._folder, self._clock, allocator=HUGE_PAGES)
        self._imported = False
