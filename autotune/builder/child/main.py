"""The builder process's own loop."""

from __future__ import annotations

import functools
import gc
import importlib
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import TypeAdapter

from autotune.measure.protocol import Message, serve


@functools.cache
def adapters(job: Callable[..., object]) -> dict[str, TypeAdapter[Any]]:
    """Give what converts a job's arguments, and under "return" its result, to and from JSON."""
    return {name: TypeAdapter(kind) for name, kind in get_type_hints(job).items()}


def _answer(request: dict[str, Any], _arrays: dict[str, Any]) -> Message:
    if "job" not in request:
        from autotune.builder.child import sessions

        sessions.LIBRARIES[:] = request["libraries"]
        return {}, {}
    job = getattr(importlib.import_module(request["module"]), request["job"])
    types, given = adapters(job), request["arguments"].items()
    result = job(**{name: types[name].validate_python(data) for name, data in given})
    return {"result": types["return"].dump_python(result, mode="json")}, {}


if __name__ == "__main__":
    # Before any request, so that it overlaps with whatever the parent does first.
    importlib.import_module("autotune.transforms.pipeline")
    # Graphs are many small objects that live long, which the collector would go over and over.
    gc.freeze()
    gc.set_threshold(200_000, 10, 10)
    serve(_answer)
