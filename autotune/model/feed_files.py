"""Fitting the feeds in the user's files to the model's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError
from autotune.model.array_files import feed_paths, read_arrays
from autotune.model.facts import ModelFacts, Port
from autotune.model.feeds import Arrays, Feed

MAX_FEEDS = 256
T = TypeVar("T")


class FeedReader:
    """Reads one model's feeds, and collects a notice for each liberty that it takes."""

    def __init__(self, facts: ModelFacts) -> None:
        self._facts = facts
        self._notices: dict[str, None] = {}

    @property
    def notices(self) -> list[str]:
        """What was cast, reshaped or left out."""
        return list(self._notices)

    def inputs(self, path: Path) -> list[Feed]:
        """Read complete feeds: one file, or a folder with one in each file."""
        files = feed_paths(path)
        return [self._fit(Feed(file.name, self._read(file)), file) for file in self._some(files)]

    def adopt(self, feeds: Sequence[Feed], origin: Path) -> list[Feed]:
        """Fit feeds that were read elsewhere, perhaps for another model."""
        return [self._fit(Feed(f.name, self._chosen(f.arrays, origin)), origin) for f in feeds]

    def dataset(self, path: Path, batch_size: int | None) -> list[Feed]:
        """Cut samples that are stacked on axis 0 into batches."""
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give a folder of feeds to --inputs.")
        arrays = self._read(path)
        stacked = [p for p in self._facts.inputs if arrays[p.name].ndim]
        counts = {port.name: len(arrays[port.name]) for port in stacked}
        if not stacked:
            raise InputError(f"{path} stacks no samples: it is one feed. Give it to --inputs.")
        if len(set(counts.values())) != 1:
            raise InputError(f"The arrays in {path} must stack equally many samples: {counts}.")
        batched = [p for p in stacked if p.shape is None or len(p.shape) >= arrays[p.name].ndim]
        size = _batch_size(batched, batch_size)
        total = counts[stacked[0].name]
        if total < size:
            raise InputError(f"{path} holds {total} samples, too few for one batch of {size}.")
        if total % size:
            self._note(f"Left out the last {total % size} samples, which do not fill a batch.")
        feeds = []
        for start in self._some(range(0, total - size + 1, size)):
            # An array with one axis more than its input stacks whole tensors, not rows.
            cut = {p.name: arrays[p.name][start, ...] for p in stacked}
            cut |= {p.name: arrays[p.name][start : start + size] for p in batched}
            feeds.append(self._fit(Feed(f"{path.name}[{start}]", arrays | cut), path))
        return feeds

    def _note(self, notice: str) -> None:
        self._notices[notice] = None

    def _some(self, items: Sequence[T]) -> list[T]:
        count = min(len(items), MAX_FEEDS)
        if count < len(items):
            self._note(f"Using {count} of the {len(items)} feeds, evenly spaced.")
        return [items[i * len(items) // count] for i in range(count)]

    def _read(self, file: Path) -> Arrays:
        return self._chosen(read_arrays(file, [port.name for port in self._facts.inputs]), file)

    def _chosen(self, arrays: Arrays, file: Path) -> Arrays:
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

    def _fit(self, feed: Feed, file: Path) -> Feed:
        arrays = dict(feed.arrays)
        for port in self._facts.inputs:
            array = self._fit_shape(self._fit_type(arrays[port.name], port, file), port, file)
            arrays[port.name] = np.array(array, order="C")
        return Feed(feed.name, arrays)

    def _fit_type(self, array: NDArray[Any], port: Port, file: Path) -> NDArray[Any]:
        wanted = np.dtype(port.dtype)
        if array.dtype == wanted or (wanted.kind == "U" and array.dtype.kind in "US"):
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
        if _fits(shape, port):
            return array
        if _fits((1, *shape), port):
            self._note(f"Added the missing batch axis to '{port.name}'.")
            return array[None]
        if port.shape == () and array.size == 1:
            return array.reshape(())
        advice = ""
        if len(shape) >= 3 and _fits((*shape[:-3], shape[-1], *shape[-3:-1])[-4:], port, pad=True):
            advice = " Its channels seem to be last: move them first with np.moveaxis(a, -1, -3)."
        elif _fits(shape[1:], port) or _fits((1, *shape[1:]), port):
            advice = " For samples stacked on axis 0, use --dataset."
        raise InputError(
            f"'{port.name}' in {file} has the shape {list(shape)}, but the model takes "
            f"{port}.{advice}"
        )


def _fits(shape: Sequence[int], port: Port, *, pad: bool = False) -> bool:
    if port.shape is None:
        return True
    if pad and len(shape) < len(port.shape):
        shape = (1, *shape)
    return len(shape) == len(port.shape) and all(
        not isinstance(axis, int) or axis == size
        for axis, size in zip(port.shape, shape, strict=True)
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
