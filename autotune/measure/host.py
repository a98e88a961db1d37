"""What a worker finds out about the machine and the Python that it runs in."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

# Virtual machines hide the model name, so these tell two generations apart.
_FEATURES = ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm", "sve")
# The classes of Windows' drivers for displays and for compute accelerators.
_DRIVER_CLASSES = ("4d36e968-e325-11ce-bfc1-08002be10318", "f01a9d53-3ff6-48d2-9f97-c8a7004be10c")
_TOOL_SECONDS = 20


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


def instruction_sets() -> list[str]:
    """Name the instruction sets as NumPy does, which finds them on every system."""
    core = getattr(np, "_core", None) or np.core
    found = [name for name, there in core._multiarray_umath.__cpu_features__.items() if there]
    return found + ["AVX_VNNI"] * ("avx_vnni" in processor())


def cores() -> int:
    """Count the physical cores where Linux tells them, and else the logical ones."""
    siblings = Path("/sys/devices/system/cpu").glob("cpu*/topology/thread_siblings_list")
    return len({path.read_text() for path in siblings}) or os.cpu_count() or 1


def allowed_cpus() -> float:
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


def peak_memory() -> int:
    """Give the most bytes of host memory that this process has held."""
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


def accelerators() -> list[str]:
    """Name each GPU and NPU with its driver."""
    found = [f"{name}, driver {driver}" for name, driver in _nvidia_smi("gpu=name,driver_version")]
    found += _windows_drivers() + _linux_drivers(skip="nvidia" if found else "")
    return sorted(set(found))


def device_memory() -> int:
    """Give the bytes that this process holds on NVIDIA's GPUs, where the driver tells that."""
    rows = _nvidia_smi("compute-apps=pid,used_memory")
    return sum(int(mib) << 20 for pid, mib in rows if pid == str(os.getpid()) and mib.isdecimal())


def runtime_conflict() -> str:
    """Say how to repair an environment in which several distributions wrote `onnxruntime`."""
    names = sorted(
        {
            record.parent.name.partition("-")[0].replace("_", "-")
            for folder in sys.path
            for record in Path(folder).glob("onnxruntime*.dist-info/RECORD")
            if b"\nonnxruntime/__init__.py," in b"\n" + record.read_bytes()
        }
    )
    if len(names) < 2:
        return ""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    pip = [sys.executable, "-m", "pip"]
    return (
        f"{' and '.join(names)} are installed in one environment, and overwrite each other's "
        f"files. To repair it, run `{join([*pip, 'uninstall', '-y', *names])}` and then "
        f"`{join([*pip, 'install', names[-1]])}`. Keep autotune in an environment of its own, "
        "and give it this Python with --runner."
    )


def _nvidia_smi(query: str) -> list[list[str]]:
    """Ask for two columns. A machine without NVIDIA's driver has no rows."""
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader,nounits"]
    try:
        text = subprocess.check_output(command, text=True, errors="replace", timeout=_TOOL_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.rsplit(", ", 1) for line in text.splitlines() if ", " in line]


def _windows_drivers() -> list[str]:
    found: list[str] = []
    if sys.platform == "win32":
        import winreg

        for path in (
            rf"SYSTEM\CurrentControlSet\Control\Class\{{{kind}}}\{index:04}"
            for kind in _DRIVER_CLASSES
            for index in range(16)
        ):
            with (
                contextlib.suppress(OSError),
                winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key,
            ):
                name, version = (
                    winreg.QueryValueEx(key, f"Driver{part}")[0] for part in ("Desc", "Version")
                )
                # Microsoft's own are software adapters, which come and go with remote sessions.
                found += [f"{name}, driver {version}"] * (not name.startswith("Microsoft"))
    return found


def _linux_drivers(skip: str) -> list[str]:
    found, classes = [], Path("/sys/class")
    for device in (*classes.glob("drm/renderD*/device"), *classes.glob("accel/accel*/device")):
        with contextlib.suppress(OSError):
            ids = ":".join((device / name).read_text().strip()[2:] for name in ("vendor", "device"))
            driver, own = (device / "driver").resolve().name, device / "driver/module/version"
            version = own.read_text().strip() if own.is_file() else platform.release()
            found += [f"PCI {ids}, driver {driver} {version}"] * (driver != skip)
    return found
