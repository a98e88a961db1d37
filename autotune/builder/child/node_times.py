"""What quantizing a node saves on this processor, timed alone on the input that it really has."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from autotune.builder.child.observer import Observer
from autotune.builder.child.sessions import open_graph
from autotune.measure.worker import end_profile, time_call
from autotune.model.calibration import Channels, Ranges
from autotune.model.feeds import Arrays
from autotune.transforms.graph.nodes import is_weight, operand
from autotune.transforms.quantization import gates
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.sites import plain_product, size_of, weight_of, weighted

_RUNS = 5


class NodeTimer:
    """Times nodes in the builder process, on the inputs that they had on one feed."""

    def __init__(self, model: ir.Model, feed: Arrays, threads: int | None) -> None:
        self._model = model
        self._threads = threads
        nodes = [node for node in weighted(model) if node.graph is model.graph]
        observer = Observer(model, [name for node in nodes for name in _fed(node)], threads)
        observer.run(feed)
        start = time.perf_counter()
        self._values = observer.run(feed)
        self.run_seconds = time.perf_counter() - start

    def savings(
        self, schemes: Sequence[Scheme], sites: Sequence[Sequence[ir.Node]], end: float
    ) -> list[dict[str, float]]:
        """Give the seconds saved by node for each scheme. Equal nodes are timed once."""
        alike: dict[str, list[ir.Node]] = {}
        for node in dict.fromkeys(node for nodes in sites for node in nodes):
            if node.graph is self._model.graph and node.op_type in gates.OPERATORS:
                shapes = [self._values[name].shape for name in _fed(node)]
                attributes = sorted((k, str(a.value)) for k, a in node.attributes.items())
                key = f"{node.op_type} {shapes} {weight_of(node).shape} {attributes}"
                alike.setdefault(key, []).append(node)
        saved: list[dict[str, float]] = [{} for _ in schemes]
        for nodes in sorted(alike.values(), key=lambda nodes: -len(nodes) * size_of(nodes[0])):
            for scheme, wanted, found in zip(schemes, sites, saved, strict=True):
                if time.monotonic() < end and (own := [node for node in nodes if node in wanted]):
                    seconds = self._saving(own[0], scheme)
                    found.update({str(node.name): seconds for node in own})
        return saved

    def _saving(self, node: ir.Node, scheme: Scheme) -> float:
        # Integer convolutions pass integers to each other, so their conversions mostly vanish.
        core = scheme.static and node.op_type == "Conv"
        feed = {name: self._values[name] for name in _fed(node)}
        forms = [gates.alone(self._model, node, s, _any_ranges(node, feed)) for s in (None, scheme)]
        sessions = [open_graph(form, self._threads, profile=core) for form in forms]
        runs = [[time_call(session.run, None, feed) for session in sessions] for _ in range(_RUNS)]
        exact, rounded = map(_longest_conv, sessions) if core else map(min, zip(*runs, strict=True))
        return float(exact - rounded)


def _fed(node: ir.Node) -> list[str]:
    return [str(x.name) for x in node.inputs if x is not None and not is_weight(x)]


def _any_ranges(node: ir.Node, feed: Arrays) -> Ranges:
    """Time does not depend on the ranges, so the probe can come before range calibration."""
    first, last = str(operand(node).name), str(node.outputs[0].name)
    channels = {}
    if plain_product(node) and first in feed:
        # Uneven peaks, so that smoothing and outliers take the time that they usually do.
        peaks = (100.0, *[1.0] * (feed[first].shape[-1] - 1))
        channels[first] = Channels(peaks, peaks, peaks, (), "")
    return Ranges(tensors=dict.fromkeys((first, last), (-1.0, 1.0)), channels=channels)


def _longest_conv(session: Any) -> float:
    times: dict[str, list[float]] = {}
    for node in (node for run in end_profile(session) for node in run["nodes"]):
        if "Conv" in node["op_type"]:
            times.setdefault(node["name"], []).append(node["seconds"])
    return max(map(min, times.values()), default=0.0)
