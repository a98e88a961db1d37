"""The worker process, which holds one runtime session.

It and the modules that it imports need only numpy and onnxruntime, so that `runner.py` can send
them to any Python from 3.10 on that has those, on this machine or on a board.
"""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import inspect
import json
import mmap
import os
import platform
import re
import runpy
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from autotune.measure import host, worker_cache
from autotune.measure.protocol import Message, serve
from autotune.measure.session import bind, open_session, plugin_library, register

# Longer than a scheduler tick, which is when the CPU time of other threads is counted.
_IDLE_STEP = 0.02
_IDLE_LIMIT = 1.0
# Threads that have slept take about this long to reach their speed.
_WAKE_SECONDS = 0.01
_NVIDIA = ("CUDA", "Tensorrt", "NvTensorRT")


class Worker:
    """The requests that a worker answers, one method each. It works in the folder `home`."""

    def __init__(self, home: Path) -> None:
        import onnxruntime

        self._ort = onnxruntime
        self._home = home
        self._session: Any = None
        self._reference: Any = None
        self._plan: dict[str, Any] = {}
        self._run: Callable[[dict[str, Any]], list[Any]]
        self._cached = False
        self._load_seconds = 0.0
        self._first_run_seconds = 0.0
        self._kept: dict[int, dict[str, Any]] = {}

    def handle(self, header: dict[str, Any], arrays: dict[str, Any]) -> Message:
        """Answer one request."""
        arguments = {**header, "arrays": arrays} if arrays else dict(header)
        reply: Message = getattr(self, arguments.pop("do"))(**arguments)
        return reply

    def say(self, line: str) -> Message:
        """Add a line to the log."""
        print(line, file=sys.stderr, flush=True)
        return {}, {}

    def describe(
        self, plugins: list[str], environment: dict[str, str], library: list[str], devices: bool
    ) -> Message:
        """Describe the machine and the runtime, with those of the plugin packages that load.

        `library` is empty, or has the name to register a provider's library under, and its path.
        With `devices`, the machine's GPUs and NPUs are named.
        """
        os.environ.update(environment)
        versions, problems, added = {}, {}, []
        for plugin in filter(importlib.util.find_spec, plugins):
            try:
                module = importlib.import_module(plugin)
                register(module.get_ep_name(), module.get_library_path())
                versions[plugin] = getattr(module, "__version__", "unknown")
            except Exception as error:  # noqa: BLE001 - the user is told why it is missing
                problems[plugin] = str(error)
        if library:
            before = self._devices()
            self._ort.register_execution_provider_library(*library)
            added = [device["provider"] for device in self._devices() if device not in before]
        found = self._devices()
        kinds = vars(self._ort.SessionOptions).items()
        return {
            "version": self._ort.__version__,
            "providers": sorted(
                {*self._ort.get_available_providers(), *(d["provider"] for d in found)}
            ),
            "options": [name for name, kind in kinds if isinstance(kind, property)],
            "devices": found,
            "plugins": versions,
            "problems": problems,
            "machine": platform.machine(),
            "processor": host.processor(),
            "system": sys.platform,
            "features": host.instruction_sets(),
            "cores": host.cores(),
            "cpus": os.cpu_count() or 1,
            "allowed_cpus": host.allowed_cpus(),
            "accelerators": host.accelerators() if devices else [],
            "conflict": host.runtime_conflict(),
            "library_provider": min(added, key=len, default=""),
            "library_sha256": worker_cache.file_hash(Path(library[1])) if added else "",
        }, {}

    def _devices(self) -> list[dict[str, str]]:
        return [
            {"provider": d.ep_name, "kind": d.device.type.name, "vendor": d.device.vendor}
            for d in getattr(self._ort, "get_ep_devices", list)()
        ]

    def try_provider(self, plan: dict[str, Any]) -> Message:
        """Open the runtime's smallest example: it lists providers whose libraries are missing."""
        open_session(str(Path(self._ort.__file__).parent / "datasets" / "mul_1.onnx"), plan)
        return {}, {}

    def known_options(self, plan: dict[str, Any], stem: str, keys: list[str]) -> Message:
        """Tell which options the provider's own library holds the name of.

        One that comes with the runtime is called onnxruntime_providers_`stem`.
        """
        own = (Path(self._ort.__file__).parent / "capi").glob(f"*onnxruntime_providers_{stem}.*")
        if not (library := plugin_library(plan) or next(own, None)):
            return {"keys": []}, {}
        with _mapped(Path(library)) as data:
            return {"keys": [key for key in keys if _holds_string(data, key)]}, {}

    def find(self, digest: str) -> Message:
        """Give the folder of a model that was sent before, if it is still here."""
        folder = worker_cache.received(digest)
        return {"folder": folder and str(folder)}, {}

    def receive(self, name: str, arrays: dict[str, Any]) -> Message:
        """Append to a file of the model that is being sent."""
        path = self._home / "incoming" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(arrays["bytes"])
        return {}, {}

    def commit(self, digest: str, hashes: dict[str, str]) -> Message:
        """Keep the model that has arrived."""
        worker_cache.keep_received(self._home / "incoming", digest, hashes)
        return self.find(digest)

    def known_keys(self, keys: list[str]) -> Message:
        """Tell which config keys this build of the runtime has: it ignores others in silence."""
        folder = Path(self._ort.__file__).parent / "capi"
        library = max(folder.glob("onnxruntime_pybind11_state*"), key=lambda f: f.stat().st_size)
        with _mapped(library) as data:
            return {"keys": [key for key in keys if data.find(key.encode() + b"\0") >= 0]}, {}

    def open(self, model: str, plan: dict[str, Any], caches: dict[str, str]) -> Message:
        """Load and compile a model. `caches` are provider options, each with its folder's key."""
        self._session = None
        self._run = list  # It holds the last session, whose memory the next one may need.
        if self._plan.get("fixed_buffers"):
            gc.collect()  # Such a session refers to itself.
        for path in filter(Path.is_file, self._home.iterdir()):
            with contextlib.suppress(PermissionError):  # On Windows a provider may hold it open.
                path.unlink()
        with worker_cache.provider_folders(caches) as folders:
            plan = plan | {"provider_options": plan["provider_options"] | folders}
            start = time.perf_counter()
            self._session, self._plan = open_session(model, plan), plan
            self._load_seconds, self._first_run_seconds = time.perf_counter() - start, 0.0
        self._run, self._cached = bind(self._session, plan), bool(caches)
        return {"seconds": self._load_seconds, "peak": host.peak_memory()}, {}

    def assignment(self) -> Message:
        """Give the groups of nodes that each provider took."""
        if not hasattr(self._session, "get_provider_graph_assignment_info"):
            raise RuntimeError("only onnxruntime 1.24 and later tell where a model's nodes run")
        groups = [
            [group.ep_name, [[node.name, node.op_type] for node in group.get_nodes()]]
            for group in self._session.get_provider_graph_assignment_info()
        ]
        return {"groups": groups}, {}

    def written(self, pattern: str) -> Message:
        """Return files that opening the session wrote."""
        files = filter(Path.is_file, self._home.glob(pattern))
        return {}, {path.name: np.fromfile(path, np.uint8) for path in files}

    def run(self, max_seconds: float = 0, arrays: dict[str, Any] | None = None) -> Message:
        """Return a feed's outputs and its best time in up to three runs, or `max_seconds`."""
        seconds: list[float] = []
        while not seconds or (len(seconds) < 3 and sum(seconds) < max_seconds):
            start = time.perf_counter()
            values = self._run(_feed(arrays))
            seconds.append(time.perf_counter() - start)
        self._first_run_seconds = self._first_run_seconds or seconds[0]
        outputs: dict[str, Any] = {}
        for output, value in zip(self._session.get_outputs(), values, strict=True):
            _flatten(output.name, value, outputs)
        return {"peak": host.peak_memory(), "seconds": min(seconds)}, outputs

    def keep(self, slot: int, runs: int, arrays: dict[str, Any] | None = None) -> Message:
        """Hold a feed for timing, and run it until its buffers are planned."""
        self._kept[slot] = _feed(arrays)
        return self.block(slot, runs) if runs else ({"seconds": []}, {})

    def block(self, slot: int, runs: int, warm_up: int = 0) -> Message:
        """Time each of several runs of a kept feed."""
        run, feed = self._run, self._kept[slot]
        warming = [time_call(run, feed) for _ in range(warm_up)]
        threads = self._plan["options"].get("intra_op_num_threads")
        while warming and threads != 1 and sum(warming) < _WAKE_SECONDS:
            warming.append(time_call(run, feed))
        seconds = [time_call(run, feed) for _ in range(runs)]
        self._first_run_seconds = self._first_run_seconds or [*warming, *seconds][0]
        _wait_until_idle(self._plan)
        return {"seconds": seconds}, {}

    def burst(self, slot: int, runs: int, warm_up: int, streams: int) -> Message:
        """Run a kept feed from several threads at once, and return the wall time a run."""

        calls = [self._run, *(bind(self._session, self._plan) for _ in range(streams - 1))]

        def stream(run: Callable[[dict[str, Any]], object], count: int) -> None:
            for _ in range(count):
                run(self._kept[slot])

        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(stream, calls, [warm_up] * streams))
            seconds = time_call(lambda: list(pool.map(stream, calls, [runs] * streams)))
        _wait_until_idle(self._plan)
        return {"seconds": seconds / (runs * streams)}, {}

    def footprint(self) -> Message:
        """Give this process's memory, and the times to load and to the first result.

        A load that had a provider's cache says nothing of one without, so its times are 0.
        """
        on_device = host.device_memory() if self._plan["provider"].startswith(_NVIDIA) else 0
        return {
            "memory": host.peak_memory() + on_device,
            "startup": 0 if self._cached else self._load_seconds + self._first_run_seconds,
            "compile": 0 if self._cached else self._load_seconds,
        }, {}

    def set_aside(self) -> Message:
        """Keep the open session as the reference that an evaluator may ask for."""
        self._reference = self._session
        return {}, {}

    def evaluate(self, file: str, function: str, folder: str, held_out: bool = False) -> Message:
        """Call the user's evaluator on the session, as if its file were run from `folder`.

        The reply names the optional parameters that it `takes`. One that takes a reference is not
        called until there is one.
        """
        if not Path(file).is_file():
            raise FileNotFoundError(f"the runner's machine has no {file}")
        os.chdir(folder if Path(folder).is_dir() else Path(file).parent)
        sys.path.insert(0, str(Path(file).parent))
        sys.dont_write_bytecode = True
        names = runpy.run_path(file, run_name=Path(file).stem)
        if not callable(names.get(function)):
            raise NameError(f"{file} defines no function '{function}'")
        offered = {"reference": self._reference, "held_out": held_out}
        takes = [
            name for name in [*inspect.signature(names[function]).parameters][1:] if name in offered
        ]
        if "reference" in takes and self._reference is None:
            return {"score": None, "takes": takes}, {}
        try:
            score = names[function](self._session, **{name: offered[name] for name in takes})
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = [frame.lineno for frame in frames if frame.filename == file]
            where = f" at line {line[-1]}" if line else ""
            raise RuntimeError(f"{type(error).__name__}{where}: {error}") from error
        if not hasattr(score, "__float__") or np.size(score) != 1 or not np.isfinite(float(score)):
            raise TypeError(f"it must return a finite number, not {score!r:.60}")
        return {"score": float(score), "takes": takes}, {}

    def profile(self) -> Message:
        """Stop the profiler of a session that has one, and return its events."""
        return {"runs": end_profile(self._session)}, {}


