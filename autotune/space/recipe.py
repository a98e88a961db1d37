"""A recipe: all that is needed, beside the model, to rebuild a candidate."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from autotune.model.calibration import CENTERING, CHANNELS
from autotune.native.settings import MARGIN, NATIVE
from autotune.space.arguments import FREEZE as FREEZE
from autotune.space.arguments import Arguments, to_stored
from autotune.space.precision import QUANTIZE
from autotune.spec import Value
from autotune.targets.plan import Setting

# Among a recipe's transforms: the nodes up to which the graph stays as it is.
KEEP = "keep_up_to"
_SAMPLES, _CENTERING_SAMPLES = 16, 4


@dataclass(frozen=True)
class SiteChoice:
    """The kernel that replaces one node, and the input shape that it was chosen for."""

    kernel: str
    variant: str
    input_shape: tuple[int, ...]


@dataclass(frozen=True)
class Recipe:
    """The knobs that differ from their defaults, and what they came to for this model.

    The other fields follow from `knobs`. They are stored so that a rebuild needs neither the
    catalogs nor any measurement.
    """

    knobs: dict[str, Value] = field(default_factory=dict)
    transforms: Arguments = field(default_factory=dict)
    sites: dict[str, SiteChoice] = field(default_factory=dict)
    session: tuple[Setting, ...] = ()
    lossy: bool = False
    # The nodes that quantization must leave, each with the reason.
    float_nodes: dict[str, str] = field(default_factory=dict)
    version: Literal[1] = 1

    @property
    def changes_graph(self) -> bool:
        """Whether it needs a build, or runs the original file."""
        return bool(self.transforms or self.sites)

    @property
    def rounds(self) -> bool:
        """Whether it is lossy, or its native layers may round."""
        return self.lossy or MARGIN in self.knobs

    @property
    def bounds_shapes(self) -> bool:
        """Whether its session takes only sizes within those of the feeds."""
        return any(setting.place == "shape_profile" for setting in self.session)

    @property
    def graph_key(self) -> str:
        """Equal for recipes that ask for the same graph."""
        return digest([to_stored(self.transforms), self.choices, sorted(self.float_nodes)])

    @property
    def choices(self) -> dict[str, tuple[str, str, tuple[int, ...]]]:
        """The kernel of each site, as the pipeline takes it."""
        return {name: (c.kernel, c.variant, c.input_shape) for name, c in self.sites.items()}

    @property
    def centered(self) -> bool:
        """Whether its native layers are fitted to the channels of the calibration feeds."""
        return bool(self.transforms.get(NATIVE, {}).get("centered"))

    @property
    def input_bounds(self) -> dict[str, float]:
        """The magnitudes of inputs up to which its native layers round."""
        return dict(self.transforms.get(NATIVE, {}).get("bounds", {}))

    @property
    def calibration(self) -> tuple[str, int] | None:
        """The method and the number of feeds that its ranges come from, if it needs any."""
        own = (CENTERING, _CENTERING_SAMPLES) if self.centered else None
        return self.quantizer_calibration or own

    @property
    def quantizer_calibration(self) -> tuple[str, int] | None:
        """The same, for its quantization alone."""
        own = self.transforms.get(QUANTIZE, {})
        mode, samples = str(own.get("mode")), int(own.get("samples", _SAMPLES))
        if mode.startswith("static"):
            return str(own.get("calibration", "minmax")), samples
        uses = {"dynamic": ("smoothing", "outliers", "steering"), "weight_only": ("steering",)}
        fitted = any(own.get(name, True) for name in uses.get(mode, ()))
        return (CHANNELS, samples) if fitted else None

    @property
    def calibration_key(self) -> str:
        """Equal for recipes that calibrate the same float graph in the same way."""
        exact = {name: own for name, own in self.transforms.items() if name != QUANTIZE}
        if NATIVE in exact:  # Its schedules come after calibration.
            exact[NATIVE] = {"centered": True} if self.centered else {}
        return digest([to_stored(exact), self.choices, self.calibration])

    @cached_property
    def key(self) -> str:
        """Equal for recipes that ask for the same graph and session."""
        return digest([self.graph_key, sorted(repr(setting) for setting in self.session)])

    def against(self, other: Recipe) -> str:
        """List the knobs that this adds to another recipe, and those that it lacks."""
        added = [f"+{_word(n, v)}" for n, v in self.knobs.items() if other.knobs.get(n) != v]
        dropped = [f"-{name}" for name in other.knobs if name not in self.knobs]
        return " ".join(added + dropped) or "other sites"

    def __str__(self) -> str:
        return ", ".join(_word(*knob) for knob in self.knobs.items()) or "defaults"


def _word(name: str, value: Value) -> str:
    return name if value is True else f"{name}={show(value)}"


def show(value: Value) -> str:
    """Write a value as `--set` and TOML take it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def digest(data: object) -> str:
    """Hash JSON data."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]
