"""Waiting for the program to import onnxruntime, and then doing the job that it was given."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# Names a JSON file with `champions` to swap in, a folder for the `times`, and whether to `record`.
JOB = "AUTOTUNE_JOB"
_RUNTIME = "onnxruntime"


def start() -> None:
    """Hook the runtime as soon as it is there. A process that never imports it pays nothing."""
    if _RUNTIME in sys.modules:
        _hook(sys.modules[_RUNTIME])
    else:
        sys.meta_path.insert(0, _Finder())


class _Finder:
    """Finds the runtime as Python would, and hooks it once it is imported."""

    _searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _RUNTIME or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _RUNTIME:
                    _hook(module)

            loader.exec_module = exec_module
        return spec


def _hook(runtime: ModuleType) -> None:
    try:
        job = json.loads(Path(os.environ[JOB]).read_bytes())
    except (KeyError, OSError):  # This process has outlived the command that started it.
        return
    from . import observe, swap

    if job["champions"]:
        swap.install(runtime, job["champions"])
    if job["times"]:
        observe.install(runtime, Path(job["times"]), record=job["record"])
