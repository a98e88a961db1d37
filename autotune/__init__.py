"""Find the fastest form of an ONNX model that is still right, and prove it.

The names in `__all__` here and in `autotune.kernels` are the public Python interface. Every
other module is internal.
"""

import os
from typing import TYPE_CHECKING

from autotune._lazy import lazy_names
from autotune.errors import AutotuneError, InputError

if TYPE_CHECKING:
    from autotune.api import build, export, replay, resume, tune, validate
    from autotune.apps.champions import use
    from autotune.commands.trials import trials
    from autotune.report.schema import Report

__all__ = [
    "AutotuneError",
    "InputError",
    "Report",
    "build",
    "export",
    "replay",
    "resume",
    "trials",
    "tune",
    "use",
    "validate",
]

# Before anything imports onnxruntime, here or in a child process.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__getattr__ = lazy_names(
    {
        "Report": "autotune.report.schema",
        "use": "autotune.apps.champions",
        "trials": "autotune.commands.trials",
        **dict.fromkeys(
            ("build", "export", "replay", "resume", "tune", "validate"), "autotune.api"
        ),
    }
)
