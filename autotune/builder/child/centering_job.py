"""Sampling the inputs of a model's native layers, to fit their centering."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from autotune.builder.child.observer import Observer
from autotune.model.calibration import Centering
from autotune.model.feeds import Arrays
from autotune.native.layer import DOMAIN, Layer
from autotune.transforms.graph.emit import Array, Emitter, array, names_in
from autotune.transforms.graph.nodes import operand
from autotune.transforms.native.centering import fit_centering

# About this many rows of each feed, or all if there are fewer than twice as many.
_ROWS = 256


def collect_centering(
    model: ir.Model, layers: Mapping[str, Layer], feeds: Sequence[Arrays], threads: int | None
) -> dict[str, Centering]:
    """Fit each layer to the rows that the model's standard operators give it."""
    model = model.clone()
    native = (node for node in model.graph.all_nodes() if node.domain == DOMAIN)
    nodes = {str(node.name): node for node in native if layers[str(node.name)].can_center}
    taken = names_in(model.graph)
    sites = {
        _sample(Emitter(node, "sample", taken), layers[site].channels): site
        for site, node in nodes.items()
    }
    rows: dict[str, list[Array]] = {}
    for name, value in Observer(model, sites, threads, optimized=False).floats(feeds):
        rows.setdefault(sites[name], []).append(value)
    fitted = {
        site: fit_centering(layers[site], np.concatenate(own), array(nodes[site].inputs[1]))
        for site, own in rows.items()
    }
    return {site: own for site, own in fitted.items() if own}


def _sample(e: Emitter, channels: int) -> str:
    """Take the rows inside the graph, since all layers' whole inputs may not fit the memory.

    An odd step does not keep to a few columns of an image.
    """
    rows = e.reshape(operand(e.anchor), -1, channels)
    half = e.op("Div", e.op("Shape", rows, end=1), e.ints(2 * _ROWS))
    step = e.op("Add", e.op("Add", half, half), e.ints(1))
    sample = e.op("Slice", rows, e.ints(0), e.ints(np.iinfo(np.int64).max), e.ints(0), step)
    sample.dtype = ir.DataType.FLOAT
    return str(sample.name)
