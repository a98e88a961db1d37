"""Python imports this as it starts, because `record` and `run` put its folder on PYTHONPATH."""

import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_PACKAGE = "_autotune_hooks"


def _load(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


# Under a name of their own, since this environment may have another autotune, or none.
_load(importlib.util.spec_from_file_location(_PACKAGE, _HERE.parent / "__init__.py"))
importlib.import_module(f"{_PACKAGE}.start").start()
# This file hides the environment's own, which has to run too.
_others = [folder for folder in sys.path if Path(folder).resolve() != _HERE]
_load(importlib.machinery.PathFinder.find_spec("sitecustomize", _others))
