"""The values between a graph's nodes, and their ranges for quantization.

The runtime's calibrators give other ranges: their histograms need feeds of one shape and depend on
the feeds' order. They also have no statistics by channel.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from autotune.builder.child.sessions import open_graph
from autotune.model.calibration import CHANNELS, Channels, Ranges
from autotune.model.feeds import Arrays
from autotune.transforms.graph.emit import Array
from autotune.transforms.graph.nodes import operand
from autotune.transforms.quantization.pointwise import channels_key, is_pointwise
from autotune.transforms.quantization.sites import matrix_of, plain_product, weight_of, weighted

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
        reached = {n: _reach(values[n], model.graph) for n in dict.fromkeys(names) if n in values}
        outer = {name: value for name, value in reached.items() if value is not None}
        self._names = {name: str(value.name) for name, value in outer.items()}
        outputs = model.graph.outputs
        outputs.extend([value for value in outer.values() if value not in outputs])
        self._session = open_graph(model, threads, optimized=optimized) if self._names else None

    def run(self, feed: Arrays) -> Arrays:
        """Return those of the values that are tensors, for one feed, if their branch ran."""
        values = self._session.run([*self._names.values()], feed) if self._session else []
        return {
            name: value
            for (name, outer), value in zip(self._names.items(), values, strict=True)
            if isinstance(value, np.ndarray) and (value.size or name == outer)
        }

    def floats(self, feeds: Sequence[Arrays]) -> Iterator[tuple[str, Array]]:
        """Yield each float value of each feed, unless it is empty."""
        for feed in feeds:
            for name, value in self.run(feed).items():
                if value.dtype == np.float32 and value.size:
                    yield name, value


def _reach(value: ir.Value, main: ir.Graph) -> ir.Value | None:
    """Pass a value out of the Ifs around it, as an empty one where the other branch runs."""
    if value.graph is main:
        return value
    branching = (n for n in main.all_nodes() if n.op_type == "If" and not n.domain)
    node = next((n for n in branching if value.graph in _branches(n)), None)
    if node is None or value.dtype is None:
        return None
    empty = ir.tensor(np.zeros(0, value.dtype.numpy()))
    for index, branch in enumerate(_branches(node)):
        end = ir.val(f"{value.name}/observed{index}", value.dtype)
        if branch is value.graph:
            branch.append(ir.node("Identity", [value], outputs=[end]))
        else:
            branch.append(ir.node("Constant", [], {"value": empty}, outputs=[end]))
        branch.outputs.append(end)
    node.resize_outputs(len(node.outputs) + 1)
    node.outputs[-1].name, node.outputs[-1].dtype = f"{value.name}/observed", value.dtype
    return _reach(node.outputs[-1], main)


def _branches(node: ir.Node) -> list[ir.Graph]:
    return [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]


def _pools(products: Sequence[ir.Node]) -> list[list[str]]:
    """Group the inputs that meet one weight in different branches, so that it is rounded once."""
    pools = {str(operand(node).name): [str(operand(node).name)] for node in products}
    first: dict[ir.Value, ir.Node] = {}
    for node in products:
        other = first.setdefault(weight_of(node), node)
        alike = matrix_of(other).shape == matrix_of(node).shape
        own, theirs = (pools[str(operand(each).name)] for each in (node, other))
        if other.graph is not node.graph and alike and own is not theirs:
            theirs += own
            pools |= dict.fromkeys(own, theirs)
    return [pool for name, pool in pools.items() if name == pool[0]]


def collect(model: ir.Model, feeds: Sequence[Arrays], method: str, threads: int | None) -> Ranges:
    """Find the channels of every product's input and, unless that is all, every range."""
    pools = _pools([node for node in weighted(model) if plain_product(node)])
    inputs = [name for pool in pools for name in pool]
    every = [*model.graph.inputs, *(y for node in model.graph for y in node.outputs)]
    floats = [str(v.name) for v in every if v.name and v.dtype == ir.DataType.FLOAT]
    # Static modes keep a Conv as it is, so they need nothing of its channels.
    flat = [node for node in weighted(model) if method == CHANNELS and is_pointwise(node)]
    images = {str(operand(node).name): channels_key(node) for node in flat}
    pools += [[key] for key in images.values()]
    observer = Observer(model, [*inputs, *(images if method == CHANNELS else floats)], threads)
    seen: dict[str, list[tuple[Array, Array]]] = {}
    sampled: dict[str, list[Array]] = {}
    convolved = {operand(node).name for node in weighted(model) if node.op_type == "Conv"}
    sums: dict[str, list[tuple[Array, int]]] = {}

    def note(name: str, rows: Array, *, sample: bool) -> None:
        seen.setdefault(name, []).append((rows.min(0), rows.max(0)))
        if sample:
            count = min(len(rows), max(_ROWS // len(feeds), 1))
            sampled.setdefault(name, []).append(rows[np.arange(count) * len(rows) // count])

    for name, value in observer.floats(feeds):
        width = value.shape[-1] if name in inputs else 1
        note(name, value.reshape(-1, width), sample=name in inputs)
        if name in images:
            note(images[name], np.moveaxis(value, 1, -1).reshape(-1, value.shape[1]), sample=True)
        if name in convolved and method != CHANNELS:
            total = value.sum((0, *range(2, value.ndim)), np.float64)
            sums.setdefault(name, []).append((total, value.size // value.shape[1]))
    tensors, channels = {}, dict[str, Channels]()
    for name, parts in seen.items():
        low, high = (float(f([f(part) for part in parts])) for f in (np.min, np.max))
        if math.isfinite(low) and math.isfinite(high):
            tensors[name] = min(low, 0.0), max(high, 0.0)
    for pool in pools:
        if found := [name for name in pool if name in tensors]:
            ends = np.concatenate([part for name in found for part in seen[name]])
            rows = np.concatenate([part for name in found for part in sampled[name]])
            channels |= dict.fromkeys(pool, _channels(ends.min(0), ends.max(0), rows))
    if method in ("entropy", "percentile"):
        tensors = _clipped(observer, feeds, tensors, method)
    means = {
        name: _short(np.sum([total for total, _ in parts], 0) / sum(count for _, count in parts))
        for name, parts in sums.items()
        if name in tensors
    }
    return Ranges(method, len(feeds), {} if method == CHANNELS else tensors, channels, means=means)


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
