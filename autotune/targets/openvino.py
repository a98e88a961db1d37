"""OpenVINO as a plugin provider, which ignores or refuses most options of the built-in one."""

from __future__ import annotations

import json
from dataclasses import replace

from autotune.errors import InputError
from autotune.targets.plan import Plan

PROVIDER = "OpenVINOExecutionProvider"
_PROPERTIES = {
    "cache_dir": "CACHE_DIR",
    "enable_qdq_optimizer": "NPU_QDQ_OPTIMIZATION",
    "model_priority": "MODEL_PRIORITY",
    "num_of_threads": "INFERENCE_NUM_THREADS",
    "num_streams": "NUM_STREAMS",
    "precision": "INFERENCE_PRECISION_HINT",
}
_VALUES = {"FP32": "f32", "FP16": "f16", "True": "YES", "False": "NO"}
# The properties that only one kind of device has.
_ONLY_ON = {"INFERENCE_NUM_THREADS": "CPU", "NPU_QDQ_OPTIMIZATION": "NPU"}


def as_plugin(plan: Plan) -> Plan:
    """Move the options into `load_config`, and the device into the plan."""
    options = dict(plan.provider_options)
    device = options.pop("device_type", "CPU").upper()
    own = {
        name: _VALUES.get(options[key], options[key])
        for key, name in _PROPERTIES.items()
        if key in options and _ONLY_ON.get(name, device) == device
    }
    if options.get("precision") == "ACCURACY":
        own["EXECUTION_MODE_HINT"] = own.pop(_PROPERTIES["precision"])
    options = {key: value for key, value in options.items() if key not in _PROPERTIES}
    if own:
        try:
            config = json.loads(options.get("load_config", "{}"))
            options["load_config"] = json.dumps(config | {device: own | config.get(device, {})})
        except (ValueError, TypeError, AttributeError):
            raise InputError(
                "load_config takes JSON with a table of properties for each device, such as "
                '{"CPU": {"PERFORMANCE_HINT": "LATENCY"}}.'
            ) from None
    return replace(plan, provider_options=options, device=device.lower())
