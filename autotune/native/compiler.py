"""Compiling a model's library with the C compiler of the ziglang wheel.

The kernels are the same for every model, so their object file is cached. A schedule is an attribute
of its node, so one library serves all of a model's schedules.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from autotune.disk import cache_folder, write_whole
from autotune.errors import InputError
from autotune.native.machine import SYSTEMS, Machine

COMPILER = "ziglang"
SOURCES = Path(__file__).parent / "c"
MODEL_SOURCE = "model.c"
_FLAGS = (
    *("-O2", "-g0", "-fPIC", "-ffreestanding", "-fvisibility=hidden", "-fno-stack-protector"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-sanitize=undefined"),
    *("-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"),
)


class CompileError(Exception):
    """The compiler failed."""


def compiler_version() -> str:
    """Give the version of the compiler, or say how to install it."""
    if importlib.util.find_spec(COMPILER) is None:
        raise InputError(
            'Native kernels need a compiler. Install it with `pip install "onnx-autotune[native]"`.'
        )
    return metadata.version(COMPILER)


@functools.cache
def sources_digest() -> str:
    """Hash the kernels' source, whatever its line endings."""
    texts = (path.read_text("utf-8") for path in sorted(SOURCES.glob("*.[ch]")))
    return hashlib.sha256("".join(texts).encode()).hexdigest()


@functools.lru_cache(maxsize=16)
def compile_library(source: str, machine: Machine) -> bytes:
    """Build the library of a model's generated source."""
    with tempfile.TemporaryDirectory() as name:
        folder, library = Path(name), f"autotune{SYSTEMS[machine.system][1]}"
        (folder / "kernels.o").write_bytes(kernels_object(machine))
        (folder / MODEL_SOURCE).write_text(source, "utf-8")
        run_compiler(folder, *flags(machine), "-c", MODEL_SOURCE, "-o", "model.o")
        run_compiler(folder, *entry_flags(machine), "-c", SOURCES / "entry.c", "-o", "entry.o")
        objects = "kernels.o", "model.o", "entry.o"
        run_compiler(folder, *_target(machine), "-shared", "-nostdlib", "-s", *objects, "-o", library)
        return (folder / library).read_bytes()


def kernels_object(machine: Machine) -> bytes:
    """Compile the kernels, or take them from the cache."""
    options = [flag for flag in flags(machine) if not flag.startswith("-I")]
    key = hashlib.sha256(repr([compiler_version(), sources_digest(), options]).encode())
    cached = cache_folder() / "native" / f"{key.hexdigest()[:32]}.o"
    with suppress(OSError):
        stored = cached.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    with tempfile.TemporaryDirectory() as name:
        run_compiler(Path(name), *flags(machine), "-c", SOURCES / "kernels.c", "-o", "kernels.o")
        compiled = Path(name, "kernels.o").read_bytes()
    with suppress(OSError):
        write_whole(cached, hashlib.sha256(compiled).digest() + compiled)
    return compiled


def flags(machine: Machine) -> list[str]:
    """Give the compiler's options for the kernels and the generated source."""
    isa = machine.isa
    sizes = f"-DLANES={isa.lanes}", f"-DREGISTERS={isa.registers}"
    return [*_target(machine), f"-mcpu={isa.cpu}", *sizes, *_FLAGS, f"-I{SOURCES}"]


def entry_flags(machine: Machine) -> list[str]:
    """Give the options for the one file that runs on every processor of the architecture."""
    wide, dot = machine.isa.lanes == 16, machine.instructions.endswith(("vnni", "dot"))
    needs = f"-DNEEDS_AVX512={wide:d}", f"-DNEEDS_DOT={dot:d}"
    return [*_target(machine), "-mcpu=baseline", *needs, *_FLAGS]


def run_compiler(folder: Path, *arguments: str | Path) -> None:
    """Run `zig cc` in a folder, which also holds all that it caches."""
    compiler_version()
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder / "cache"))
    command = [sys.executable, "-P", "-m", COMPILER, "cc", *arguments]
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | caches,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if done.returncode:
        raise CompileError(f"the C compiler failed: {done.stderr.strip()[:1000]}")


def _target(machine: Machine) -> Sequence[str]:
    return "-target", f"{machine.isa.architecture}-{SYSTEMS[machine.system][0]}"
