"""Seeded feeds for a model that came with none."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError, unknown_name
from autotune.model.facts import ModelFacts, Port
from autotune.model.feeds import Arrays, Feed
from autotune.model.stored_feeds import MAX_FEED_BYTES, FeedCache, StoredFeed, require_within
from autotune.spec import Spec

Shape = tuple[int, ...]

_COUNT = 8
_MAX_VALUES = 1 << 27
_IMAGE_SIDE = 224
_LENGTH = 64
_UNKNOWN_INDEX_LIMIT = 2
# A minus without spaces is more often a hyphen, as in batch-size.
_FORMULA = re.compile(r"\w *(\+|\*| - ) *\w")


def make_up(facts: ModelFacts, spec: Spec) -> tuple[list[Feed], list[str]]:
    """Return the feeds, and a notice for every size that was guessed."""
    sizes = _Sizes(facts, spec.shape, spec.batch_size)
    shapes = {port.name: sizes.of(port) for port in facts.inputs}
    for name, shape in shapes.items():
        if math.prod(shape) > _MAX_VALUES:
            raise InputError(
                f"'{name}' would be {list(shape)}, too large to make up. Check --shape."
            )
    size = sum(math.prod(shapes[p.name]) * np.dtype(p.dtype).itemsize for p in facts.inputs)
    require_within(MAX_FEED_BYTES, size, "A made-up feed", "Check --shape.")
    length = _length(facts, shapes)
    rng, cache = np.random.default_rng(spec.seed), FeedCache()

    def values(port: Port) -> NDArray[Any]:
        if spec.distribution == "uniform" and np.dtype(port.dtype).kind == "f":
            return np.asarray(rng.random(shapes[port.name]), port.dtype)
        limit = facts.index_limits.get(port.name)
        return np.asarray(_values(rng, port, shapes[port.name], limit, length), port.dtype)

    def draw(state: Mapping[str, Any]) -> Arrays:
        """Large feeds are not kept, but drawn again from the generator's state."""
        rng.bit_generator.state = state
        return {port.name: values(port) for port in facts.inputs}

    feeds: list[Feed] = [
        StoredFeed(f"made-up feed {index}", partial(draw, rng.bit_generator.state), "", cache)
        for index in range(_COUNT)
    ]
    return feeds, sizes.guesses


def _length(facts: ModelFacts, shapes: Mapping[str, Shape]) -> int:
    """Give the size that an input of lengths refers to: a free axis that is not the batch."""
    free = [
        size
        for port in facts.inputs
        for axis, size in [*zip(port.shape or (), shapes[port.name], strict=False)][1:]
        if not isinstance(axis, int)
    ]
    return max(free or [shape[1] for shape in shapes.values() if len(shape) > 1], default=1)


class _Sizes:
    """Gives each free axis a size: the user's where there is one, otherwise a guess."""

    def __init__(self, facts: ModelFacts, given: Mapping[str, Shape], batch: int | None) -> None:
        self.guesses: list[str] = []
        self._batch = batch
        self._whole: dict[str, Shape] = {}
        self._named: dict[str, int] = {}
        ports = {port.name: port for port in facts.inputs}
        axes = {a for port in facts.inputs for a in port.shape or () if isinstance(a, str)}
        for name, shape in given.items():
            if name in axes and len(shape) == 1:
                self._named[name] = shape[0]
            elif name in ports:
                self._bind(ports[name], shape)
            elif name in axes:
                raise InputError(f"--shape {name}: an axis takes one size, such as {name}=128.")
            else:
                raise unknown_name("input or free axis", name, [*ports, *axes])
        firsts = [port.shape[0] if port.shape else None for port in facts.inputs]
        if batch and all(isinstance(first, int) and first != batch for first in firsts):
            raise InputError(f"--batch-size is {batch}, but no input has a free first axis.")

    def _bind(self, port: Port, shape: Shape) -> None:
        if not port.takes(shape):
            raise InputError(f"--shape gives '{port.name}' {list(shape)}, but it is {port}.")
        self._whole[port.name] = shape
        pairs = zip(port.shape or (), shape, strict=False)
        self._named |= {axis: size for axis, size in pairs if isinstance(axis, str)}

    def of(self, port: Port) -> Shape:
        """Return the shape to feed."""
        if port.name in self._whole:
            return self._whole[port.name]
        if port.shape is None:
            raise InputError(f"'{port.name}' declares no rank. Give --shape {port.name}=1x3x...")
        shape = tuple(self._size(port, index, axis) for index, axis in enumerate(port.shape))
        if any(a is None and not (i == 0 and self._batch) for i, a in enumerate(port.shape)):
            text = "x".join(map(str, shape))
            self.guesses.append(f"Guessed --shape {port.name}={text} for its nameless axes.")
        return shape

    def _size(self, port: Port, index: int, axis: int | str | None) -> int:
        if isinstance(axis, int):
            return axis
        if axis in self._named:
            return self._named[axis]
        if axis and _FORMULA.search(axis):
            return self._evaluate(port, index, axis)
        is_batch = index == 0 or "batch" in (axis or "").lower()
        size = (self._batch or 1) if is_batch else _guess(port, index, axis or "")
        if axis:
            self._named[axis] = size
            if not (is_batch and self._batch):
                self.guesses.append(f"Guessed --shape {axis}={size} (axis {index} of {port.name}).")
        return size

    def _evaluate(self, port: Port, index: int, formula: str) -> int:
        """Give the size of an axis that is written as a sum of products, such as `2*n + 1`."""
        total = 0
        parts = ["+", *re.split(r"(\+| - )", formula)]
        for sign, term in zip(parts[::2], parts[1::2], strict=True):
            factors = filter(None, map(str.strip, term.split("*")))
            sizes = (int(f) if f.isdigit() else self._size(port, index, f) for f in factors)
            total += math.prod(sizes) * (1 if sign == "+" else -1)
        return max(total, 0)


def _guess(port: Port, index: int, name: str) -> int:
    is_image = len(port.shape or ()) == 4 and not any(w in name for w in ("seq", "past", "len"))
    if is_image:
        return 3 if index == 1 and port.shape and port.shape[3] != 3 else _IMAGE_SIDE
    return _LENGTH


def _values(
    rng: np.random.Generator, port: Port, shape: Shape, limit: int | None, length: int
) -> NDArray[Any]:
    kind, name = np.dtype(port.dtype).kind, port.name.lower()
    if kind == "U":
        return np.asarray(rng.choice(["a", "b", "c"], shape))
    if re.search(r"masks?(?![a-z])", name):
        return np.ones(shape)
    if kind == "f":
        return np.asarray(rng.standard_normal(shape))
    if "len" in name and math.prod(shape[1:]) == 1 and not limit:
        return np.full(shape, length)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (limit or shape[-1] or 1), shape).copy()
    high = 256 if port.dtype == "uint8" else _UNKNOWN_INDEX_LIMIT
    most = np.iinfo(port.dtype).max + 1 if kind in "iu" else high
    return np.asarray(rng.integers(0, min(limit or high, most), shape))
