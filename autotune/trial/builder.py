"""The building child: all graph work runs here, where a crash or a hang costs one job.

A job is a frozen dataclass that travels as JSON. It imports onnx inside `run`, so the parent
can name a job without paying for that import.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar, get_type_hints

from pydantic import TypeAdapter

from autotune.errors import InputError
from autotune.measure.child import Child, Refused
from autotune.measure.deadline import Deadline
from autotune.measure.worker import Message, serve

R_co = TypeVar("R_co", covariant=True)

_START_LIMIT = 120.0


class Job(Protocol[R_co]):
    """Work for the building child."""

    def run(self) -> R_co:
        """Do the work, in the child."""


class Builder:
    """Keeps one building child alive across jobs, and replaces it when it dies."""

    def __init__(self, folder: Path, deadline: Deadline, libraries: Sequence[Path] = ()) -> None:
        self._libraries = [str(path) for path in libraries]
        self._folder = folder
        self._deadline = deadline
        self._imported = False
        self._start()

    def ready(self) -> None:
        """Wait until a living child has imported the graph libraries."""
        if not self._child.alive:
            self._child.close()
            self._start()
        if not self._imported:
            self._child.ask({"libraries": self._libraries}, None, _START_LIMIT)
            self._imported = True

    def run(self, job: Job[R_co], limit: float) -> R_co:
        """Run a job, for at most `limit` seconds."""
        self.ready()
        kind = type(job)
        fields = TypeAdapter(kind).dump_python(job, mode="json")
        request = {"module": kind.__module__, "job": kind.__name__, "fields": fields}
        try:
            reply, _ = self._child.ask(request, None, limit)
        except Refused as error:
            if error.kind == InputError.__name__:
                raise InputError(str(error)) from None
            raise
        result: R_co = _results(kind).validate_python(reply["result"])
        return result

    def close(self) -> None:
        """End the child."""
        self._child.close()

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", __spec__.name]
        self._child = Child("builder", command, self._folder, self._deadline)
        self._imported = False


def _results(kind: type[Job[Any]]) -> TypeAdapter[Any]:
    return TypeAdapter(get_type_hints(kind.run)["return"])


def _answer(request: dict[str, Any], _arrays: dict[str, Any]) -> Message:
    if "job" not in request:
        importlib.import_module("autotune.trial.sessions").LIBRARIES[:] = request["libraries"]
        return {}, {}
    kind = getattr(importlib.import_module(request["module"]), request["job"])
    job = TypeAdapter(kind).validate_python(request["fields"])
    return {"result": _results(kind).dump_python(job.run(), mode="json")}, {}


if __name__ == "__main__":
    # Before any request, so that it overlaps with whatever the parent does first.
    importlib.import_module("autotune.transforms.pipeline")
    serve(_answer)
