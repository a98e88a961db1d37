"""The `[target]` table of a catalog: all that sets one provider apart. See docs/targets.md."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from autotune.documents import shipped
from autotune.errors import InputError, unknown_name
from autotune.plugins.discovery import installed
from autotune.spec import Value

AUTO = "auto"
# The target of a provider that only `--ep-library` makes known.
PLUGIN = "plugin"


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Probe(_Table):
    """Settings under which a session tells its placement sooner, but may not run."""

    options: dict[str, Value] = {}
    config: dict[str, Value] = {}


class Reasons(_Table):
    """Where a provider says why it left a node on the CPU.

    `log` is a regular expression with the group `node`, whose match in the INFO log is the
    reason. With `options`, it writes JSON into the worker's folder instead: `entries` is the key
    of the list, and `node` and `reason` are the keys of an entry.
    """

    log: str = ""
    options: dict[str, Value] = {}
    entries: str = ""
    node: str = ""
    reason: str = ""


class KeepOnCpu(_Table):
    """The provider option that keeps nodes on the CPU.

    By node, it takes their names, one a line. By operator, it takes a JSON file in which the
    table `key` maps each type to "cpu".
    """

    by: Literal["node", "operator"]
    option: str
    key: str = ""


class Cache(_Table):
    """The provider options that keep compiled work in a folder, and `options` that enable them.

    An `own` folder is for one model and plan, since providers overlook changes in weights and
    options. A `shared` one is for all.
    """

    own: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    options: dict[str, Value] = {}


class ContextOptions(_Table):
    """For a provider that stores a compiled model through options of its own.

    Its file is one partition, so it stands only for a model that is one. `{name}` is the file's
    name, and `{stem}` that without its suffix.
    """

    embedded: dict[str, str]
    external: dict[str, str]


class Advice(_Table):
    """What to try when a failure or its log matches a regular expression.

    Advice that `suggests_freezing` is left out for a user who already gave --freeze-shapes.
    """

    match: str
    say: str
    suggests_freezing: bool = False


class Profile(_Table):
    """A provider. docs/extending.md describes each field."""

    provider: str
    about: str
    install: str
    source: str
    tested: Literal["hardware", "emulator", "never"]
    aliases: tuple[str, ...] = ()
    plugin: str = ""
    # Whether some builds of the runtime hold the provider, which then needs no plugin.
    built_in: bool = False
    # Its library is onnxruntime_providers_STEM.
    library_stem: str = ""
    # Whether the runtime lists it even if the libraries that it needs are missing.
    may_not_start: bool = False
    behind: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    # Options that it accepts and ignores, each with what to do instead.
    ignored_options: dict[str, str] = {}
    switches_as_words: bool = False
    concurrent_runs: bool = True
    defaults: dict[str, Value] = {}
    # Options that the provider refuses beside one of the defaults, each with that default.
    replaces: dict[str, str] = {}
    session_options: dict[str, Value] = {}
    threads_option: str = ""
    one_thread_notice: str = ""
    document_option: str = ""
    document: dict[str, Any] = {}
    # Options that have no effect while the file runs a pass, each with the path of that pass.
    unread_beside: dict[str, str] = {}
    # Dotted paths that the document must have a value at, each with how to give one.
    requires: dict[str, str] = {}
    # The kinds of device that it runs on, each with the provider options that choose it.
    devices: dict[str, dict[str, Value]] = {}
    emulator: str = ""
    emulator_machines: tuple[str, ...] = ()
    emulator_environment: dict[str, str] = {}
    bind: str = ""
    capture_option: str = ""
    compiles: bool = False
    context: bool = False
    context_options: ContextOptions | None = None
    cache: Cache = Cache()
    float16: bool = False
    first: dict[str, Value] = {}
    probe: Probe | None = None
    reasons: Reasons = Reasons()
    keep_on_cpu: KeepOnCpu | None = None
    advice: tuple[Advice, ...] = ()

    def advise(self, evidence: Iterable[str], *, frozen: bool = False) -> list[str]:
        """Say what to try, given a failure and the lines that it rests on."""
        text = "\n".join(evidence)
        matching = (each for each in self.advice if re.search(each.match, text))
        return [each.say for each in matching if not (frozen and each.suggests_freezing)]


@cache
def target_catalogs() -> dict[str, dict[str, Any]]:
    """Read the catalog of every target, by name: ours, then those of plugins."""
    catalogs = {name: own for name, own in shipped("search_spaces").items() if "target" in own}
    for plugin in installed():
        for name, catalog in plugin.targets.items():
            with plugin.package.blamed(f"the [target] table of {name}"):
                Profile(**catalog.get("target", {}))
        catalogs |= plugin.targets
    return catalogs


@cache
def profiles() -> dict[str, Profile]:
    """Read every target, by name."""
    return {name: Profile(**catalog["target"]) for name, catalog in target_catalogs().items()}


def target_name(given: str) -> str:
    """Find a target by its own name or its provider's."""
    for name, profile in profiles().items():
        if given.lower() in (name, profile.provider.lower(), *profile.aliases):
            return name
    if is_several(given):
        raise InputError(
            f"--ep {given} stands for several targets. Only `tune` compares them, for one model "
            "and without --config."
        )
    raise unknown_name("target", given, profiles())


def is_several(given: str) -> bool:
    """Tell whether `--ep` asks for a choice among targets."""
    return given.lower() == AUTO or "," in given


def library_target(library: Path) -> str:
    """Find a provider's library in the catalogs by its file's name, or call it `PLUGIN`."""
    stems = {profile.library_stem: name for name, profile in profiles().items()}
    known = [stem for stem in stems if stem and f"_{stem}" in library.name.lower()]
    return stems[max(known, key=len)] if known else PLUGIN
