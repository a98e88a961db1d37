"""What quantizing a node saves on this processor, timed alone on the input that it really has."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir

from autotune.builder.child.observer import Observer
from autotune.builder.child.peak_rates import memory_rate
from autotune.builder.child.sessions import open_graph
from autotune.measure.worker import end_profile, time_call
from autotune.model.calibration import Channels, Ranges
from autotune.model.feeds import Arrays
from autotune.transforms.graph.nodes import is_weight, operand
from autotune.transforms.quantization import gates
from autotune.transforms.quantization.pointwise import channels_key, is_pointwise
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.sites import (
    PRODUCTS,
    plain_product,
    size_of,
    weight_of,
    weighted,
)

_MOST_RUNS = 12
# A node that has run this long in float, after its first run, is timed well enough.
_ENOUGH_SECONDS = 0.02
# Weights of more bytes than this do not stay in the caches from one run to the next.
_CACHED_BYTES = 32 << 20


class NodeTimer:
    """Times nodes in the builder process, on the inputs that they had on one feed."""

    def __init__(self, model: ir.Model, feed: Arrays, threads: int | None) -> None:
        self._model = model
        self._threads = threads
        observer = Observer(model, [name for n in weighted(model) for name in _fed(n)], threads)
        self._values = observer.run(feed)
        self.run_seconds = min(run[0] for run in _runs([observer.run], feed))
        read = sum(4 * size_of(node) for node in weighted(model) if node.op_type != "Gather")
        self._memory_rate = memory_rate() if read > _CACHED_BYTES else math.inf

    def savings(
        self, schemes: Sequence[Scheme], sites: Sequence[Sequence[ir.Node]], end: float
    ) -> list[dict[str, float]]:
        """Give the seconds saved by node for each scheme. Equal nodes are timed once."""
        alike: dict[str, list[ir.Node]] = {}
        for node in dict.fromkeys(node for nodes in sites for node in nodes):
            if all(name in self._values for name in _fed(node)):
                shapes = [self._values[name].shape for name in _fed(node)]
                attributes = sorted((k, str(a.value)) for k, a in node.attributes.items())
                key = f"{node.op_type} {shapes} {weight_of(node).shape} {attributes}"
                alike.setdefault(key, []).append(node)
        saved: list[dict[str, float]] = [{} for _ in schemes]
        for nodes in sorted(alike.values(), key=lambda nodes: -len(nodes) * size_of(nodes[0])):
            if time.monotonic() > end:
                break
            own = [[node for node in nodes if node in wanted] for wanted in sites]
            used = [scheme for scheme, each in zip(schemes, own, strict=True) if each]
            seconds = self._savings(nodes[0], used)
            for scheme, each, found in zip(schemes, own, saved, strict=True):
                found.update({str(n.name): seconds[scheme] + self._unread(n, scheme) for n in each})
        return saved

    def _unread(self, node: ir.Node, scheme: Scheme) -> float:
        """Give the seconds saved on weights that are in the cache alone, and not in the model."""
        size = size_of(node)
        if node.op_type not in PRODUCTS or scheme.mode == "float16" or 4 * size > _CACHED_BYTES:
            return 0
        bits = scheme.bits if scheme.mode == "weight_only" else 8
        return size * (4 - bits / 8) / self._memory_rate

    def _savings(self, node: ir.Node, schemes: Sequence[Scheme]) -> dict[Scheme, float]:
        # Integer convolutions pass integers to each other, so their conversions mostly vanish.
        cores = [scheme for scheme in schemes if scheme.static and node.op_type == "Conv"]
        whole = [scheme for scheme in schemes if scheme not in cores]
        return self._in_turns(node, cores, core=True) | self._in_turns(node, whole, core=False)

    def _in_turns(
        self, node: ir.Node, schemes: Sequence[Scheme], *, core: bool
    ) -> dict[Scheme, float]:
        if not schemes:
            return {}
        feed = {name: self._values[name] for name in _fed(node)}
        ranges, forms = _any_ranges(node, feed), {s: _form(node, s) for s in schemes}
        distinct = [None, *dict.fromkeys(forms.values())]
        models = (gates.alone(self._model, node, form, ranges) for form in distinct)
        sessions = [open_graph(model, self._threads, profile=core) for model in models]
        runs = _runs([partial(session.run, None) for session in sessions], feed)
        least = map(_longest_conv, sessions) if core else map(min, zip(*runs, strict=True))
        seconds = dict(zip(distinct, least, strict=True))
        return {scheme: float(seconds[None] - seconds[form]) for scheme, form in forms.items()}


def _runs(calls: Sequence[Callable[[Arrays], object]], feed: Arrays) -> list[list[float]]:
    """Time some calls in turns, at least twice."""
    runs: list[list[float]] = []
    while len(runs) < _MOST_RUNS and sum(run[0] for run in runs[1:]) < _ENOUGH_SECONDS:
        runs.append([time_call(call, feed) for call in calls])
    return runs


def _form(node: ir.Node, scheme: Scheme) -> Scheme:
    """Drop the settings that only products have, so that other nodes are timed once a mode."""
    if node.op_type in PRODUCTS or (scheme.pointwise and is_pointwise(node)):
        # After a rotation, few products need outliers.
        return replace(scheme, outliers=0) if scheme.rotation else scheme
    return replace(scheme, per_row=False, smoothing=0, outliers=0, rotation=0, bits=8)


def _fed(node: ir.Node) -> list[str]:
    return [str(x.name) for x in node.inputs if x is not None and not is_weight(x)]


def _any_ranges(node: ir.Node, feed: Arrays) -> Ranges:
    """Time does not depend on the ranges, so the probe can come before range calibration."""
    first, last = str(operand(node).name), str(node.outputs[0].name)
    channels = {}
    if plain_product(node) or is_pointwise(node):
        key, axis = (channels_key(node), 1) if node.op_type == "Conv" else (first, -1)
        # Uneven peaks, so that smoothing and outliers take the time that they usually do.
        peaks = (100.0, *[1.0] * (feed[first].shape[axis] - 1)) if first in feed else ()
        channels = {key: Channels(peaks, peaks, peaks, (), "")} if peaks else {}
    return Ranges(tensors=dict.fromkeys((first, last), (-1.0, 1.0)), channels=channels)


def _longest_conv(session: Any) -> float:
    times: dict[str, list[float]] = {}
    for node in (node for run in end_profile(session) for node in run["nodes"]):
        if "Conv" in node["op_type"]:
            times.setdefault(node["name"], []).append(node["seconds"])
    return max(map(min, times.values()), default=0.0)
