"""The load.py of a bundle."""

from __future__ import annotations

import inspect

from autotune.builder.cache import CHAMPION
from autotune.bundle.contents import SESSION
from autotune.measure.worker import bind, open_session, register

_HEAD = '''"""Load the tuned model. This needs onnxruntime only.

from load import load
outputs = load().run(None, feed)

On a GPU it was timed through bound buffers: `outputs = load_bound()(feed)`.
"""

import functools
import importlib.util
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


'''
_TAIL = f'''

HERE = Path(__file__).resolve().parent
PLAN = json.loads((HERE / "{SESSION}").read_text("utf-8"))
PLAN["libraries"] = [str(HERE / name) for name in PLAN["libraries"]]


def load() -> Any:
    """Return the champion's InferenceSession, with the settings that it was measured with."""
    return open_session(str(HERE / "{CHAMPION}"), PLAN)


def load_bound() -> Callable[[dict[str, Any]], list[Any]]:
    """Return the function that was timed, from a feed to its outputs."""
    return bind(load(), PLAN)
'''


def loader_source() -> str:
    """Wrap the worker's own functions, so that users open the very session that was timed."""
    parts = inspect.getsource(register), inspect.getsource(open_session), inspect.getsource(bind)
    return _HEAD + "\n\n".join(parts) + _TAIL
