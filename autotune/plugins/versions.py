"""Which plugins a result rests on, as entries of its toolchain: `{"plugin PACKAGE": VERSION}`.

Only the plugins that took part are entered, so installing or removing another changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from autotune.errors import InputError
from autotune.plugins.discovery import installed

_PREFIX = "plugin "


def plugin_versions(**used: Iterable[str | None]) -> dict[str, str]:
    """Give the plugins that own some names, by kind: `target=["npu"], transform=[...]`."""
    names = {(kind, name) for kind, listed in used.items() for name in listed}
    packages = (plugin.package for plugin in installed() if names.intersection(plugin.names))
    return {f"{_PREFIX}{package.name}": package.version for package in packages}


def installed_versions(recorded: Mapping[str, str]) -> dict[str, str]:
    """Give today's versions of the plugins in a toolchain, without those that are missing."""
    wanted = [key for key in recorded if key.startswith(_PREFIX)]
    packages = [plugin.package for plugin in installed()] if wanted else []
    here = {f"{_PREFIX}{package.name}": package.version for package in packages}
    return {key: here[key] for key in wanted if key in here}


def without_plugins(toolchain: Mapping[str, str]) -> dict[str, str]:
    """Give the rest of a toolchain."""
    return {key: version for key, version in toolchain.items() if not key.startswith(_PREFIX)}


def require_plugins(recorded: Mapping[str, str], user: str) -> dict[str, str]:
    """Give today's versions of the plugins in a toolchain, or say how to install them."""
    here = installed_versions(recorded)
    for key, version in recorded.items():
        if key.startswith(_PREFIX) and key not in here:
            raise InputError(
                f"{user} needs the {key} {version}, which is not installed. "
                f"If you trust it, install it with: pip install {key[len(_PREFIX) :]}=={version}"
            )
    return here
