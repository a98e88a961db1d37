"""The per-processor cache of kernel profiles: one JSON file, locked and replaced whole."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from filelock import FileLock, Timeout
from pydantic import Field, TypeAdapter, ValidationError

from autotune.disk import cache_folder, when_released
from autotune.errors import InputError
from autotune.kernels.crossover import Crossover
from autotune.kernels.schema import ABI, MIN_SIZE, schema
from autotune.measure.replies import Runtime
from autotune.plugins.versions import plugin_versions
from autotune.spec import Value, explain
from autotune.targets.target import Target

FORMAT = 1
_LOCK_SECONDS = 30

Speedup = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class Host:
    """All that a kernel's speed depends on, apart from the kernel."""

    target: str
    processor: str
    threads: int
    runtime: str
    element_type: str = "float32"
    abi: int = ABI

    @classmethod
    def here(cls, target: Target, runtime: Runtime) -> Host:
        """Describe the machine of a target's worker processes."""
        options = ",".join(f"{k}={v}" for k, v in sorted(target.provider_options.items()))
        name = f"{target.name}({options})" if options else target.name
        hardware = runtime.processor + runtime.accelerator_text
        return cls(name, hardware, target.threads or runtime.cores, runtime.version)

    def __str__(self) -> str:
        return (
            f"{self.target} on {self.processor}, {self.threads} thread{'s' * (self.threads > 1)}, "
            f"{self.element_type}, onnxruntime {self.runtime}, tuning ABI {self.abi}"
        )


@dataclass(frozen=True)
class Profile:
    """What is known of one kernel on one host.

    `values` override the portable defaults, and `chosen` names those that the user set.
    `sites` holds speed-ups by case label and variant; 0 is a variant that was wrong or failed.
    """

    kernel: str
    host: Host
    values: dict[str, Value] = field(default_factory=dict)
    chosen: tuple[str, ...] = ()
    crossover: Crossover | None = None
    sites: dict[str, dict[str, Speedup]] = field(default_factory=dict)

    @property
    def active(self) -> dict[str, Value]:
        """Every parameter's value on this host."""
        return schema(self.kernel).defaults | self.values

    @property
    def source(self) -> Literal["default", "calibrated", "set"]:
        """Where its values come from; `set` if any is the user's."""
        return "set" if self.chosen else "calibrated" if self.values else "default"

    @property
    def calibrated(self) -> bool:
        """Whether its threshold is settled: it has one, or no measured size gave one."""
        sizes = self.crossover.rungs if self.crossover else ()
        if MIN_SIZE not in self.chosen and not all(r.speedup or r.refuted for r in sizes):
            return False
        return MIN_SIZE in self.values or bool(self.crossover and self.crossover.complete)

    def without_failures(self) -> Profile:
        """Drop the speed-ups of 0, which may stand for a crash, so that they are measured again."""
        sites = {label: {v: s for v, s in each.items() if s} for label, each in self.sites.items()}
        return replace(self, sites={label: each for label, each in sites.items() if each})

    def merged(self, update: Profile) -> Profile:
        """Update it with a partial profile."""
        sites = {k: self.sites.get(k, {}) | new for k, new in update.sites.items()}
        values = self.values | update.values
        chosen = (*(name for name in self.chosen if name not in update.values), *update.chosen)
        lost = update.crossover and update.crossover.complete and not update.crossover.threshold
        if lost and MIN_SIZE not in chosen:
            values.pop(MIN_SIZE, None)  # The portable default applies again.
        return replace(
            self,
            values=values,
            chosen=chosen,
            crossover=update.crossover or self.crossover,
            sites=self.sites | sites,
        )


@dataclass(frozen=True)
class Contents:
    """The usable profiles of a cache file, and what was wrong with the rest."""

    path: Path
    status: Literal["missing", "loaded", "damaged", "newer"]
    profiles: tuple[Profile, ...] = ()
    diagnostics: tuple[str, ...] = ()
    # The entries that were not understood: another release may need them.
    unread: tuple[Any, ...] = ()

    def profile(self, kernel: str, host: Host) -> Profile:
        """Return the profile that matches in full, or an empty one."""
        matches = (p for p in self.profiles if (p.kernel, p.host) == (kernel, host))
        return next(matches, Profile(kernel, host))

    def stale(self, host: Host) -> list[str]:
        """Explain profiles of this processor that another runtime version or ABI left behind."""
        others = {
            f"onnxruntime {p.host.runtime}, tuning ABI {p.host.abi}"
            for p in self.profiles
            if replace(p.host, runtime=host.runtime, abi=host.abi) == host
            and self.profile(p.kernel, host) == Profile(p.kernel, host)
        }
        return [
            f"{self.path} has stale profiles ({old}); they are not used." for old in sorted(others)
        ]


