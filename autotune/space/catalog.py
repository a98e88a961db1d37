"""Reading knob catalogs: those that ship, those of plugins, and the user's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from autotune.documents import read_toml, shipped
from autotune.errors import InputError, unknown_name
from autotune.plugins.discovery import Installed, installed
from autotune.space.evidence import check_need
from autotune.space.from_plugins import check_knobs
from autotune.space.knob import CATALOG_KEYS, Knob
from autotune.space.sites import KernelParameters
from autotune.spec import explain
from autotune.targets.profile import target_catalogs
from autotune.targets.target import Target

# In the order in which a gain is likeliest, which is the order in which knobs are tried.
GROUPS = ("placement", "kernels", "fusion", "quantization", "flags")


@dataclass(frozen=True)
class Catalog:
    """Every knob known for a target, and the catalogs among them that are searched."""

    knobs: tuple[Knob, ...]
    searched: frozenset[str]


def read_catalog(target: str, space: Sequence[str] = ()) -> Catalog:
    """Resolve `--space`: names narrow the search, and files add to it."""
    files = [Path(item) for item in space if item.lower().endswith(".toml")]
    names = [
        name.strip().lower()
        for item in space
        if not item.lower().endswith(".toml")
        for name in item.split(",")
    ]
    known = [*GROUPS, *(plugin.name for plugin in installed())]
    for name in names:
        if name not in known:
            raise unknown_name("space", name, known)
    groups = [g for g in GROUPS if g != "placement" or Target.named(target, {}, None).offloads]
    shared = [knob for group in groups for knob in _knobs(group_catalog(group), group, group)]
    # A plugin's knobs come first: someone installed it because they gain.
    knobs = [knob for plugin in installed() for knob in _plugin_knobs(plugin, shared)] + shared
    knobs += _knobs(target_catalogs()[target], "flags", target)
    for file in files:
        own = _knobs(read_toml(file), file.name, str(file))
        if not own:
            raise InputError(f"{file} has no [[knob]] table, so it adds nothing to search.")
        knobs += own
    # A user's knob replaces the shipped one of the same name.
    by_name = {knob.name: knob for knob in knobs}
    _check_unless([*by_name.values()])
    searched = frozenset([*(names or known), *(file.name for file in files)])
    return Catalog(tuple(by_name.values()), searched)


def group_catalog(group: str) -> dict[str, Any]:
    """Join the files of a shipped group, such as `fusion.toml` and `fusion-padding.toml`."""
    documents = sorted(shipped("search_spaces").items())
    own = (document for name, document in documents if name.partition("-")[0] == group)
    return {"knob": [knob for document in own for knob in document["knob"]]}


def _plugin_knobs(plugin: Installed, shared: Sequence[Knob]) -> list[Knob]:
    with plugin.package.blamed("its knobs"):
        knobs = _knobs(plugin.catalog, plugin.name, plugin.name)
        check_knobs(plugin, knobs)
        _check_unless(knobs, shared)
        for name, catalog in plugin.targets.items():
            _check_unless(_knobs(catalog, "flags", name), [*shared, *knobs])
    return knobs


def _check_unless(knobs: Sequence[Knob], others: Sequence[Knob] = ()) -> None:
    names = [knob.name for knob in (*knobs, *others)]
    for knob in knobs:
        for name in knob.unless:
            if name not in names:
                raise unknown_name(f"knob in 'unless' of {knob.name}", name, names)


def _knobs(document: Mapping[str, Any], catalog: str, where: str) -> list[Knob]:
    entries = document.get("knob", [])
    try:
        for key in document.keys() - {"knob", "target"}:
            raise unknown_name("table", key, ["knob"])
        if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise InputError("Write each knob as a [[knob]] table.")
        return [_knob(entry, catalog) for entry in entries]
    except InputError as error:
        raise InputError(f"In the catalog {where}: {error}") from None


def _knob(entry: Mapping[str, Any], catalog: str) -> Knob:
    for key in entry.keys() - CATALOG_KEYS:
        raise unknown_name("knob field", key, CATALOG_KEYS)
    try:
        knob = Knob.model_validate({**entry, "catalog": catalog})
    except ValidationError as error:
        raise InputError(f"knob '{entry.get('name', '?')}': {explain(error)}") from None
    for need in knob.needs:
        check_need(need)
    if knob.kernel and knob.parameter not in ("", *(known := KernelParameters.model_fields)):
        raise unknown_name(f"kernel parameter of the knob {knob.name},", knob.parameter, known)
    return knob
