"""A bounded sample of one model's feeds, and a few runs of its consecutive calls."""

from __future__ import annotations

import heapq
import json
import random
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]

FEEDS, SEQUENCES, STEPS = "feeds", "sequences", "steps"
MAX_FEEDS, MAX_BYTES = 64, 256 << 20
MAX_SEQUENCES = 3
_MAX_STEPS, _MAX_SEQUENCE_BYTES = 64, 64 << 20
# A model that is fed nothing of its own in so many calls has no state.
_PATIENCE = 8


def as_arrays(feed: dict[str, Any]) -> Arrays:
    """Read inputs or outputs as arrays that need no pickling."""
    arrays = {n: np.asarray(v.numpy() if hasattr(v, "numpy") else v) for n, v in feed.items()}
    return {n: a.astype(str) if a.dtype.kind == "O" else a for n, a in arrays.items()}


class Sample:
    """Keeps the calls of highest priority: their shape's mean time over a uniform random number.

    So a call is drawn in proportion to its time, and several processes' samples merge by priority.
    A file is named PRIORITY_SHAPE.npz.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder / FEEDS
        self._folder.mkdir()
        self._random = random.Random()  # The program's own sequence stays as it is.
        self._kept: list[tuple[float, Path, int]] = []
        self._least = 0.0

    def draw(self, mean_seconds: float) -> float:
        """Give a call's priority if it belongs in the sample, and otherwise 0."""
        priority = mean_seconds / (1 - self._random.random())
        return priority if priority > self._least else 0

    def keep(self, priority: float, shape: int, feed: dict[str, Any]) -> None:
        """Save a feed, and drop those of lowest priority to stay within the bounds."""
        path, kept = self._folder / f"{priority:.15e}_{shape}.npz", self._kept
        save_arrays(path, as_arrays(feed))
        heapq.heappush(kept, (priority, path, path.stat().st_size))
        while len(kept) > MAX_FEEDS or (len(kept) > 1 and sum(k[2] for k in kept) > MAX_BYTES):
            self._least, dropped, _ = heapq.heappop(kept)
            dropped.unlink()


class Sequences:
    """Follows consecutive calls, and keeps the runs in which each is fed an output of the last.

    Such an input is stored only as its source, in the form that `autotune.model.recorded` reads.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder / SEQUENCES
        self._folder.mkdir()
        self._saved = self._unrelated = 0
        self._steps: list[dict[str, str]] = []
        self._stored: Arrays = {}
        self._inputs: Arrays = {}
        self._outputs: Arrays = {}

    @property
    def wanted(self) -> bool:
        """Whether further calls are of interest."""
        return self._saved < MAX_SEQUENCES and (self._saved > 0 or self._unrelated < _PATIENCE)

    def add(self, feed: dict[str, Any], outputs: dict[str, Any]) -> None:
        """Take the next call."""
        inputs, last = as_arrays(feed), len(self._steps) - 1
        sources = {
            name: f"{last}/out/{output}"
            for name, array in inputs.items()
            for output, earlier in self._outputs.items()
            if array.size > 1 and _same(array, earlier) and array.any()
        }
        if not sources:
            self._unrelated += 1
            self.end()
        kept = {}
        for name, array in inputs.items():
            if name in sources:
                kept[name] = self._outputs[sources[name].split("/", 2)[2]]
            elif name in self._inputs and _same(array, self._inputs[name]):
                sources[name], kept[name] = self._steps[-1][name], self._inputs[name]
            else:
                sources[name] = f"{len(self._steps)}/in/{name}"
                kept[name] = self._stored[sources[name]] = array.copy()
        self._steps.append(sources)
        floats = {n: a for n, a in as_arrays(outputs).items() if a.dtype.kind in "fiu"}
        # The program may write into the arrays that it was given.
        self._inputs, self._outputs = kept, {name: a.copy() for name, a in floats.items()}
        size = sum(array.nbytes for array in self._stored.values())
        if len(self._steps) >= _MAX_STEPS or size > _MAX_SEQUENCE_BYTES or not self.wanted:
            self.end()

    def end(self) -> None:
        """Save the run so far, if it is one."""
        if len(self._steps) > 1:
            steps = {STEPS: np.array(json.dumps(self._steps))}
            save_arrays(self._folder / f"{self._saved}.npz", self._stored | steps)
            self._saved += 1
        self._steps, self._stored, self._inputs, self._outputs = [], {}, {}, {}


def _same(a: Any, b: Any) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return bool(not a.size or (a.flat[-1] == b.flat[-1] and np.array_equal(a, b)))


def save_arrays(path: Path, arrays: Arrays) -> None:
    """Write an NPZ file, whole or not at all, whatever its arrays are called."""
    draft = path.with_suffix(".new")
    with zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    draft.replace(path)
