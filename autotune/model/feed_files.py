"""Fitting the feeds in the user's files to the model's inputs."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from autotune.disk import cache_folder, is_full, unnamed_file
from autotune.errors import InputError, Unavailable
from autotune.model.array_files import SavedArray, feed_paths, open_arrays
from autotune.model.facts import ModelFacts, Port
from autotune.model.feeds import Arrays, Feed
from autotune.model.stored_feeds import (
    MAX_FEED_BYTES,
    MAX_TOTAL_BYTES,
    FeedCache,
    StoredFeed,
    require_within,
)

MAX_FEEDS = 256
T = TypeVar("T")


class _Batches:
    """A copy of the batches in use. A compressed dataset can only be read from its start."""

    def __init__(self) -> None:
        self._file = unnamed_file()
        self._offsets: dict[tuple[int, str], int] = {}
        weakref.finalize(self, self._file.close)

    def put(self, start: int, name: str, array: NDArray[Any]) -> None:
        self._offsets[start, name] = self._file.tell()
        try:
            np.lib.format.write_array(self._file, array, allow_pickle=False)
            self._file.flush()
        except OSError as error:
            if not is_full(cache_folder(), error):
                raise
            raise Unavailable(
                f"The disk is full: {cache_folder()} has no room for the dataset's batches."
            ) from None

    def get(self, start: int, name: str) -> NDArray[Any]:
        self._file.seek(self._offsets[start, name])
        return np.lib.format.read_array(self._file, allow_pickle=False)


class FeedReader:
    """Reads one model's feeds, and collects a notice for each change that it makes.

    Of too many feeds it takes one at random from each stretch, since a fixed stride can fall in
    step with their order. Studies of release 0.1.0 took the first, as `strided` does.
    """

    def __init__(self, facts: ModelFacts, *, strided: bool = False) -> None:
        self._strided = strided
        self._facts = facts
        self._notices: dict[str, None] = {}
        self._cache = FeedCache()

    @property
    def notices(self) -> list[str]:
        """What was cast, reshaped or left out."""
        return list(self._notices)

    def inputs(self, path: Path) -> list[Feed]:
        """Read complete feeds: one file, or a folder with one in each file."""
        files = self._some(feed_paths(path))
        # A report has to hold the names, even those that are not UTF-8.
        names = {file: os.fsencode(file.name).decode(errors="backslashreplace") for file in files}
        return self._stored([(name, file, None) for file, name in names.items()], path)

    def samples(self, file: Path, members: Mapping[str, Mapping[str, str]]) -> list[Feed]:
        """Read feeds from one file. `members` gives each feed's arrays, by their input's name."""
        return self._stored([(name, file, each) for name, each in members.items()], file)

    def dataset(self, path: Path, batch_size: int | None) -> list[Feed]:
        """Cut samples that are stacked on axis 0 into batches."""
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a folder of feeds to --inputs.")
        batches = _Batches()
        with self._open(path) as saved:
            advice = f"Give fewer samples: at most {MAX_FEEDS} batches are used."
            require_within(MAX_TOTAL_BYTES, self._bytes(saved), f"The samples in {path}", advice)
            shapes = {name: array.header.shape for name, array in saved.items()}
            stacked = [port for port in self._facts.inputs if shapes[port.name]]
            # An array with one axis more than its input stacks whole tensors, not rows.
            batched = [p for p in stacked if p.shape is None or len(p.shape) >= len(shapes[p.name])]
            counts = {port.name: shapes[port.name][0] for port in stacked}
            starts, size = self._batch_starts(path, counts, batched, batch_size)
            rows = {port.name: size if port in batched else 1 for port in stacked}
            advice = "Give a smaller --batch-size, or smaller samples."
            require_within(MAX_FEED_BYTES, self._bytes(saved, rows), f"A batch of {path}", advice)
            whole = {name: array.read() for name, array in saved.items() if name not in rows}
            for port in stacked:
                pieces = saved[port.name].slices(starts, rows[port.name])
                for start, piece in zip(starts, pieces, strict=True):
                    batches.put(start, port.name, piece if port in batched else piece[0, ...])

        def read(start: int) -> Arrays:
            arrays = {n: whole[n] if n in whole else batches.get(start, n) for n in shapes}
            return self._fit(arrays, path)

        return [
            StoredFeed(f"{path.name}[{start}]", partial(read, start), path, self._cache)
            for start in starts
        ]

    def _batch_starts(
        self, path: Path, counts: dict[str, int], batched: Sequence[Port], asked: int | None
    ) -> tuple[list[int], int]:
        """Give the first sample of each batch to use, and the size of a batch."""
        if not counts:
            raise InputError(f"{path} stacks no samples: it is one feed. Give it to --inputs.")
        if len(set(counts.values())) != 1:
            raise InputError(f"The arrays in {path} must stack equally many samples: {counts}.")
        size, total = _batch_size(batched, asked), max(counts.values())
        if total < size:
            raise InputError(f"{path} holds {total} samples, too few for one batch of {size}.")
        if total % size:
            self._note(f"Left out the last {total % size} samples, which do not fill a batch.")
        return self._some(range(0, total - size + 1, size)), size

    def _note(self, notice: str) -> None:
        self._notices[notice] = None

    def _some(self, items: Sequence[T]) -> list[T]:
        count = min(len(items), MAX_FEEDS)
        if count < len(items):
            self._note(f"Using {count} of the {len(items)} feeds, spread over all of them.")
        edges = np.arange(count + 1) * len(items) // max(count, 1)
        drawn = np.random.RandomState(0).randint(edges[:-1], edges[1:])  # The same in every NumPy.
        return [items[int(i)] for i in (edges[:-1] if self._strided else drawn)]

    def _stored(
        self, places: Sequence[tuple[str, Path, Mapping[str, str] | None]], origin: Path
    ) -> list[Feed]:
        """Read each feed once, but none before all headers are known to be within the limits."""
        total = 0
        for _, file, members in places:
            with self._open(file, members) as saved:
                total += self._feed_bytes(saved, file)
        require_within(MAX_TOTAL_BYTES, total, f"The feeds in {origin}", "Give fewer of them.")
        return [
            StoredFeed(name, partial(self._read, file, members), file, self._cache)
            for name, file, members in places
        ]

    def _read(self, file: Path, members: Mapping[str, str] | None) -> Arrays:
        with self._open(file, members) as saved:
            self._feed_bytes(saved, file)
            return self._fit({name: array.read() for name, array in saved.items()}, file)

    def _feed_bytes(self, saved: Mapping[str, SavedArray], file: Path) -> int:
        advice = "Give smaller feeds. For samples stacked on axis 0, use --dataset."
        require_within(MAX_FEED_BYTES, size := self._bytes(saved), f"The feed in {file}", advice)
        return size

    def _bytes(self, saved: Mapping[str, SavedArray], rows: Mapping[str, int] = {}) -> int:
        """Size arrays, or some of their `rows`, in the wider of their type and their input's."""
        wanted = {port.name: np.dtype(port.dtype).itemsize for port in self._facts.inputs}
        total = 0
        for name, array in saved.items():
            shape, _, dtype, _ = array.header
            count = math.prod((rows[name], *shape[1:]) if name in rows else shape)
            total += count * max(dtype.itemsize, wanted.get(name, 0), 1)
        return total

    @contextmanager
    def _open(
        self, file: Path, members: Mapping[str, str] | None = None
    ) -> Iterator[dict[str, SavedArray]]:
        """Open the arrays of a file that the model takes."""
        with open_arrays(file, [port.name for port in self._facts.inputs]) as saved:
            if members is not None:
                saved = {name: saved[member] for name, member in members.items() if member in saved}
            yield self._chosen(saved, file)

    def _chosen(self, arrays: dict[str, SavedArray], file: Path) -> dict[str, SavedArray]:
        names = [port.name for port in self._facts.inputs]
        if len(names) == 1 and list(arrays) == ["arr_0"]:
            return {names[0]: arrays["arr_0"]}
        if missing := [name for name in names if name not in arrays]:
            raise InputError(
                f"{file} has no array for the input '{missing[0]}'. It holds "
                f"{', '.join(arrays) or 'nothing'}; the model takes {', '.join(names)}. "
                "Save each feed with np.savez(file, **feed)."
            )
        kept = [*names, *(name for name in self._facts.overridable if name in arrays)]
        if extra := [name for name in arrays if name not in kept]:
            self._note(f"Ignored arrays that are not inputs of the model: {', '.join(extra)}.")
        return {name: arrays[name] for name in kept}

    def _fit(self, arrays: Arrays, file: Path) -> Arrays:
        for port in self._facts.inputs:
            array = self._fit_shape(self._fit_type(arrays[port.name], port, file), port, file)
            arrays[port.name] = np.asarray(array, order="C")
        return arrays

    def _fit_type(self, array: NDArray[Any], port: Port, file: Path) -> NDArray[Any]:
        wanted = np.dtype(port.dtype)
        if wanted.kind == "U" and array.dtype.kind == "S":
            try:
                return np.strings.decode(array, "utf-8")
            except UnicodeDecodeError:
                raise InputError(f"'{port.name}' in {file} is not UTF-8 text.") from None
        if array.dtype == wanted or wanted.kind == array.dtype.kind == "U":
            return array.astype(port.dtype, copy=False)
        if wanted.kind != "U" and array.dtype.kind in "biuf":
            with np.errstate(all="ignore"):
                cast = array.astype(wanted)
            rounded = wanted.kind == "f" and np.array_equal(np.isinf(cast), np.isinf(array))
            if rounded or np.array_equal(cast, array):
                self._note(f"Cast '{port.name}' from {array.dtype} to {wanted}.")
                return cast
        raise InputError(
            f"'{port.name}' in {file} is {array.dtype}, and its values do not fit the model's "
            f"{port.dtype}."
        )

    def _fit_shape(self, array: NDArray[Any], port: Port, file: Path) -> NDArray[Any]:
        shape = array.shape
        if port.takes(shape):
            return array
        if port.takes((1, *shape)):
            self._note(f"Added the missing batch axis to '{port.name}'.")
            return array[None]
        if port.shape == () and array.size == 1:
            return array.reshape(())
        advice = ""
        moved = (*shape[:-3], *shape[-1:], *shape[-3:-1])[-4:]
        if len(shape) >= 3 and (port.takes(moved) or port.takes((1, *moved))):
            advice = " Its channels seem to be last: move them first with np.moveaxis(a, -1, -3)."
        elif port.takes(shape[1:]) or port.takes((1, *shape[1:])):
            advice = " For samples stacked on axis 0, use --dataset."
        raise InputError(
            f"'{port.name}' in {file} has the shape {list(shape)}, but the model takes "
            f"{port}.{advice}"
        )


def _batch_size(batched: Sequence[Port], asked: int | None) -> int:
    for port in batched:
        if port.shape and isinstance(fixed := port.shape[0], int):
            if asked not in (None, fixed):
                raise InputError(f"--batch-size is {asked}, but '{port.name}' is fixed at {port}.")
            return fixed
    if not batched and asked not in (None, 1):
        raise InputError("--batch-size cannot apply: the dataset stacks whole feeds, not samples.")
    return asked or 1
