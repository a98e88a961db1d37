"""The worker process, which holds one runtime session.

This one file imports only numpy and onnxruntime, so that it runs in any Python from 3.10 on that
has them, on this machine or on a board.
A message, in either direction, is a line of JSON followed by the bytes of the arrays that it
describes. NPY would not do: in Python 3.11, two threads cannot parse its headers at once.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import inspect
import json
import math
import mmap
import os
import platform
import queue
import runpy
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np

Message = tuple[dict[str, Any], dict[str, Any]]
BOUND_TO_PARENT = "AUTOTUNE_BOUND_TO_PARENT"

# Longer than a scheduler tick, which is when the CPU time of other threads is counted.
_IDLE_STEP = 0.02
_IDLE_LIMIT = 1.0
_KEPT_MODELS = 16
# Virtual machines hide the model name, so these tell two generations apart.
_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm", "sve")


def write_message(stream: IO[bytes], header: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Send a header and its arrays."""
    layouts = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
    stream.write(json.dumps({"header": header, "arrays": layouts}).encode() + b"\n")
    for array in arrays.values():
        stream.write(array.tobytes())
    stream.flush()


def read_message(stream: IO[bytes]) -> Message:
    """Receive a header and its arrays; raise EOFError once the other side is gone."""
    line = b""
    # A start-up script of this Python may have printed before the protocol began.
    while not line.startswith(b'{"header"'):
        line = stream.readline()
        if not line.endswith(b"\n"):
            raise EOFError
    envelope = json.loads(line)
    arrays = {}
    for name, (dtype, shape) in envelope["arrays"].items():
        blob = bytearray(np.dtype(dtype).itemsize * math.prod(shape))
        if stream.readinto(blob) < len(blob):  # type: ignore[attr-defined]
            raise EOFError
        arrays[name] = np.frombuffer(blob, dtype).reshape(shape)
    return envelope["header"], arrays


def serve(
    handle: Callable[[dict[str, Any], dict[str, Any]], Message], scratch: Path | None = None
) -> None:
    """Answer messages on standard input until it closes, then remove the folder `scratch`."""
    if sys.platform == "linux" and os.environ.pop(BOUND_TO_PARENT, ""):
        # Native code that hangs with the interpreter's lock would stop the thread below.
        ctypes.CDLL(None).prctl(1, 9)  # PR_SET_PDEATHSIG, SIGKILL
        with contextlib.suppress(OSError):  # When memory runs out, the system kills this first.
            Path("/proc/self/oom_score_adj").write_text("1000")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not reach the protocol.
    requests: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def listen() -> None:
        # A thread, so that a child stuck inside native code still ends with its parent.
        try:
            while True:
                requests.put(read_message(sys.stdin.buffer))
        finally:
            if scratch:
                shutil.rmtree(scratch, ignore_errors=True)
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        request = requests.get()
        try:
            reply = handle(*request)
        except Exception as error:  # noqa: BLE001 - the parent decides what a failure means
            sys.excepthook(type(error), error, error.__traceback__)
            reply = {"error": str(error) or type(error).__name__, "kind": type(error).__name__}, {}
        write_message(replies, *reply)


