"""What a quantization is asked to do, and what it did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

from autotune.transforms.base import Outcome, Settings


@dataclass(frozen=True)
class Scheme:
    """The values of the `quantize` knobs, by parameter. The catalog describes each."""

    mode: str = "dynamic"
    operators: str = "matmul+conv"
    embeddings: bool = False
    min_size: int = 1024
    weight_type: str = "int8"
    activation_type: str = "uint8"
    per_channel: bool = True
    per_row: bool = True
    symmetric: bool = False
    weight_symmetric: str = "auto"
    float_bias: bool = False
    reduce_range: str = "pairs"
    smoothing: int = 50
    outliers: int = 16
    steering: int = 32
    rotation: int = 0
    doubled: bool = False
    pointwise: bool = False
    bits: int = 8
    block_size: int = 32
    accuracy_level: int = 0
    # Not knobs: every study asks for them, and recipes stored without them keep their bytes.
    store_once: bool = False
    tied: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Scheme:
        """Take the parameters that shape the graph; the others are for calibration and ranking."""
        return cls(**{f.name: settings[f.name] for f in fields(cls) if f.name in settings})

    def unpaired(self) -> Scheme:
        """Give up a whole bit where the kernel's order of adding weights is not known."""
        return replace(self, reduce_range="true") if self.reduce_range == "pairs" else self

    @property
    def symmetric_weights(self) -> bool:
        """Whether the weights' range is centred on zero, as that of signed ones is by default."""
        if self.weight_symmetric != "auto":
            return self.weight_symmetric == "true"
        return self.symmetric or not self.weight_type.startswith("u")

    @property
    def corrects_biases(self) -> bool:
        """Whether its weights are those for which the quantizer's rounding is known beforehand."""
        return self.weight_type == "int8" and self.symmetric_weights and not self.wide

    @property
    def static(self) -> bool:
        """Whether activations get fixed ranges."""
        return self.mode.startswith("static")

    @property
    def wide(self) -> bool:
        """Whether it asks for 16-bit integers. Only static modes have an activation type."""
        return "16" in self.weight_type + self.activation_type * self.static

    @property
    def lacks_16_bits(self) -> bool:
        """Whether it asks for 16-bit integers in a mode that has none."""
        return self.wide and self.mode in ("dynamic", "static_operators")


@dataclass(frozen=True)
class Quantized(Outcome):
    """An outcome that also says why each other node with weights stayed in float."""

    float_nodes: Mapping[str, str] = field(default_factory=dict)
