"""What this machine is, as far as timings and builds depend on it."""

from __future__ import annotations

import functools
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

PACKAGE = "onnx-autotune"
_TOOLS = (PACKAGE, "onnx", "onnx-ir", "onnxscript", "numpy")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cores() -> int:
    """Count the physical cores, which is the runtime's default number of threads."""
    return psutil.cpu_count(logical=False) or psutil.cpu_count() or 1


@functools.cache
def memory() -> int:
    """Give the bytes of memory that the machine has, or its container if that has fewer."""
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return int(min(limits))


@functools.cache
def name() -> str:
    """Give a name that two processes share only if each can see the other's process id."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{platform.node()} {boot} {os.readlink('/proc/self/ns/pid')}"  # noqa: PTH115
    return platform.node()


def tools() -> dict[str, str]:
    """Give the version of everything in this Python that shapes a built model."""
    return {name: metadata.version(name) for name in _TOOLS}
