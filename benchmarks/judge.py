"""The judge: every contender's worst error and paired speed-up, on feeds that no tool saw.

It shares no code with the product. Each contender has a process of its own, and all take turns
on the same feed, in rounds, against a default session.
"""

from __future__ import annotations

import math
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

LIMITS = {"strict": 1e-3, "close": 5e-2}
# One for each unseen feed.
ROUNDS = 32
# A contender that is this far over every limit has no claim to speed, and gets fewer rounds.
_HOPELESS, _HOPELESS_ROUNDS = 0.1, 4
Outputs = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Entry:
    """What to load, and the command of the Python that loads it."""

    python: Sequence[str]
    kind: str
    path: Path


@dataclass(frozen=True)
class Score:
    """A contender's `speedup`, which is total time over total time.

    The error is infinite if its outputs are not even comparable.
    """

    speedup: float
    error: float


class _Process:
    def __init__(self, entry: Entry, threads: int, feeds: Path, stack: ExitStack) -> None:
        script = Path(__file__).with_name("contender.py")
        words = [*entry.python, script, entry.kind, entry.path, threads, feeds]
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        process = subprocess.Popen([*map(str, words)], stdin=pipe, stdout=pipe, stderr=quiet)
        self._process = stack.enter_context(process)
        stack.callback(process.kill)

    def ask(self, line: object) -> float:
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(f"{line}\n".encode())
        self._process.stdin.flush()
        return float(self._process.stdout.readline())

    def outputs(self) -> Outputs | None:
        with tempfile.TemporaryDirectory() as folder:
            try:
                feeds = int(self.ask(file := Path(folder, "outputs.npz")))
            except (OSError, ValueError):
                return None
            with np.load(file) as saved:
                arrays = [saved[f"arr_{index}"] for index in range(len(saved.files))]
        each = len(arrays) // feeds
        return [arrays[start : start + each] for start in range(0, len(arrays), each)]


def worst_error(outputs: Outputs, references: Outputs) -> float:
    """Give the worst RMS difference over outputs and feeds, relative to the reference's RMS."""

    def rms(values: Any) -> float:
        return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))

    typical = np.median([[rms(output) for output in each] for each in references], axis=0)
    worst = 0.0
    for actual, expected in zip(outputs, references, strict=True):
        for got, want, floor in zip(actual, expected, typical, strict=True):
            if got.shape != want.shape or not np.isfinite(got).all():
                return math.inf
            worst = max(worst, rms(got - want) / max(rms(want), floor))
    return worst


def judge(
    default: Entry, entries: Mapping[str, Entry], threads: int, feeds: Path
) -> dict[str, Score]:
    """Score the contenders that run at all."""
    with ExitStack() as stack:
        reference = Entry(default.python, "reference", default.path)
        references = _Process(reference, threads, feeds, stack).outputs()
        assert references is not None, "the original does not run"

        def checked(entry: Entry) -> tuple[_Process, float | None]:
            outputs = (process := _Process(entry, threads, feeds, stack)).outputs()
            return process, worst_error(outputs, references) if outputs else None

        with ThreadPoolExecutor(2 if threads == 1 else 1) as pool:
            every = {"": default, **entries}
            loaded = dict(zip(every, pool.map(checked, every.values()), strict=True))
        errors = {name: error for name, (_, error) in loaded.items() if error is not None}
        pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in errors}
        for turn in range(ROUNDS):
            names = [n for n in errors if errors[n] < _HOPELESS or turn < _HOPELESS_ROUNDS]
            seconds = {name: loaded[name][0].ask(turn) for name in names[:: 1 if turn % 2 else -1]}
            for name in names:
                pairs[name].append((seconds[""], seconds[name]))
    sides = {name: np.transpose(pairs[name]) for name in errors if name}
    return {
        name: Score(float(before.sum() / after.sum()), errors[name])
        for name, (before, after) in sides.items()
    }
