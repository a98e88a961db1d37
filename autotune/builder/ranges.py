"""The ranges of a study: collected once for each graph and method, and kept on disk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.errors import AutotuneError
from autotune.model.calibration import Calibration
from autotune.model.feeds import Arrays, Feed


@dataclass(frozen=True)
class FeedFile:
    """A feed on disk, for the builder process. Arrays go by position, as names can be anything."""

    path: Path
    inputs: tuple[str, ...]

    @classmethod
    def write(cls, feed: Feed, path: Path) -> FeedFile:
        """Store a feed."""
        arrays = (a.astype(str) if a.dtype == object else a for a in feed.arrays.values())
        np.savez(path, *arrays)
        return cls(path, tuple(feed.arrays))

    def read(self) -> Arrays:
        """Return the arrays as the runtime takes them."""
        with np.load(self.path) as file:
            arrays = {name: file[f"arr_{index}"] for index, name in enumerate(self.inputs)}
        return {name: a.astype(object) if a.dtype.kind == "U" else a for name, a in arrays.items()}


@dataclass(frozen=True)
class RangeStore:
    """A folder with a calibration file for each `calibration_key`, and the feeds to add more."""

    folder: Path
    scratch: Path
    feeds: Sequence[Feed]

    def path(self, key: str) -> Path:
        """Say where the ranges with this key are, or will be."""
        return self.folder / f"{key}.json"

    def samples(self, count: int) -> tuple[FeedFile, ...]:
        """Write out the first feeds of the calibration part."""
        if not self.feeds:
            raise AutotuneError("This recipe needs calibration ranges, and none were given.")
        chosen = enumerate(self.feeds[: max(count, 1)])
        return tuple(FeedFile.write(f, self.scratch / f"calibration_{i}.npz") for i, f in chosen)

    def adopt(self, calibration: Calibration) -> None:
        """Take over ranges that were collected before."""
        for key, ranges in calibration.ranges.items():
            Calibration(calibration.model, {key: ranges}).write(self.path(key))

    def gathered(self, model: str) -> Calibration:
        """Put all ranges into one calibration."""
        files = [Calibration.read(path, model) for path in sorted(self.folder.glob("*.json"))]
        return Calibration(model, {key: r for file in files for key, r in file.ranges.items()})
