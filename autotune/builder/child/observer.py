"""The values between a graph's nodes, and their ranges for quantization.

The runtime's calibrators give other ranges: their histograms need feeds of one shape and depend on
the feeds' order. They also have no statistics by channel.
"""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from autotune.builder.child.sessions import open_graph
from autotune.model.calibration import CHANNELS, Channels, Ranges
from autotune.model.feeds import Arrays
from autotune.transforms.graph.emit import Array
from autotune.transforms.quantization.sites import plain_product, weighted

_ROWS = 1024
_DIRECTIONS = 32
_BINS = 2048
_LEVELS = 128
_PERCENTILE = 0.99999


class Observer:
    """A session that returns some of a graph's inner values."""

    def __init__(
        self, model: ir.Model, names: Iterable[str], threads: int | None, *, optimized: bool = True
    ) -> None:
        model = model.clone()
        values = ir.convenience.create_value_mapping(model.graph)
        self._names = [name for name in dict.fromkeys(names) if name in values]
        outputs = model.graph.outputs
        outputs.extend([values[name] for name in self._names if values[name] not in outputs])
        self._session = open_graph(model, threads, optimized=optimized) if self._names else None

    def run(self, feed: Arrays) -> Arrays:
        """Return those of the values that are tensors, for one feed."""
        values = self._session.run(self._names, feed) if self._session else []
        named = zip(self._names, values, strict=True)
        return {name: value for name, value in named if isinstance(value, np.ndarray)}

    def floats(self, feeds: Sequence[Arrays]) -> Iterator[tuple[str, Array]]:
        """Yield each float value of each feed, unless it is empty."""
        for feed in feeds:
            for name, value in self.run(feed).items():
                if value.dtype == np.float32 and value.size:
                    yield name, value


def collect(model: ir.Model, feeds: Sequence[Arrays], method: str, threads: int | None) -> Ranges:
    """Find the channels of every product's input and, unless that is all, every range."""
    sites = [node for node in weighted(model) if node.graph is model.graph]
    inputs = [str(x.name) for n in sites if plain_product(n) and (x := n.inputs[0]) is not None]
    every = [*model.graph.inputs, *(y for node in model.graph for y in node.outputs)]
    floats = [str(v.name) for v in every if v.name and v.dtype == ir.DataType.FLOAT]
    observer = Observer(model, inputs + ([] if method == CHANNELS else floats), threads)
    seen: dict[str, list[tuple[Array, Array]]] = {}
    sampled: dict[str, list[Array]] = {}
    for name, value in observer.floats(feeds):
        rows = value.reshape(-1, value.shape[-1] if name in inputs else 1)
        seen.setdefault(name, []).append((rows.min(0), rows.max(0)))
        if name in inputs:
            count = min(len(rows), max(_ROWS // len(feeds), 1))
            sampled.setdefault(name, []).append(rows[np.arange(count) * len(rows) // count])
    tensors, channels = {}, {}
    for name, parts in seen.items():
        low, high = np.min([p[0] for p in parts], 0), np.max([p[1] for p in parts], 0)
        if np.isfinite(low).all() and np.isfinite(high).all():
            tensors[name] = min(float(low.min()), 0.0), max(float(high.max()), 0.0)
            if name in inputs:
                channels[name] = _channels(low, high, np.concatenate(sampled[name]))
    if method in ("entropy", "percentile"):
        tensors = _clipped(observer, feeds, tensors, method)
    return Ranges(method, len(feeds), {} if method == CHANNELS else tensors, channels)


def _channels(low: Array, high: Array, rows: Array) -> Channels:
    """Find the strongest directions of the rows by a few steps of subspace iteration."""
    unit = float(np.abs(rows).max()) or 1.0
    rows = rows / np.float32(unit * len(rows) ** 0.5)
    # With few rows or channels, the directions would explain everything, and by chance.
    count = min(_DIRECTIONS, min(rows.shape) // 4)
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], count), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    along = rows @ basis
    _, strengths, turn = np.linalg.svd(along, full_matrices=False)
    directions = strengths[:, None] * (turn @ basis.T)
    rest = np.linalg.norm(rows - along @ basis.T, axis=0)
    lengths = np.maximum(np.abs(directions).max(1), 1e-30) / 127
    steps = np.rint(directions / lengths[:, None]).astype(np.int8)
    packed = base64.b64encode(steps.tobytes()).decode()
    return Channels(_short(low), _short(high), _short(rest * unit), _short(lengths * unit), packed)


def _short(values: Array) -> tuple[float, ...]:
    return tuple(float(f"{value:.3g}") for value in values.tolist())


def _clipped(
    observer: Observer, feeds: Sequence[Arrays], full: dict[str, tuple[float, float]], method: str
) -> dict[str, tuple[float, float]]:
    """Narrow each range by a histogram of magnitudes, which feeds of any shape can share."""
    peaks = {name: max(-low, high) for name, (low, high) in full.items() if high > low}
    counts = {name: np.zeros(_BINS) for name in peaks}
    for name, value in observer.floats(feeds):
        if name in peaks:
            bins = (np.abs(value[value != 0]) / peaks[name] * _BINS).astype(np.intp)
            counts[name] += np.bincount(np.minimum(bins, _BINS - 1), minlength=_BINS)
    cut = _least_divergent if method == "entropy" else _percentile
    limits = {name: peak * cut(counts[name]) / _BINS for name, peak in peaks.items()}
    return full | {n: (max(full[n][0], -top), min(full[n][1], top)) for n, top in limits.items()}


def _percentile(counts: Array) -> int:
    return int(np.searchsorted(np.cumsum(counts), _PERCENTILE * counts.sum())) + 1


def _least_divergent(counts: Array) -> int:
    """Find how many bins to keep, so that rounding and clipping lose the least information."""

    def divergence(end: int) -> float:
        levels = counts[:end].reshape(_LEVELS, -1)
        clipped = counts[:end].copy()
        clipped[-1] += counts[end:].sum()
        used = levels > 0
        rounded = (used * (levels.sum(1) / np.maximum(used.sum(1), 1))[:, None]).ravel()
        p, q = clipped / counts.sum(), np.maximum(rounded / counts.sum(), 1e-12)
        return float(np.sum(p[p > 0] * np.log(p[p > 0] / q[p > 0])))

    return min(range(_BINS, _LEVELS, -_LEVELS), key=divergence) if counts.any() else _BINS
