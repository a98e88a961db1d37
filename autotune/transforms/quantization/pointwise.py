"""1x1 convolutions as products, since the runtime's dynamic int8 Conv is slower than float.

    Conv(x, W)  =  channels_first(channels_last(x) @ W')

Each position then is a row with a scale of its own. The runtime cancels the transpositions
between two such layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from autotune.model.calibration import Ranges
from autotune.transforms.graph.emit import Emitter, array
from autotune.transforms.graph.nodes import operand, optional
from autotune.transforms.quantization.sites import sharing, weight_of


def is_pointwise(node: ir.Node) -> bool:
    """Tell whether a site is a Conv that multiplies each position by one matrix."""
    attributes = node.attributes
    return (
        node.op_type == "Conv"
        and {*array(weight_of(node)).shape[2:], *attributes.get_ints("strides", [1])} == {1}
        and attributes.get_int("group", 1) == 1
        and not any(attributes.get_ints("pads", []))
    )


def channels_key(node: ir.Node) -> str:
    """Name the statistics of a Conv's input, whose channels are its second axis."""
    return f"{operand(node).name}[1]"


def as_products(nodes: Sequence[ir.Node], ranges: Ranges) -> tuple[list[ir.Node], Ranges]:
    """Replace the convolutions by MatMul nodes. Give those, and ranges that cover their inputs."""
    products, channels = [], dict(ranges.channels)
    for group in sharing(nodes, operand):
        last = array(weight_of(group[0])).ndim - 1
        rows = Emitter(group[0], "rows").transpose(operand(group[0]), 0, *range(2, last + 1), 1)
        if found := channels.get(channels_key(group[0])):
            channels[str(rows.name)] = found
        for node in group:
            emit, weight = Emitter(node, "pointwise"), array(weight_of(node))
            y = emit.op("MatMul", rows, emit.const(weight.reshape(len(weight), -1).T))
            products.append(y.producer())
            emit.replace(emit.transpose(emit.plus(y, optional(node, 2)), 0, last, *range(1, last)))
    return [node for node in products if node], replace(ranges, channels=channels)
