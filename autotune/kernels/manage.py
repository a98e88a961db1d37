"""Listing, calibrating and setting kernel parameters, and managing their cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from autotune.errors import InputError
from autotune.kernels.cache import Cache, Contents, Host, Profile
from autotune.kernels.crossover import Crossover
from autotune.kernels.host import host_of, kernel_processes
from autotune.kernels.ladders import measure_crossover
from autotune.kernels.schema import NATIVE_THREADS, THREADED, schema, schemas
from autotune.kernels.timer import DEFAULT_MEMORY_MB, KernelTimer
from autotune.native.compiler import has_compiler
from autotune.spec import Value, positive, seconds


@dataclass(frozen=True)
class KernelState:
    """A kernel's values on one host. `cached` is None unless a profile there has values."""

    kernel: str
    unit: str
    defaults: dict[str, Value]
    cached: dict[str, Value] | None
    active: dict[str, Value]
    source: Literal["default", "calibrated", "set"]
    crossover: Crossover | None
    timed_sites: int

    @classmethod
    def of(cls, profile: Profile) -> KernelState:
        """Describe a profile, which may be empty."""
        own = schema(profile.kernel)
        return cls(
            profile.kernel,
            own.unit,
            own.defaults,
            profile.values or None,
            profile.active,
            profile.source,
            profile.crossover,
            len(profile.sites),
        )


@dataclass(frozen=True)
class Listing:
    """The state of some kernels, and whether this call wrote to the cache."""

    host: Host
    cache: Path
    saved: bool
    kernels: tuple[KernelState, ...]
    diagnostics: tuple[str, ...]


@dataclass(frozen=True)
class CacheEntry:
    """A stored profile, and whether it matches this machine in full."""

    local: bool
    profile: Profile


@dataclass(frozen=True)
class CacheListing:
    """Every profile in a cache file, whatever host it is for."""

    path: Path
    status: str
    entries: tuple[CacheEntry, ...]
    diagnostics: tuple[str, ...]


def list_kernels(
    kernels: str | Sequence[str] = (),
    *,
    ep: str = "cpu",
    threads: int | None = None,
    cache: Path | str | None = None,
) -> Listing:
    """Give the default, cached and active values of the named kernels, or of all."""
    names = _names(kernels)
    return _listing(Cache(cache).read(), host_of(ep, threads), names)


def calibrate(
    kernels: str | Sequence[str] = (),
    *,
    ep: str = "cpu",
    threads: int | None = None,
    cache: Path | str | None = None,
    only_missing: bool = False,
    save: bool = True,
    time_limit: float | str = 20,
    memory_mb: int = DEFAULT_MEMORY_MB,
    progress: Callable[[str], None] | None = None,
) -> Listing:
    """Find the size from which each kernel wins, within a time limit for each."""
    names, limit = _names(kernels), seconds("time_limit", time_limit)
    store, notes, updates = Cache(cache), list[str](), []
    contents = store.read()
    memory = positive("memory_mb", memory_mb)
    with (
        kernel_processes(ep, threads) as (processes, host),
        KernelTimer(processes, host.threads, memory) as timer,
    ):
        for name in names:
            if only_missing and contents.profile(name, host).calibrated:
                notes.append(f"Skipped {name}: it has a profile already.")
            elif name in THREADED and host.threads == 1:
                notes.append(f"Skipped {name}: it needs more than one thread.")
            elif name == NATIVE_THREADS and not has_compiler():
                notes.append(f"Skipped {name}: it needs the extra `native`.")
            else:
                if progress:
                    progress(f"Calibrating {name}")
                timer.ready()
                with processes.clock.within(limit):
                    updates.append(measure_crossover(timer, name, host))
                if save:
                    notes += store.update(updates[-1:])
    fresh = [contents.profile(update.kernel, host).merged(update) for update in updates]
    listing = _listing(replace(contents, profiles=(*fresh, *contents.profiles)), host, names)
    diagnostics = (*listing.diagnostics, *notes)
    return replace(listing, saved=save and bool(updates), diagnostics=diagnostics)


def set_parameters(
    kernel: str,
    values: Mapping[str, Value],
    *,
    ep: str = "cpu",
    threads: int | None = None,
    cache: Path | str | None = None,
) -> Listing:
    """Store some of a kernel's parameters; the others keep their values. All or nothing."""
    own = schema(kernel)
    if not values:
        raise InputError(f"Give a value for one of {kernel}'s parameters: {', '.join(own.knobs)}.")
    parsed = dict(own.parse(name, value) for name, value in values.items())
    store, host = Cache(cache), host_of(ep, threads)
    notes = store.update([Profile(kernel, host, parsed, chosen=tuple(parsed))])
    listing = _listing(store.read(), host, [kernel])
    return replace(listing, saved=True, diagnostics=(*notes, *listing.diagnostics))


def cache_path() -> Path:
    """Return the default cache file, which `AUTOTUNE_CACHE_DIR` moves."""
    return Cache().path


def inspect_cache(
    *, ep: str = "cpu", threads: int | None = None, cache: Path | str | None = None
) -> CacheListing:
    """List every stored profile."""
    contents, host = Cache(cache).read(), host_of(ep, threads)
    entries = tuple(CacheEntry(profile.host == host, profile) for profile in contents.profiles)
    diagnostics = (*contents.diagnostics, *contents.stale(host))
    return CacheListing(contents.path, contents.status, entries, diagnostics)


def remove_cache(*, cache: Path | str | None = None) -> bool:
    """Delete the cache file, and tell whether there was one."""
    return Cache(cache).remove()


def _names(kernels: str | Sequence[str]) -> list[str]:
    given = [kernels] if isinstance(kernels, str) else kernels
    return [schema(name).name for name in dict.fromkeys(given or schemas())]


def _other_threads(contents: Contents, host: Host) -> list[str]:
    hosts = (profile.host for profile in contents.profiles)
    counts = {each.threads for each in hosts if replace(each, threads=host.threads) == host}
    return [f"There are also profiles for --threads {n}." for n in sorted(counts - {host.threads})]


def _listing(contents: Contents, host: Host, names: Sequence[str]) -> Listing:
    states = tuple(KernelState.of(contents.profile(name, host)) for name in names)
    diagnostics = (*contents.diagnostics, *contents.stale(host), *_other_threads(contents, host))
    return Listing(host, contents.path, False, states, diagnostics)
