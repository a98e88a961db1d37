"""A recording as it is stored. docs/formats.md describes it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from autotune.errors import InputError

RECORDING = "recording.json"
MODEL, INPUTS, SESSION = "model.onnx", "inputs", "session.json"
# Calls of more seconds leave a study too little of an ordinary budget.
SLOW_CALL = 1.0


@dataclass(frozen=True)
class ShapeCount:
    """How often a model was called with inputs of these shapes, and for how long."""

    shapes: dict[str, list[int]]
    calls: int
    seconds: float

    @property
    def mean(self) -> float:
        """The seconds of a call. A process that was killed may have noted a shape and no call."""
        return self.seconds / max(self.calls, 1)


@dataclass(frozen=True)
class RecordedModel:
    """One model of a program. `unusable` says why it cannot be tuned, if it cannot.

    `state` gives, for each output that the program fed back, the input that took it. `in_parts`
    says that some feeds are parts of larger batches.
    """

    calls: int
    seconds: float
    feeds: int
    sequences: int
    inputs: list[str]
    outputs: list[str]
    python: str
    onnxruntime: str
    shapes: list[ShapeCount]
    state: dict[str, str] = field(default_factory=dict)
    unusable: str = ""
    in_parts: bool = False

    @property
    def slowest_call(self) -> float:
        """The mean seconds of a call with the slowest shape."""
        return max((each.mean for each in self.shapes), default=0)


@dataclass(frozen=True)
class Recording:
    """A program's wall time and exit status, and its models by name, the slowest first."""

    seconds: float
    status: int
    models: dict[str, RecordedModel]
    version: int = 1

    @property
    def model_seconds(self) -> float:
        """The time in all models, over all processes and threads."""
        return sum(model.seconds for model in self.models.values())

    def write(self, folder: Path) -> None:
        """Store it, which makes the folder a recording."""
        (folder / RECORDING).write_bytes(json.dumps(asdict(self), indent=1).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> Recording:
        """Read the recording in a folder."""
        from autotune.bundle.contents import read

        recording = read(cls, folder / RECORDING)
        for name in recording.models:
            if Path(name).name != name or name.startswith("."):
                raise InputError(f"In {folder / RECORDING}, '{name}' is no name of a folder.")
        return recording


def is_recording(path: Path | str) -> bool:
    """Tell whether `record` wrote a folder."""
    return (Path(path).expanduser() / RECORDING).is_file()
