"""Compiling a model's library with the C compiler of the ziglang wheel.

The kernels are the same for every model, so their object file is cached. A schedule is an attribute
of its node, so one library serves all of a model's schedules.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import shutil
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
_HASH_BYTES = 32
_FLAGS = (
    *("-O2", "-g0", "-fPIC", "-ffreestanding", "-fvisibility=hidden", "-fno-stack-protector"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-sanitize=undefined"),
    *("-ffunction-sections", "-fdata-sections"),
    *("-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"),
)


class CompileError(Exception):
    """The compiler failed."""


def has_compiler() -> bool:
    """Tell whether the extra `native` is installed."""
    return importlib.util.find_spec(COMPILER) is not None


def compiler_version() -> str:
    """Give the version of the compiler, or say how to install it."""
    if not has_compiler():
        raise InputError(
            'Native kernels need a compiler. Install it with `pip install "onnx-autotune[native]"`.'
        )
    return metadata.version(COMPILER)


@functools.cache
def sources_digest() -> str:
    """Hash the kernels' source, whatever its line endings."""
    texts = (path.read_text("utf-8") for path in sorted(SOURCES.glob("*.[ch]")))
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def native_tools() -> dict[str, str]:
    """Give the versions of what shapes a library: the compiler, and the kernels' source."""
    return {COMPILER: compiler_version(), "native kernels": sources_digest()[:12]}


def write_library(source: str, machine: Machine, folder: Path) -> Path:
    """Put a library and its generated source into a folder, and give the library's path.

    It is named by its hash, since a process takes two libraries of one name to be the same.
    """
    data = compile_library(source, machine)
    path = folder / f"autotune_{hashlib.sha256(data).hexdigest()[:12]}{SYSTEMS[machine.system][1]}"
    if not path.exists():
        write_whole(path, data)
    write_whole(path.with_suffix(".c"), source.encode())
    return path


@functools.lru_cache(maxsize=16)
def compile_library(source: str, machine: Machine) -> bytes:
    """Build the library of a model's generated source."""
    with tempfile.TemporaryDirectory() as name:
        folder, library = Path(name), f"autotune{SYSTEMS[machine.system][1]}"
        copy_sources(folder)
        (folder / MODEL_SOURCE).write_text(source, "utf-8")
        kernels, *others = build_commands(machine, library)
        _run_cached(folder, kernels)
        for command in others:
            run_compiler(folder, *command)
        data = (folder / library).read_bytes()
    return _without_timestamp(data) if machine.system == "win32" else data


def _without_timestamp(dll: bytes) -> bytes:
    """Zero the time of linking in a DLL's header, since a replay has to give the same bytes."""
    start = int.from_bytes(dll[0x3C:0x40], "little") + 8
    return dll[:start] + bytes(4) + dll[start + 4 :]


def compile_shared(machine: Machine) -> None:
    """Put the kernels into the cache. This raises `CompileError` if the compiler does not work."""
    with tempfile.TemporaryDirectory() as name:
        copy_sources(Path(name))
        _run_cached(Path(name), build_commands(machine, "")[0])


def _run_cached(folder: Path, command: Sequence[str]) -> None:
    """Compile the kernels, or take them from the cache, where they follow their own hash."""
    key = hashlib.sha256(repr([compiler_version(), sources_digest(), command]).encode())
    cached, result = cache_folder() / "native" / f"{key.hexdigest()[:32]}.o", folder / command[-1]
    with suppress(OSError):
        stored = cached.read_bytes()
        if hashlib.sha256(stored[_HASH_BYTES:]).digest() == stored[:_HASH_BYTES]:
            result.write_bytes(stored[_HASH_BYTES:])
            return
    run_compiler(folder, *command)
    with suppress(OSError):
        write_whole(cached, hashlib.sha256(result.read_bytes()).digest() + result.read_bytes())


def flags(machine: Machine) -> list[str]:
    """Give the compiler's options for the kernels and the generated source."""
    isa = machine.isa
    sizes = f"-DLANES={isa.lanes}", f"-DREGISTERS={isa.registers}"
    return [*_target(machine), f"-mcpu={isa.cpu}", *sizes, *_FLAGS]


def entry_flags(machine: Machine) -> list[str]:
    """Give the options for the one file that runs on every processor of the architecture."""
    wide, dot = machine.isa.lanes == 16, machine.instructions.endswith(("vnni", "dot"))
    needs = f"-DNEEDS_AVX512={wide:d}", f"-DNEEDS_DOT={dot:d}"
    return [*_target(machine), "-mcpu=baseline", *needs, *_FLAGS]


def build_commands(machine: Machine, library: str) -> list[list[str]]:
    """Give the arguments of `zig cc` that build a library in a folder with all of its source."""
    compiling = [(flags, "kernels"), (flags, "model"), (entry_flags, "entry")]
    commands = [[*own(machine), "-c", f"{name}.c", "-o", f"{name}.o"] for own, name in compiling]
    objects = (f"{name}.o" for _, name in compiling)
    linking = "-shared", "-nostdlib", "-s", "-Wl,--gc-sections"
    return [*commands, [*_target(machine), *linking, *objects, "-o", library]]


def copy_sources(folder: Path) -> None:
    """Copy the source that is the same for every model."""
    for path in SOURCES.glob("*.[ch]"):
        shutil.copyfile(path, folder / path.name)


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
