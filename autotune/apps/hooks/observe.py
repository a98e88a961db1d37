"""Timing every call of every session and, for a recording, keeping its model and some feeds.

A process writes a folder for each model that it runs. The command that started it merges them.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from . import swap
from .bindings import bound_inputs, watch_bindings
from .counts import Counts
from .sampling import Sample, Sequences
from .session_arguments import SessionArguments, watch_options

ABOUT, MODELS = "about.json", "models"
_MODEL = "_autotune_model"
# Saving may take this share of the time since the runtime was imported, and these seconds more.
_SHARE, _GRACE = 0.08, 0.1


class _Process:
    """What the models of one process share."""

    def __init__(self, folder: Path, *, record: bool) -> None:
        self.folder, self.record = folder, record
        self.models: dict[str, _Model] = {}
        self.begin()

    def begin(self) -> None:
        """Start afresh, as a forked child does."""
        self.lock = threading.Lock()
        self.started, self.spent = time.perf_counter(), 0.0
        for model in self.models.values():
            model.place = None

    def end(self) -> None:
        """Save the runs of calls that are still open."""
        with self.lock:
            for model in self.models.values():
                if model.place and model.place.exists() and self.record:
                    model.sequences.end()

    def affordable(self) -> bool:
        return self.spent < _GRACE + _SHARE * (time.perf_counter() - self.started)


class _Model:
    """One model under one set of session settings."""

    def __init__(self, process: _Process, about: dict[str, Any]) -> None:
        self._process, self._about = process, about
        self.place: Path | None = None
        self._failed = False

    def called(
        self, feed: dict[str, Any], outputs: Callable[[], Any] | None, seconds: float
    ) -> None:
        """Take note of a call. Nothing that goes wrong here reaches the program."""
        with self._process.lock:
            try:
                if self.place is None:
                    self._begin()
                shape, mean = self._counts.add(feed, seconds)
                if self._process.record and not self._failed:
                    self._keep(feed, outputs, shape, mean)
            except Exception as error:  # noqa: BLE001 - such as a full disk, or a map as an input
                if not self._failed:
                    print(
                        f"autotune: a model's calls are not all recorded: {error}", file=sys.stderr
                    )
                self._failed = True

    def _begin(self) -> None:
        place = Path(tempfile.mkdtemp(dir=self._process.folder))
        self._counts, self._sample, self.sequences = Counts(place), Sample(place), Sequences(place)
        self._any = False
        (place / ABOUT).write_bytes(json.dumps(self._about).encode())
        self.place = place

    def _keep(self, feed: dict[str, Any], outputs: Any, shape: int, mean: float) -> None:
        priority, follows = self._sample.draw(mean), outputs and self.sequences.wanted
        if not (priority or follows):
            return
        process, start = self._process, time.perf_counter()
        if not process.affordable() and self._any:
            self.sequences.end()
        else:
            self._any = True
            if priority:
                self._sample.keep(priority, shape, feed)
            if follows:
                self.sequences.add(feed, outputs())
        process.spent += time.perf_counter() - start


def install(runtime: ModuleType, folder: Path, *, record: bool) -> None:
    """Observe every session that is opened from now on."""
    process = _Process(folder, record=record)
    atexit.register(process.end)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=process.begin)
    watch_options(runtime)
    session = runtime.InferenceSession
    own_init = session.__init__

    @functools.wraps(own_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        own_init(self, *args, **kwargs)
        if swap.loading():
            return
        about = {"champion": getattr(self, swap.CHAMPION, "")}
        try:
            if record:
                about |= _describe(self, SessionArguments.of(*args, **kwargs), runtime, folder)
        except OSError as error:
            print(f"autotune: a model is not recorded: {error}", file=sys.stderr)
        else:
            setattr(
                self, _MODEL, process.models.setdefault(json.dumps(about), _Model(process, about))
            )

    session.__init__ = init
    session.run = _timed(session.run)
    session.run_with_ort_values = _timed(session.run_with_ort_values)
    session.run_with_iobinding = _timed_binding(session.run_with_iobinding)
    watch_bindings(runtime.IOBinding)


def _describe(
    session: Any, arguments: SessionArguments, runtime: ModuleType, folder: Path
) -> dict[str, Any]:
    """Say how a session was opened, and copy its model at once: the file may be temporary."""
    model = arguments.model or b""
    copy = folder / MODELS / hashlib.sha256(_identity(model)).hexdigest()
    if not copy.exists():
        draft = copy.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        shutil.copyfile(model, draft) if isinstance(model, Path) else draft.write_bytes(model)
        draft.replace(copy)
    return {
        "copy": copy.name,
        "path": str(model) if isinstance(model, Path) else "",
        "session": arguments.settings(session.get_providers()),
        "override": arguments.override,
        "inputs": [port.name for port in session.get_inputs()],
        "outputs": [port.name for port in session.get_outputs()],
        "python": sys.executable,
        "onnxruntime": runtime.__version__,
    }


def _identity(model: Path | bytes) -> bytes:
    if isinstance(model, bytes):
        return model
    found = model.stat()
    return os.fsencode(f"{model.resolve()} {found.st_size} {found.st_mtime_ns}")


def _timed(run: Any) -> Any:
    @functools.wraps(run)
    def timed(self: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        results = run(self, *args, **kwargs)
        seconds = time.perf_counter() - start
        if model := getattr(self, _MODEL, None):
            asked = args[0] if args else kwargs["output_names"]
            feed = (
                args[1]
                if args[1:]
                else kwargs.get("input_feed", kwargs.get("input_dict_ort_values"))
            )

            def outputs() -> dict[str, Any]:
                names = asked or [port.name for port in self.get_outputs()]
                return {
                    n: v for n, v in zip(names, results, strict=True) if not isinstance(v, list)
                }

            model.called(feed, outputs, seconds)
        return results

    return timed


def _timed_binding(run: Any) -> Any:
    @functools.wraps(run)
    def timed(self: Any, iobinding: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = run(self, iobinding, *args, **kwargs)
        if model := getattr(self, _MODEL, None):
            seconds = time.perf_counter() - start
            model.called(bound_inputs(iobinding), None, seconds)
        return result

    return timed