def register(plugin: str) -> None:
    """Make the provider in a plugin package known to the runtime, once."""
    import onnxruntime as ort

    module = importlib.import_module(plugin)
    if all(device.ep_name != module.get_ep_name() for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(module.get_ep_name(), module.get_library_path())


def open_session(model: str, plan: dict[str, Any]) -> Any:
    """Create the InferenceSession that a session plan describes, and never another."""
    os.environ.update(plan["environment"])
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
    provider, settings = plan["provider"], dict(plan["provider_options"])
    with tempfile.TemporaryDirectory() as folder:
        for key, document in plan["documents"].items():
            settings[key] = str(Path(folder, f"{key}.json"))
            Path(settings[key]).write_text(json.dumps(document), "utf-8")
        if not plan["plugin"] or importlib.util.find_spec(plan["plugin"]) is None:
            if provider not in ort.get_available_providers():
                raise RuntimeError(f"{provider} is not part of this onnxruntime installation")
            providers = [(provider, settings)]
            return ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
        register(plan["plugin"])
        devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
        if not devices:
            raise RuntimeError(f"{provider} finds no device on this machine")
        # An NPU before a GPU, and either before an emulator on the CPU.
        options.add_provider_for_devices([max(devices, key=lambda d: int(d.device.type))], settings)
        return ort.InferenceSession(model, options, enable_fallback=False)


def bind(session: Any, plan: dict[str, Any]) -> Callable[[dict[str, Any]], list[Any]]:
    """Return a function from a feed to its outputs, through bound buffers on a GPU.

    It returns once the outputs are back in host memory, so its time includes both transfers.
    """
    import onnxruntime as ort

    outputs, device = session.get_outputs(), plan["bind"]
    kinds = [port.type for port in (*session.get_inputs(), *outputs)]
    if not device or any(not kind.startswith("tensor") or "string" in kind for kind in kinds):
        return functools.partial(session.run, None)
    options = plan["provider_options"]
    place = device, int(options.get("device_id", 0))
    binding = session.io_binding()
    buffers: dict[str, Any] = {}
    allocate = getattr(
        session, "create_ortvalue_from_shape_and_type", ort.OrtValue.ortvalue_from_shape_and_type
    )

    def rebind(feed: dict[str, Any]) -> None:
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for output in outputs:
            binding.bind_output(output.name, *place)

    def refill(feed: dict[str, Any]) -> None:
        """A captured graph replays on the very buffers that it was captured with."""
        if not buffers:
            for name, array in feed.items():
                buffers[name] = allocate(array.shape, array.dtype.type, *place)
                binding.bind_ortvalue_input(name, buffers[name])
            for output in outputs:
                name = output.type[len("tensor(") : -1]
                dtype = np.dtype({"float": "float32"}.get(name, name)).type
                binding.bind_ortvalue_output(output.name, allocate(output.shape, dtype, *place))
        for name, array in feed.items():
            buffers[name].update_inplace(np.ascontiguousarray(array))

    def run(feed: dict[str, Any]) -> list[Any]:
        (refill if plan["fixed_buffers"] else rebind)(feed)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return list(binding.copy_outputs_to_cpu())

    return run


@functools.cache
def processor() -> str:
    """Name the processor and the instruction sets that the runtime's kernels choose by."""
    if sys.platform == "linux":
        lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
        info = {key.strip(): value.strip() for key, _, value in lines}
        name = info.get("model name") or f"{platform.machine()} part {info.get('CPU part')}"
        if "cpu family" in info:
            name += f" family {info['cpu family']} model {info.get('model')}"
        flags = (info.get("flags") or info.get("Features", "")).split()
        return f"{name} ({' '.join(flag for flag in _FEATURES if flag in flags) or 'baseline'})"
    if sys.platform == "darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return platform.processor() or platform.machine()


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

    def describe(self, plugins: list[str], environment: dict[str, str]) -> Message:
        """Describe the machine and the runtime, with those of the plugins that load."""
        os.environ.update(environment)
        versions, problems = {}, {}
        for plugin in filter(importlib.util.find_spec, plugins):
            try:
                register(plugin)
                versions[plugin] = getattr(sys.modules[plugin], "__version__", "unknown")
            except Exception as error:  # noqa: BLE001 - the user is told why it is missing
                problems[plugin] = str(error)
        devices = [
            {"provider": d.ep_name, "kind": d.device.type.name, "vendor": d.device.vendor}
            for d in getattr(self._ort, "get_ep_devices", list)()
        ]
        providers = {*self._ort.get_available_providers(), *(d["provider"] for d in devices)}
        kinds = vars(self._ort.SessionOptions).items()
        siblings = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
        return {
            "version": self._ort.__version__,
            "providers": sorted(providers),
            "options": [name for name, kind in kinds if isinstance(kind, property)],
            "devices": devices,
            "plugins": versions,
            "problems": problems,
            "machine": platform.machine(),
            "processor": processor(),
            "system": sys.platform,
            "features": instruction_sets(),
            "cores": len({path.read_text() for path in siblings}) or os.cpu_count() or 1,
            "cpus": os.cpu_count() or 1,
            "allowed_cpus": _allowed_cpus(),
        }, {}

    def find(self, digest: str) -> Message:
        """Give the folder of a model that was sent before, if it is still here."""
        folder = _received_folder() / digest
        if not folder.is_dir():
            return {"folder": None}, {}
        os.utime(folder)
        return {"folder": str(folder)}, {}

    def receive(self, name: str, arrays: dict[str, Any]) -> Message:
        """Append to a file of the model that is being sent."""
        path = self._home / "incoming" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(arrays["bytes"])
        return {}, {}

    def commit(self, digest: str, hashes: dict[str, str]) -> Message:
        """Keep the model that has arrived, in place of the one that was unused for longest."""
        for name, expected in hashes.items():
            with (self._home / "incoming" / name).open("rb") as file:
                found = hashlib.sha256()
                while chunk := file.read(1 << 24):
                    found.update(chunk)
            if found.hexdigest() != expected:
                raise OSError(f"{name} was damaged in transfer")
        _received_folder().mkdir(parents=True, exist_ok=True)
        draft = Path(
            shutil.move(self._home / "incoming", _received_folder() / f"{digest}.{os.getpid()}")
        )
        with contextlib.suppress(OSError):  # Another worker was first.
            draft.rename(_received_folder() / digest)
        shutil.rmtree(draft, ignore_errors=True)
        reply = self.find(digest)
        for old in sorted(_received_folder().iterdir(), key=os.path.getmtime)[:-_KEPT_MODELS]:
            shutil.rmtree(old, ignore_errors=True)
        return reply

    def known_keys(self, keys: list[str]) -> Message:
        """Tell which config keys this build of the runtime has: it ignores others in silence."""
        folder = Path(self._ort.__file__).parent / "capi"
        library = max(folder.glob("onnxruntime_pybind11_state*"), key=lambda f: f.stat().st_size)
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as m:
            return {"keys": [key for key in keys if m.find(key.encode() + b"\0") >= 0]}, {}

    def open(self, model: str, plan: dict[str, Any]) -> Message:
        """Load and compile a model."""
        self._session = None
        self._run = list  # It holds the last session, whose memory the next one may need.
        for path in filter(Path.is_file, self._home.iterdir()):
            path.unlink()
        start = time.perf_counter()
        self._session, self._plan = open_session(model, plan), plan
        self._load_seconds, self._first_run_seconds = time.perf_counter() - start, 0.0
        self._run = bind(self._session, plan)
        return {"seconds": self._load_seconds, "peak": _peak_memory()}, {}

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
        return {"peak": _peak_memory(), "seconds": min(seconds)}, outputs

    def keep(self, slot: int, runs: int, arrays: dict[str, Any] | None = None) -> Message:
        """Hold a feed for timing, and run it until its buffers are planned."""
        self._kept[slot] = _feed(arrays)
        return self.block(slot, runs) if runs else ({"seconds": []}, {})

    def block(self, slot: int, runs: int, warm_up: int = 0) -> Message:
        """Time each of several runs of a kept feed."""
        run, feed = self._run, self._kept[slot]
        seconds = [time_call(run, feed) for _ in range(warm_up + runs)]
        self._first_run_seconds = self._first_run_seconds or seconds[0]
        _wait_until_idle(self._plan)
        return {"seconds": seconds[warm_up:]}, {}

    def burst(self, slot: int, runs: int, warm_up: int, streams: int) -> Message:
        """Run a kept feed from several threads at once, and return the wall time a run."""

        def stream(count: int) -> None:
            run = bind(self._session, self._plan) if streams > 1 else self._run
            for _ in range(count):
                run(self._kept[slot])

        with ThreadPoolExecutor(streams) as pool:
            list(pool.map(stream, [warm_up] * streams))
            seconds = time_call(lambda: list(pool.map(stream, [runs] * streams)))
        _wait_until_idle(self._plan)
        return {"seconds": seconds / (runs * streams)}, {}

    def footprint(self) -> Message:
        """Give this process's peak memory, and the times to load and to the first result."""
        return {
            "memory": _peak_memory(),
            "startup": self._load_seconds + self._first_run_seconds,
            "compile": self._load_seconds,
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


def instruction_sets() -> list[str]:
    """Name the instruction sets as NumPy does, which finds them on every system."""
    core = getattr(np, "_core", None) or np.core
    found = [name for name, there in core._multiarray_umath.__cpu_features__.items() if there]
    return found + ["AVX_VNNI"] * ("avx_vnni" in processor())


def _received_folder() -> Path:
    """Say where models that a runner was sent are kept."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "autotune")
    return Path(os.environ.get("AUTOTUNE_CACHE_DIR") or cache, "received")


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


def _allowed_cpus() -> float:
    """Count the CPUs that this process may use, under its affinity and its container's quota."""
    allowed: list[float] = [os.cpu_count() or 1]
    if sys.platform == "linux":
        allowed.append(len(os.sched_getaffinity(0)))
        root = Path("/sys/fs/cgroup")
        for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # No quota is "max", or -1.
                quota, period = map(int, " ".join((root / n).read_text() for n in names).split())
                allowed += [quota / period] * (quota > 0)
    return min(allowed)


def _peak_memory() -> int:
    if sys.platform == "win32":
        # PROCESS_MEMORY_COUNTERS: two 32-bit fields, then sizes, of which the peak is first.
        counters = (ctypes.c_uint64 * 9)()
        this_process = ctypes.c_void_p(-1)
        ctypes.windll.psapi.GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        peak = counters[1]
    elif sys.platform == "linux":
        # getrusage would start from the parent's peak.
        peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(peak)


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


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Profilers and providers write into the working folder.
    os.chdir(tempfile.mkdtemp(prefix="autotune-"))
    serve(Worker(Path.cwd()).handle, Path.cwd())
