"""Test on each run whether the inputs are as small as those on which rounding was measured.

A large offset or scale in an input takes the bits that its signal needs. Without this test, the
layers that suffer from it would have to stay in float on all inputs.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter


def share_of_bounds(graph: ir.Graph, bounds: Mapping[str, float]) -> ir.Value | None:
    """Add a scalar that is over 1 if an input has a magnitude beyond its bound."""
    bounded = [x for x in graph.inputs if x.name in bounds and x.dtype == ir.DataType.FLOAT]
    if missing := bounds.keys() - {x.name for x in bounded}:
        raise ValueError(f"the recipe has a bound for '{min(missing)}', which is no float32 input")
    if not bounded:
        return None
    emit = Emitter(graph[0], "guard")
    peaks = [emit.op("ReduceMax", emit.op("Abs", x), keepdims=0) for x in bounded]
    shares = [
        emit.op("Div", peak, emit.const(bounds[str(x.name)]))
        for x, peak in zip(bounded, peaks, strict=True)
    ]
    return emit.op("Max", *shares) if shares[1:] else shares[0]