_PROFILE = TypeAdapter(Profile)


class Cache:
    """Reads and updates one cache file."""

    def __init__(self, path: Path | str | None = None) -> None:
        self.path = Path(path or cache_folder() / "kernels.json").expanduser().absolute()
        self._named = path is not None

    def read(self) -> Contents:
        """Read what can be used. A problem gives a diagnostic, never an error."""
        ignored = f"The kernel cache {self.path} is not used, so portable defaults apply"
        try:
            document = json.loads(when_released(lambda: self.path.read_text("utf-8-sig")))
            if document["version"] > FORMAT:
                why = f"{ignored}: it is from a newer autotune."
                return Contents(self.path, "newer", diagnostics=(why,))
            entries = [*document["profiles"]]
        except FileNotFoundError:
            return Contents(self.path, "missing")
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            why = f"{ignored}: it is damaged ({type(error).__name__}: {error})."
            return Contents(self.path, "damaged", diagnostics=(why,))
        profiles, diagnostics, unread = [], [], []
        for index, entry in enumerate(entries):
            try:
                profile = _PROFILE.validate_python(entry)
                if entry.get("plugins", {}) == _plugins(profile):
                    profiles.append(_validated(profile))
                else:  # It holds again once that version of its plugin is back.
                    unread.append(entry)
            except (ValidationError, InputError) as error:
                cause = explain(error) if isinstance(error, ValidationError) else error
                diagnostics.append(f"Profile {index} in {self.path} is not used: {cause}")
                unread.append(entry)
        return Contents(self.path, "loaded", tuple(profiles), tuple(diagnostics), tuple(unread))

    def update(self, updates: Sequence[Profile]) -> list[str]:
        """Merge partial profiles into the file, and say if a damaged one was set aside."""
        updates = [_validated(update) for update in updates]
        notes = []
        with self._locked():
            contents = self.read()
            if contents.status == "newer":
                raise InputError(f"{self.path} is from a newer autotune, so it is left as it is.")
            if contents.status == "damaged":
                kept = self.path.replace(self.path.with_name(f"{self.path.name}.damaged"))
                notes.append(f"The kernel cache was damaged. It is kept as {kept}.")
            profiles = {(p.kernel, p.host): p for p in contents.profiles}
            for update in updates:
                key = update.kernel, update.host
                profiles[key] = profiles.get(key, Profile(*key)).merged(update)
            entries = [*map(_entry, profiles.values()), *contents.unread]
            draft = self.path.with_name(f"{self.path.name}.new")
            with draft.open("w", encoding="utf-8") as file:
                json.dump({"version": FORMAT, "profiles": entries}, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            when_released(lambda: draft.replace(self.path))
        return notes

    def remove(self) -> bool:
        """Delete the file; tell whether there was one."""
        if not self.path.exists():
            return False
        with self._locked():
            self.path.unlink(missing_ok=True)
        return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            if self.path.is_dir():
                raise InputError(f"The kernel cache {self.path} is a folder, not a file.")
            if self._named and self.read().status == "damaged":
                raise InputError(f"{self.path} is not a kernel cache, so it is left as it is.")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path}.lock", timeout=_LOCK_SECONDS):
                yield
        except Timeout:
            raise InputError(
                f"Another process keeps the kernel cache {self.path} locked."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write the kernel cache {self.path}: {error.strerror}."
            ) from None


def _plugins(profile: Profile) -> dict[str, str]:
    target = profile.host.target.partition("(")[0]
    return plugin_versions(transform=[profile.kernel], target=[target])


def _entry(profile: Profile) -> dict[str, Any]:
    entry: dict[str, Any] = _PROFILE.dump_python(profile, mode="json")
    return entry | ({"plugins": plugins} if (plugins := _plugins(profile)) else {})


def _validated(profile: Profile) -> Profile:
    if profile.host.abi != ABI:
        return profile
    parse = schema(profile.kernel).parse
    return replace(profile, values=dict(parse(*item) for item in profile.values.items()))
