"""Range calibration: the ranges that a model's activations took, and the file that holds them."""

from __future__ import annotations

import base64
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from autotune.disk import write_whole
from autotune.errors import InputError

CALIBRATION = "calibration.json"
# The method that collects only what smoothing and steering need.
CHANNELS = "channels"
# The method of a recipe that calibrates only its native layers.
CENTERING = "centering"


@dataclass(frozen=True)
class Channels:
    """Statistics of each position on a tensor's last axis.

    The second moments of its rows are about `diag(rest ** 2) + D.T @ D`, where the rows of `D`
    are the directions that carry most energy: `directions` in base64 int8, times `lengths`.
    """

    low: tuple[FiniteFloat, ...]
    high: tuple[FiniteFloat, ...]
    rest: tuple[FiniteFloat, ...]
    lengths: tuple[FiniteFloat, ...]
    directions: str

    def __post_init__(self) -> None:
        if not len(self.low) == len(self.high) == len(self.rest) > 0:
            raise ValueError("low, high and rest must be equally long")
        self.principal()

    def principal(self) -> NDArray[np.float64]:
        """Return `D`, the strongest direction first."""
        steps = np.frombuffer(base64.b64decode(self.directions), np.int8)
        rows = steps.reshape(len(self.lengths), len(self.low))
        return np.asarray(rows * np.array(self.lengths)[:, None], np.float64)


@dataclass(frozen=True)
class Centering:
    """A factor for each input channel of a native layer, and the mean row times those.

    Any values give the same product. Fitting ones make it round less.
    """

    factors: tuple[Annotated[FiniteFloat, Field(gt=0)], ...]
    direction: tuple[FiniteFloat, ...]

    def __post_init__(self) -> None:
        if len(self.factors) != len(self.direction):
            raise ValueError("factors and direction must be equally long")


@dataclass(frozen=True)
class Ranges:
    """What one method found in one float graph, by tensor name, and `centering` by node name."""

    method: str = ""
    samples: int = 0
    tensors: dict[str, tuple[FiniteFloat, FiniteFloat]] = field(default_factory=dict)
    channels: dict[str, Channels] = field(default_factory=dict)
    centering: dict[str, Centering] = field(default_factory=dict)
    # Of each channel of a Conv's input.
    means: dict[str, tuple[FiniteFloat, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Calibration:
    """Ranges of the model with this SHA-256, by the `calibration_key` of a recipe."""

    model: str
    ranges: dict[Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")], Ranges]
    version: Literal[1] = 1

    @classmethod
    def read(cls, path: Path, model: str) -> Calibration:
        """Read a file, which has to be for this model."""
        try:
            calibration = TypeAdapter(cls).validate_json(path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read the calibration {path}: {error.strerror}.") from None
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the file"
            raise InputError(
                f"{path} is not a calibration file of version 1 ({where}: {first['msg']}). "
                "Write one with --save-calibration."
            ) from None
        if calibration.model != model:
            raise InputError(f"{path} was calibrated on another model. Leave it out to calibrate.")
        return calibration

    def write(self, path: Path) -> None:
        """Write the file whole or not at all."""
        try:
            write_whole(path, json.dumps(asdict(self)).encode() + b"\n")
        except OSError as error:
            raise InputError(f"Cannot write the calibration {path}: {error.strerror}.") from None
