"""What a recording keeps beside its feeds: how often each occurs, and runs of consecutive calls.

A run is one NPZ file. Its member `steps` is JSON that names each input of each call:
`STEP/in/NAME` is a member of the file, and `STEP/out/NAME` what an earlier call returned.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.errors import InputError
from autotune.model.feeds import Arrays, Feed

WEIGHTS = "calls.json"
SEQUENCES = "sequences"
STEPS = "steps"


def read_weights(folder: Path) -> dict[str, int]:
    """Give the calls that each file of a folder of feeds stands for, if the folder says so."""
    if not (file := folder / WEIGHTS).is_file():
        return {}
    try:
        return {name: max(1, int(calls)) for name, calls in json.loads(file.read_bytes()).items()}
    except (ValueError, TypeError, AttributeError, OverflowError):
        raise InputError(
            f'{file} must count the calls of each feed, as in {{"00.npz": 3}}.'
        ) from None


def write_weights(folder: Path, weights: Mapping[str, int]) -> None:
    """Store the calls that each file of a folder of feeds stands for."""
    (folder / WEIGHTS).write_bytes(json.dumps(dict(sorted(weights.items())), indent=1).encode())


def sequence_files(folder: Path) -> tuple[Path, ...]:
    """List the runs that were recorded beside a folder's feeds."""
    return tuple(sorted((folder / SEQUENCES).glob("*.npz")))


@dataclass
class Replayed:
    """One side's way through a recorded run, on the state that it computes itself."""

    name: str
    steps: list[dict[str, str]]
    known: Arrays

    @classmethod
    def read(cls, file: Path) -> Replayed:
        """Read a run."""
        with np.load(file) as saved:
            arrays = dict(saved)
        return cls(file.stem, json.loads(str(arrays.pop(STEPS))), arrays)

    def feed(self, step: int) -> Feed:
        """Give the inputs of a call."""
        arrays = {name: self.known[source] for name, source in self.steps[step].items()}
        return Feed(f"step {step + 1} of the recorded sequence {self.name}", arrays)

    def returned(self, step: int, outputs: Arrays) -> None:
        """Take a call's outputs, and forget what no later call reads."""
        needed = {source for later in self.steps[step + 1 :] for source in later.values()}
        known = self.known | {f"{step}/out/{name}": array for name, array in outputs.items()}
        self.known = {source: array for source, array in known.items() if source in needed}