def time_call(function: Callable[..., object], *arguments: object) -> float:
    """Give the seconds that one call takes."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def end_profile(session: Any) -> list[dict[str, Any]]:
    """Stop a session's profiler, and give each run's seconds and its nodes."""
    path, runs, nodes = Path(session.end_profiling()), [], []
    events = json.loads(path.read_text("utf-8", "replace"))
    path.unlink()
    for event in events:
        details = event.get("args", {})
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            node = {
                "name": event["name"].removesuffix("_kernel_time"),
                "op_type": details["op_name"],
                "provider": details.get("provider", ""),
                "seconds": event["dur"] / 1e6,
            }
            for side, key in (("inputs", "input_type_shape"), ("outputs", "output_type_shape")):
                node[side] = [next(iter(each.values())) for each in details.get(key, [])]
            nodes.append(node)
        elif event["name"] == "model_run":
            runs.append({"seconds": event["dur"] / 1e6, "nodes": nodes})
            nodes = []
    return runs


def _mapped(library: Path) -> mmap.mmap:
    with library.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _holds_string(data: mmap.mmap, text: str) -> bool:
    """Tell whether a library holds a C string that is not just the end of a longer name."""
    starts = (found.start() for found in re.finditer(re.escape(text.encode()) + b"\0", data))
    return any(not re.match(rb"\w", data[start - 1 : start]) for start in starts)


def _feed(arrays: dict[str, Any] | None) -> dict[str, Any]:
    return {k: a.astype(object) if a.dtype.kind == "U" else a for k, a in (arrays or {}).items()}


def _flatten(name: str, value: Any, into: dict[str, Any]) -> None:
    """Turn sequences and maps into named arrays, which a message can carry."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        keys = sorted(value[0])
        into[f"{name}.keys"] = np.array([sorted(item) for item in value]).astype(str)
        into[name] = np.array([[item.get(key, np.nan) for key in keys] for item in value])
    elif isinstance(value, list):
        into[f"{name}.length"] = np.array(len(value))
        for index, item in enumerate(value):
            _flatten(f"{name}[{index}]", item, into)
    elif isinstance(value, dict):
        _flatten(name, [value], into)
    elif value is not None:
        array = np.asarray(value)
        into[name] = array.astype(str) if array.dtype == object else array


def _wait_until_idle(plan: dict[str, Any]) -> None:
    """Wait until this process has stopped using the processor.

    A session's threads spin for a while after a run, and would slow the other side down.
    """
    options, stops = plan["options"], plan["config"].get("session.force_spinning_stop") == "1"
    plain = plan["provider"] == "CPUExecutionProvider" and "execution_mode" not in options
    if plain and (stops or options.get("intra_op_num_threads") == 1):
        return
    deadline = time.monotonic() + _IDLE_LIMIT
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_STEP)
        if time.process_time() - before < _IDLE_STEP / 10:
            return


def main() -> None:
    """Answer requests until the parent goes."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Profilers and providers write into the working folder.
    os.chdir(tempfile.mkdtemp(prefix="autotune-"))
    try:
        worker = Worker(Path.cwd())
    except (ImportError, AttributeError) as error:
        if conflict := host.runtime_conflict():
            raise SystemExit(conflict.removesuffix(".")) from error
        raise
    serve(worker.handle, Path.cwd())


if __name__ == "__main__":
    main()
