"""The session plan: everything about a session except the model, as plain JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from autotune.spec import Value

Place = Literal[
    "option",
    "config",
    "provider_option",
    "document",
    "serving",
    "disabled_optimizer",
    "cpu_node",
    "shape_profile",
]
# These are left out of the data while they are empty, since stored hashes cover it.
_OPTIONAL = ("behind", "provider_library", "device")


@dataclass(frozen=True)
class Setting:
    """One thing that a knob tells the runtime, and where.

    The key of a `document` is a dotted path into the provider's JSON file. That of a `cpu_node`
    is the node's name, and its value the node's operator. That of a `shape_profile` names three
    provider options, with `*` for min, opt and max, and its value has a line for each.
    """

    place: Place
    key: str
    value: Value = True


@dataclass(frozen=True)
class Plan:
    """What `open_session` in the worker reads, and what a bundle stores as session.json.

    `options` are attributes of SessionOptions, with a member of an enumeration given by name.
    `config` are session config entries. `serving` is for the caller: the `batch` of feeds in a
    call and the concurrent `streams` of calls that a throughput was measured with.
    `documents` are provider options that take the path of a JSON file, each with its contents.
    `plugin` is the module that holds the provider, and `bind` the device of bound buffers,
    which a captured graph needs to be `fixed_buffers`. `behind` are providers that take what the
    first one leaves. `provider_library` is the path of `--ep-library`, and `device` the kind of
    device that a plugin provider is to use.
    """

    provider: str
    provider_options: dict[str, str] = field(default_factory=dict)
    options: dict[str, Value] = field(default_factory=dict)
    config: dict[str, str] = field(default_factory=dict)
    serving: dict[str, Value] = field(default_factory=dict)
    documents: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    plugin: str = ""
    bind: str = ""
    fixed_buffers: bool = False
    version: Literal[1] = 1
    behind: tuple[str, ...] = ()
    provider_library: str = ""
    device: str = ""

    @property
    def batch(self) -> int:
        """How many feeds go into one call."""
        return int(self.serving.get("batch", 1))

    def data(self) -> dict[str, Any]:
        """Return the plan as JSON data."""
        return {key: v for key, v in asdict(self).items() if v or key not in _OPTIONAL}
