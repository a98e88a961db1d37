"""The parent's side of a worker process."""

from __future__ import annotations

import hashlib
import math
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from autotune.errors import AutotuneError, InputError
from autotune.measure import machine
from autotune.measure.child import Child, ChildError, Crashed, Stalled
from autotune.measure.clock import Clock
from autotune.measure.protocol import Message
from autotune.measure.replies import Group, NodeRun, ProfiledRun, Runtime
from autotune.measure.runner import bootstrap, runner_command
from autotune.model.facts import ModelFile, file_hash
from autotune.model.feeds import Arrays, Feed

# Starting Python does not depend on the candidate, so its time limit does not apply.
_START_LIMIT = 120.0
# The pauses before a runner that did not start is tried again, as after a board's restart.
_PAUSES = (1, 2, 4, 8, 15, 30)
# A load that does no work for this long may be in a deadlock, as QNN's is on rare occasions.
_IDLE_LOAD = 10.0
_CHUNK = 8 << 20
_LOG_DELAY = 2.0
_RECEIVED_MODEL = "model.onnx"
# From a model's hash and a plan to options with values, and options with the key of a folder.
Caches = Callable[[str, Mapping[str, Any]], tuple[dict[str, str], dict[str, str]]]


class Unreachable(AutotuneError):
    """The runner no longer starts, which is no candidate's fault."""


