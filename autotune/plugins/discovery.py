"""Finding the installed plugins, and refusing broken ones before anything runs."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any, TypeVar

from pydantic import ValidationError

from autotune.documents import read_toml, shipped
from autotune.errors import InputError
from autotune.plugins.parts import Kernel, Objective, Part, Plugin, Rewrite, Sampler, Target
from autotune.spec import explain

P = TypeVar("P", bound=Part)

GROUP = "autotune.plugins"
# Those of Optuna's samplers that are stable and need no further package.
OPTUNA_SAMPLERS = {"tpe": "TPESampler", "random": "RandomSampler", "nsgaii": "NSGAIISampler"}
# Rewrites and kernels share their names, since a build reports its changes by name.
_KINDS = {
    Rewrite: "transform",
    Kernel: "transform",
    Target: "target",
    Objective: "objective",
    Sampler: "sampler",
}
# A trial's origin is one of these, or the name of the sampler that proposed it.
_ORIGINS = ("queued", "step", "group", "sweep", "given")


@dataclass(frozen=True)
class Package:
    """The distribution that a plugin comes from."""

    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def broken(self, why: str) -> InputError:
        """Describe a fault of the plugin's own."""
        return InputError(
            f"The plugin {self} is broken: {why.rstrip('.')}. "
            f"Fix it, or remove it with: pip uninstall {self.name}"
        )

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Name the plugin in any error of its code or its files."""
        try:
            # What it prints must not end up in the output of --json.
            with redirect_stdout(sys.stderr):
                yield
        except (Exception, SystemExit) as error:
            raise self.broken(f"{what}: {describe(error)}") from error


@dataclass(frozen=True)
class Installed:
    """A plugin under its entry point's name, with its catalog and those of its targets."""

    name: str
    package: Package
    parts: tuple[Part, ...]
    catalog: dict[str, Any]
    targets: dict[str, dict[str, Any]]

    @property
    def names(self) -> list[tuple[str, str]]:
        """The kind and the name of everything that it adds."""
        knobs = [("knob", name) for name in _values(self.catalog, "name")]
        return [("space", self.name), *((_KINDS[type(p)], p.name) for p in self.parts), *knobs]


def describe(error: BaseException) -> str:
    """Put an error of a plugin's code into words."""
    if isinstance(error, ValidationError):
        return f"{error.title}: {explain(error)}"
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


@cache
def installed() -> tuple[Installed, ...]:
    """Load every plugin, in the order of their names, so that builds are the same everywhere."""
    entries = sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name)
    plugins = tuple(map(_load, entries))
    taken = dict.fromkeys(_our_names(), "autotune") if plugins else {}
    for plugin in plugins:
        for kind, name in plugin.names:
            if owner := taken.get((kind, name)):
                raise plugin.package.broken(f"{owner} already has the {kind} name '{name}'")
            taken[kind, name] = f"the plugin {plugin.package}"
    return plugins


def parts(kind: type[P]) -> dict[str, tuple[P, Package]]:
    """Give the installed parts of one kind, by name."""
    found = ((part, plugin.package) for plugin in installed() for part in plugin.parts)
    return {part.name: (part, package) for part, package in found if isinstance(part, kind)}


def _load(entry: metadata.EntryPoint) -> Installed:
    assert entry.dist is not None
    package = Package(entry.dist.name, entry.dist.version)
    with package.blamed(f"loading {entry.value}"):
        plugin = entry.load()
        if not isinstance(plugin, Plugin):
            raise InputError(f"it is a {type(plugin).__name__}, not an autotune.plugins.Plugin")
        catalog = read_toml(plugin.knobs) if plugin.knobs else {}
        targets = {p.name: read_toml(p.catalog) for p in plugin.parts if isinstance(p, Target)}
    return Installed(entry.name.lower(), package, plugin.parts, catalog, targets)


def _our_names() -> Iterator[tuple[str, str]]:
    for name, catalog in shipped("search_spaces").items():
        yield from (("space", name), ("target", name))
        yield from (("knob", knob) for knob in _values(catalog, "name"))
        for action in ("transform", "kernel"):
            yield from (("transform", each) for each in _values(catalog, action))
    yield "transform", "keep_up_to"
    yield from (("objective", name) for name in shipped("objectives"))
    yield from (("sampler", name) for name in (*OPTUNA_SAMPLERS, *_ORIGINS))


def _values(catalog: Mapping[str, Any], key: str) -> list[str]:
    """Read one field of every knob. What is malformed is refused when the catalog is read."""
    entries = catalog.get("knob")
    tables = [e for e in entries if isinstance(e, dict)] if isinstance(entries, list) else []
    return [str(table[key]) for table in tables if key in table]
