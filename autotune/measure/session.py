"""Opening and running the session of a plan. A bundle's load.py holds a copy of this code."""

import functools
import importlib.util
import json
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

# A session captures a graph for each of so many sets of input shapes. Others run uncaptured.
_CAPTURED_SHAPES = 16
_UNCAPTURED = -1
# It replays its one graph whichever is asked for.
_TENSORRT = "TensorrtExecutionProvider"


def register(provider: str, library: str) -> None:
    """Make the provider in a plugin library known to the runtime, unless it is."""
    import onnxruntime as ort

    if all(device.ep_name != provider for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(provider, library)


def plugin_library(plan: dict[str, Any]) -> str:
    """Give the library of a plan's provider, or "" if that is part of the runtime."""
    if library := plan.get("provider_library"):
        return str(library)
    if plan["plugin"] and importlib.util.find_spec(plan["plugin"]):
        return str(importlib.import_module(plan["plugin"]).get_library_path())
    return ""


def open_session(model: str, plan: dict[str, Any]) -> Any:
    """Create the InferenceSession that a session plan describes, and never another."""
    os.environ.update(plan["environment"])
    import onnxruntime as ort

    options, provider = _session_options(plan), plan["provider"]
    settings, providers = dict(plan["provider_options"]), None
    with tempfile.TemporaryDirectory() as folder:
        for key, document in plan["documents"].items():
            settings[key] = str(Path(folder, f"{key}.json"))
            Path(settings[key]).write_text(json.dumps(document), "utf-8")
        if library := plugin_library(plan):
            register(provider, library)
            options.add_provider_for_devices([_device(plan)], settings)
        elif provider in ort.get_available_providers():
            _preload(plan)
            device = {key: value for key, value in settings.items() if key == "device_id"}
            providers = [(provider, settings), *((name, device) for name in plan.get("behind", ()))]
        else:
            raise RuntimeError(f"{provider} is not part of this onnxruntime installation")
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    if provider not in session.get_providers():
        raise RuntimeError(
            f"{provider} did not start, so the model would run without it. The runtime's log "
            "says why, which is most often a missing library or driver"
        )
    if plan["fixed_buffers"]:
        session.run = _Captured(session, plan).run
    return session


def bind(session: Any, plan: dict[str, Any]) -> Callable[[dict[str, Any]], list[Any]]:
    """Return a function from a feed to its outputs, through bound buffers on a GPU.

    It returns once the outputs are back in host memory, so its time includes both transfers.
    """
    outputs = session.get_outputs()
    kinds = [port.type for port in (*session.get_inputs(), *outputs)]
    tensors = all(kind.startswith("tensor") and "string" not in kind for kind in kinds)
    if plan["fixed_buffers"] or not (plan["bind"] and tensors):
        return functools.partial(session.run, None)
    binding, place = session.io_binding(), _place(plan)

    def run(feed: dict[str, Any]) -> list[Any]:
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for output in outputs:
            binding.bind_output(output.name, *place)
        return _run_bound(session, binding)

    return run


class _Captured:
    """Stands in for `run`. A captured graph reads only the buffers that it was captured with."""

    def __init__(self, session: Any, plan: dict[str, Any]) -> None:
        self._session, self._place, self._plain = session, _place(plan), session.run
        self._names = [output.name for output in session.get_outputs()]
        self._only_one = plan["provider"] == _TENSORRT
        self._graphs: dict[Any, tuple[Any, Any, dict[str, Any]]] = {}
        self._lock = threading.Lock()

    def run(self, output_names: Any, input_feed: dict[str, Any], run_options: Any = None) -> Any:
        """Run as InferenceSession does."""
        if run_options is not None:
            raise ValueError("a session that captures graphs takes no run options")
        feed = {name: np.asarray(value, order="C") for name, value in input_feed.items()}
        key = frozenset((name, array.shape, array.dtype) for name, array in feed.items())
        with self._lock:
            if key in self._graphs:
                outputs = self._replay(*self._graphs[key], feed)
            elif self._graphs and self._only_one:
                raise ValueError("the graph was captured for inputs of other shapes or types")
            else:  # This also gives the sizes of the outputs, which the model may leave free.
                outputs = self._plain(None, feed, _graph_options(_UNCAPTURED))
                if len(self._graphs) < _CAPTURED_SHAPES:
                    graph = self._graphs[key] = self._buffers(feed, outputs)
                    outputs = self._replay(*graph, feed)
        by_name = dict(zip(self._names, outputs, strict=True))
        return [by_name[name] for name in output_names] if output_names else outputs

    def _buffers(self, feed: dict[str, Any], outputs: list[Any]) -> tuple[Any, Any, dict[str, Any]]:
        import onnxruntime as ort

        own = getattr(self._session, "create_ortvalue_from_shape_and_type", None)
        allocate = own or ort.OrtValue.ortvalue_from_shape_and_type
        binding = self._session.io_binding()
        inputs = {name: allocate(a.shape, a.dtype.type, *self._place) for name, a in feed.items()}
        for name, buffer in inputs.items():
            binding.bind_ortvalue_input(name, buffer)
        for name, a in zip(self._names, outputs, strict=True):
            binding.bind_ortvalue_output(name, allocate(a.shape, a.dtype.type, *self._place))
        return binding, _graph_options(len(self._graphs)), inputs

    def _replay(
        self, binding: Any, options: Any, inputs: dict[str, Any], feed: dict[str, Any]
    ) -> list[Any]:
        for name, array in feed.items():
            inputs[name].update_inplace(array)
        return _run_bound(self._session, binding, options)


def _graph_options(graph: int) -> Any:
    import onnxruntime as ort

    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options


def _run_bound(session: Any, binding: Any, options: Any = None) -> list[Any]:
    binding.synchronize_inputs()
    session.run_with_iobinding(binding, options)
    binding.synchronize_outputs()
    return list(binding.copy_outputs_to_cpu())


def _place(plan: dict[str, Any]) -> tuple[str, int]:
    """Name the memory of bound buffers. DirectML calls its own 0, whichever adapter that is."""
    number = 0 if plan["bind"] == "dml" else int(plan["provider_options"].get("device_id", 0))
    return plan["bind"], number


def _session_options(plan: dict[str, Any]) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    for name, value in plan["options"].items():
        if isinstance(value, str):  # the name of a member of the option's enumeration
            value = getattr(type(getattr(options, name)), value)
        setattr(options, name, value)
    for key, value in plan["config"].items():
        options.add_session_config_entry(key, value)
    for library in plan.get("libraries", ()):
        options.register_custom_ops_library(library)
    return options


def _device(plan: dict[str, Any]) -> Any:
    """Choose the kind that the plan names; else an NPU before a GPU, and either before the CPU."""
    import onnxruntime as ort

    provider, kind = plan["provider"], plan.get("device", "").upper()
    own = (device for device in ort.get_ep_devices() if device.ep_name == provider)
    if not (devices := [device for device in own if kind in ("", device.device.type.name)]):
        raise RuntimeError(f"{provider} finds no {kind or 'device'} on this machine")
    return max(devices, key=lambda device: int(device.device.type))


def _preload(plan: dict[str, Any]) -> None:
    """Load NVIDIA's libraries from their Python packages, where the runtime would not look."""
    import onnxruntime as ort

    if plan["bind"] == "cuda":
        ort.preload_dlls()
    if plan["provider"] == _TENSORRT and importlib.util.find_spec("tensorrt_libs"):
        importlib.import_module("tensorrt_libs")
