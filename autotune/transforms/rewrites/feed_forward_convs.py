"""A feed-forward block as 1x1 convolutions over one row of pixels.

    f(x @ A + a) @ B + b  =  Conv(f(Conv(x, A, a)), B, b)

On some processors the runtime's channel-blocked convolution is nearer to the peak than its matrix
product, and it adds the bias in the same pass. One product alone loses that to its two changes of
layout. In a whole block only the narrow input and output change theirs. `f` may be any elementwise
function, also of several products of `x`, as a gated block's is.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.nodes import (
    ELEMENTWISE,
    attributes_of,
    constant,
    is_weight,
    kind,
    only_reader,
    operand,
    optional,
    per_channel,
    rank,
)
from autotune.transforms.graph.pixels import as_pixels, as_rows
from autotune.transforms.graph.sweep import substitute, sweeping

# The runtime blocks channels by 8 or 16, and leaves a Conv with other numbers to a slower kernel.
_BLOCK = 16
_MAX_NODES = 16


@dataclass(frozen=True)
class _Dense:
    """A product with weights, and its `result` after any bias."""

    x: ir.Value
    filters: Array
    bias: Array | None
    result: ir.Value

    def as_conv(self, emit: Emitter, pixels: ir.Value) -> ir.Value:
        bias = [] if self.bias is None else [emit.const(self.bias)]
        return emit.op("Conv", pixels, emit.const(self.filters[..., None, None]), *bias)


@sweeping("feed_forward", "no two products have only an elementwise function between them")
def feed_forward_convs(node: ir.Node, emit: Emitter) -> bool:
    """Rewrite the block that ends in this product."""
    if (last := _dense(node)) is None or (block := _block(last)) is None:
        return False
    firsts, between = block
    pixels, leading = as_pixels(emit, firsts[0].x, firsts[0].filters.shape[1])
    moved = {first.result: first.as_conv(emit, pixels) for first in firsts}
    for inner in between:
        inputs = [x and (moved.get(x) or _by_channel(emit, x)) for x in inner.inputs]
        own = attributes_of(inner)
        moved[inner.outputs[0]] = emit.op(inner.op_type, *inputs, domain=inner.domain, **own)
    y = last.as_conv(emit, moved[last.x])
    substitute(last.result, as_rows(emit, y, leading, len(last.filters)))
    return True


def _dense(node: ir.Node) -> _Dense | None:
    """Weights that another node reads too would be stored twice."""
    if kind(node) not in ("MatMul", "Gemm") or len(operand(node, 1).uses()) > 1:
        return None
    weight, own, result = constant(node.inputs[1]), attributes_of(node), node.outputs[0]
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32 or rank(result) < 2:
        return None
    scaled = own.get("alpha", 1) != 1 or own.get("beta", 1) != 1
    if scaled or own.get("transA") or any(size % _BLOCK or not size for size in weight.shape):
        return None
    filters, count = weight if own.get("transB") else weight.T, rank(result)
    if (given := optional(node, 2)) is not None:
        bias = per_channel(given, count, -1, len(filters))
        return None if bias is None else _Dense(operand(node), filters, bias, result)
    if (add := only_reader(result)) and kind(add) == "Add":
        bias = per_channel(add.inputs[add.inputs[0] is result], count, -1, len(filters))
        if bias is not None:
            return _Dense(operand(node), filters, bias, add.outputs[0])
    return _Dense(operand(node), filters, None, result)


def _block(last: _Dense) -> tuple[list[_Dense], list[ir.Node]] | None:
    """Find the products that begin a block, and in their order the nodes between."""
    firsts: dict[ir.Value, _Dense] = {}
    between: dict[ir.Value, ir.Node] = {}
    width, count = last.filters.shape[1], rank(last.x)

    def follows(value: ir.Value | None, depth: int) -> bool:
        if value is None or value in firsts or value in between:
            return True
        if is_weight(value):
            return per_channel(value, count, -1, width) is not None
        if (node := value.producer()) is None or node.graph is not last.result.graph or not depth:
            return False
        products = filter(None, (node, *(x.producer() for x in node.inputs if x)))
        if first := next((d for d in map(_dense, products) if d and d.result is value), None):
            firsts[value] = first
            return bool(len(first.filters) == width)
        if kind(node) in ELEMENTWISE and all(follows(x, depth - 1) for x in node.inputs):
            between[value] = node
        return value in between

    if not follows(last.x, _MAX_NODES) or len({first.x for first in firsts.values()}) != 1:
        return None
    # Anything else that reads a value of the block would keep its products alive.
    inner, own = [*firsts, *between], {*between.values()}
    outside = [reader for value in inner for reader in value.consumers() if reader not in own]
    if len(outside) > 1 or any(value.is_graph_output() for value in inner):
        return None
    return [*firsts.values()], [*between.values()]


def _by_channel(emit: Emitter, weight: ir.Value) -> ir.Value:
    """A scalar stays as it is, or the runtime would not recognize a GELU."""
    given = constant(weight)
    assert given is not None
    scalar = given.shape in ((), (1,))
    return weight if scalar else emit.const(given.reshape(-1, 1, 1), given.dtype)