@dataclass(eq=False)
class WorkerClient(AbstractContextManager["WorkerClient"]):
    """One worker process. It starts at once and imports while the parent does other things.

    Every session loads the custom operators in `libraries`. `memory` limits it, in bytes.
    `caches` gives the provider options with which a session reuses what earlier ones compiled.
    """

    folder: Path
    clock: Clock
    limit: float
    runner: str | None = None
    libraries: Sequence[ModelFile] = ()
    memory: int | None = None
    allocator: str = ""
    caches: Caches | None = None

    def __post_init__(self) -> None:
        self._ready = self._has_reference = False
        # The shapes of the feeds that the open session has returned outputs for.
        self.shapes_run: set[str] = set()
        self._child = self._start()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        """Whether it can still answer."""
        return self._child.alive

    def ready(self, *, retry: bool = True) -> None:
        """Wait until it has started. A runner gets further tries, if `retry`."""
        pauses = list(_PAUSES if self.runner and retry else ())
        while not self._ready:
            try:
                self._child.ask({"do": "say", "line": ""}, None, _START_LIMIT)
                self._ready = True
            except Crashed as error:
                if not (self.runner and retry):
                    raise
                if not pauses:
                    raise Unreachable(f"The runner no longer starts: {error}.") from None
                time.sleep(pauses.pop(0))
                self.restart()

    def restart(self) -> None:
        """Replace the process with a new one, which has no session and an empty log."""
        self._child.close()
        self._child, self._ready = self._start(), False

    def describe(
        self,
        plugins: Sequence[str],
        environment: Mapping[str, str],
        library: Sequence[str] = (),
        *,
        devices: bool = False,
    ) -> Runtime:
        """Describe its runtime and machine. This is the check of a runner, too."""
        try:
            self.ready(retry=False)
        except Crashed as error:
            if not self.runner:
                raise InputError(f"The runtime does not start: {error}.") from None
            raise InputError(
                f"The runner `{self.runner}` does not work: {error}. It must start a Python "
                "that has numpy and onnxruntime, and ask for no password."
            ) from None
        given = {"plugins": plugins, "environment": dict(environment), "library": library}
        reply, _ = self._ask("describe", None, **given, devices=devices)
        runtime = TypeAdapter(Runtime).validate_python(reply)
        return runtime if self.runner else replace(runtime, cores=machine.cores())

    def try_provider(self, plan: Mapping[str, Any]) -> None:
        """Open a tiny model, which fails if the plan's provider does not start."""
        self._ask("try_provider", plan=plan)

    def known_options(self, plan: Mapping[str, Any], stem: str, keys: Sequence[str]) -> set[str]:
        """Keep the provider options that the provider's library holds the name of."""
        return set(self._ask("known_options", plan=plan, stem=stem, keys=keys)[0]["keys"])

    def known_keys(self, keys: Sequence[str]) -> tuple[str, ...]:
        """Keep the session config keys that the runtime has."""
        return tuple(self._ask("known_keys", keys=list(keys))[0]["keys"])

    def open(self, model: ModelFile, plan: Mapping[str, Any]) -> float:
        """Load and compile a model in place of the last; return the seconds that took.

        A load that stalls is begun again in a new process. That one may wait as long as any step,
        since a driver can be at work where it is not seen.
        """
        self.shapes_run.clear()
        libraries = (*self.libraries, *filter(None, [model.library]))
        plan = {**plan, "libraries": [self._path(each, each.path.name) for each in libraries]}
        path = self._path(model, _RECEIVED_MODEL)
        options, folders = self.caches(model.sha256, plan) if self.caches else ({}, {})
        plan["provider_options"] = plan["provider_options"] | options
        request = {"do": "open", "model": path, "plan": plan, "caches": folders}
        try:
            idle = math.inf if self.runner or self._has_reference else _IDLE_LOAD
            return float(self._send(request, None, idle)[0]["seconds"])
        except Stalled:
            self.restart()
            return float(self._send(request, None)[0]["seconds"])

    def assignment(self) -> list[Group]:
        """Say which provider took which nodes, in a session that recorded it."""
        return TypeAdapter(list[Group]).validate_python(self._ask("assignment")[0]["groups"])

    def written(self, pattern: str) -> dict[str, bytes]:
        """Fetch the files that the provider wrote while the session opened."""
        return {name: a.tobytes() for name, a in self._ask("written", pattern=pattern)[1].items()}

    def run(self, feed: Feed) -> Arrays:
        """Return the outputs for a feed."""
        return self.timed_run(feed)[0]

    def timed_run(self, feed: Feed, max_seconds: float = 0) -> tuple[Arrays, float]:
        """Return the outputs for a feed, and its best time in the runs within `max_seconds`."""
        reply, outputs = self._ask("run", feed.arrays, max_seconds=max_seconds)
        self.shapes_run.add(feed.shape)
        return outputs, reply["seconds"]

    def keep(self, slot: int, feed: Feed, runs: int = 2) -> list[float]:
        """Hand over a feed to time, and return the times of its first runs."""
        return list(self._ask("keep", feed.arrays, slot=slot, runs=runs)[0]["seconds"])

    def block(self, slot: int, runs: int, warm_up: int) -> list[float]:
        """Time runs of a kept feed."""
        return list(self._ask("block", slot=slot, runs=runs, warm_up=warm_up)[0]["seconds"])

    def burst(self, slot: int, runs: int, warm_up: int, streams: int) -> float:
        """Return the wall time a run of a kept feed, with several streams at once."""
        reply, _ = self._ask("burst", slot=slot, runs=runs, warm_up=warm_up, streams=streams)
        return float(reply["seconds"])

    def footprint(self) -> tuple[int, float, float]:
        """Return the peak memory in bytes, and the seconds to the first result and to load."""
        reply, _ = self._ask("footprint")
        return reply["memory"], reply["startup"], reply["compile"]

    def set_aside(self) -> None:
        """Keep the open session as the evaluator's reference."""
        self._ask("set_aside")
        self._has_reference = True

    def evaluate(
        self, file: Path, function: str, folder: Path, *, held_out: bool = False
    ) -> tuple[float | None, list[str]]:
        """Score the open session with the user's evaluator, and list its optional parameters.

        There is no score if it takes a reference and none was set aside.
        """
        where = {"file": str(file), "function": function, "folder": str(folder)}
        reply, _ = self._ask("evaluate", None, **where, held_out=held_out)
        return reply["score"], reply["takes"]

    def profile(
        self, model: ModelFile, plan: Mapping[str, Any], feed: Feed, runs: int
    ) -> list[NodeRun]:
        """Run a model under the profiler."""
        self.open(model, {**plan, "options": {**plan["options"], "enable_profiling": True}})
        for _ in range(runs):
            self.run(feed)
        return [node for run in self.end_profile() for node in run.nodes]

    def end_profile(self) -> list[ProfiledRun]:
        """Stop the open session's profiler, and return the runs so far."""
        return TypeAdapter(list[ProfiledRun]).validate_python(self._ask("profile")[0]["runs"])

    def log(self) -> str:
        """Return the runtime's log so far."""
        if self.runner and self._ready and self.alive:
            # Over a network the log can lag behind the replies.
            mark, deadline = uuid.uuid4().hex, time.monotonic() + _LOG_DELAY
            with suppress(ChildError):
                self._ask("say", line=mark)
            while mark not in self._child.log() and time.monotonic() < deadline:
                time.sleep(0.01)
        return self._child.log()

    def close(self) -> None:
        """End the process."""
        self._child.close()

    def _ask(self, do: str, arrays: Arrays | None = None, **arguments: object) -> Message:
        return self._send({"do": do, **arguments}, arrays)

    def _send(
        self, request: dict[str, Any], arrays: Arrays | None, idle: float = math.inf
    ) -> Message:
        self.ready()
        reply = self._child.ask(request, arrays, self.limit, idle)
        if self.memory:  # A short peak, or one on a runner's machine, is not seen from here.
            self._child.check_memory(reply[0].get("peak", 0))
        return reply

    def _start(self) -> Child:
        if not self.runner:
            command = [sys.executable, "-P", "-m", "autotune.measure.worker"]
            limits = self.memory, self.allocator
            return Child("worker", command, self.folder, self.clock, b"", *limits)
        command = runner_command(self.runner)
        try:
            return Child("worker", command, self.folder, self.clock, bootstrap(), self.memory)
        except OSError as error:
            raise InputError(f"Cannot start the runner {command[0]}: {error.strerror}.") from None

    def _path(self, model: ModelFile, own: str) -> str:
        """Return a file's path on the worker's machine, sending it as `own` if it is not there."""
        if not self.runner:
            return str(model.path)
        digest = model.sha256
        if own != _RECEIVED_MODEL:  # A library keeps its name, which the user may have changed.
            digest = hashlib.sha256(f"{digest}/{own}".encode()).hexdigest()
        folder = self._ask("find", digest=digest)[0]["folder"]
        if folder is None:
            files = {name: model.path.parent / name for name in model.weights}
            files[own] = model.path
            for name, path in files.items():
                for start in range(0, path.stat().st_size or 1, _CHUNK):
                    chunk = np.fromfile(path, np.uint8, _CHUNK, offset=start)
                    self._ask("receive", {"bytes": chunk}, name=name)
            hashes = {name: file_hash(path) for name, path in files.items()}
            folder = self._ask("commit", digest=digest, hashes=hashes)[0]["folder"]
        return f"{folder}/{own}"
