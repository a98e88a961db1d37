"""The `[target]` table of a catalog: all that sets one provider apart. See docs/targets.md."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from autotune.documents import shipped
from autotune.errors import unknown_name
from autotune.plugins.discovery import installed
from autotune.spec import Value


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
    plugin: str = ""
    options: tuple[str, ...] = ()
    defaults: dict[str, Value] = {}
    # Options that the provider refuses beside one of the defaults, each with that default.
    replaces: dict[str, str] = {}
    session_options: dict[str, Value] = {}
    threads_option: str = ""
    document_option: str = ""
    document: dict[str, Any] = {}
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
        if given.lower() in (name, profile.provider.lower()):
            return name
    raise unknown_name("target", given, profiles())
