"""Attention as exporters spell it, in small generated models."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx

from tests.nets import FLOAT, INT64, Net, tensor
from tests.transforms.graph_checks import Feed

HEADS, SIZE = 4, 8
WIDTH = HEADS * SIZE
LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Spelling:
    """How one attention is written. The defaults are TorchScript's BERT."""

    # "divide", "split" (on queries and keys), "queries" or "none".
    scale: str = "divide"
    # "add", "subtract", "where" (builds the term), "fill" (replaces scores), "zeros" or "none".
    mask: str = "add"
    floor: float = LOWEST
    nan_guard: bool = False
    relative_bias: bool = False
    cross: bool = False
    einsum: bool = False
    single_head: bool = False
    shared_heads: int = HEADS
    normalized: bool = True
    softmax_axis: int = -1
    returns_weights: bool = False


def encoder(how: Spelling) -> onnx.ModelProto:
    """Two layers that read x, the mask and, for cross-attention, a memory."""
    net, x = Net(), "x"
    mask = _mask(net, how)
    for layer in range(2):
        rows = x
        if how.normalized:
            rows = net.op("LayerNormalization", x, net.const(np.ones(WIDTH)))
        mixed = _attend(net, how, rows, "memory" if how.cross else rows, mask)
        x = net.op("Add", net.dense(mixed, WIDTH, WIDTH), x, out="y" if layer else "")
    inputs = [
        tensor("x", ["batch", "length", WIDTH]),
        tensor("memory", ["memories", "keys", WIDTH]),
        tensor("mask", ["rows", "columns"], INT64),
    ]
    weights = [node.output[0] for node in net.nodes if node.op_type == "Softmax"]
    names = ["y", *(weights if how.returns_weights else ())]
    return net.model(inputs, [onnx.helper.make_tensor_value_info(y, FLOAT, None) for y in names])


def feed(how: Spelling, batch: int, length: int, mask: list[list[int]] | None = None) -> Feed:
    """Draw inputs. Unless a mask is given, each sample has one more padded key than the last."""
    net, keys = Net(seed=batch + length), length + 2 * how.cross
    live = np.arange(keys) < np.maximum(keys - np.arange(batch), 1)[:, None]
    return {
        "x": net.normal(batch, length, WIDTH),
        "memory": net.normal(batch, keys, WIDTH),
        "mask": np.array(live if mask is None else mask, np.int64),
    }


def _mask(net: Net, how: Spelling) -> str:
    mask = net.op("Unsqueeze", "mask", net.ints(1) if how.single_head else net.ints(1, 2))
    if how.mask in ("add", "subtract"):
        hidden = net.op("Sub", net.const(1), net.op("Cast", mask, to=FLOAT))
        return net.op("Mul", hidden, net.const(how.floor if how.mask == "add" else -how.floor))
    live = net.op("Cast", mask, to=onnx.TensorProto.BOOL)
    if how.mask == "zeros":
        length = net.op("Shape", "x", start=1, end=2)
        shape = net.op("Concat", net.op("Shape", "x", end=1), net.ints(1), length, length, axis=0)
        live = net.op("Expand", net.const(True, bool), shape)
    return live if how.mask == "fill" else net.op("Where", live, net.const(0), net.const(how.floor))


def split_heads(net: Net, x: str, heads: int) -> str:
    """Project to [batch, position, head, feature]."""
    return net.op("Reshape", net.dense(x, WIDTH, heads * SIZE), net.ints(0, 0, heads, SIZE))


def repeated(net: Net, x: str, shared: int, length: str = "") -> str:
    """Repeat the heads of [batch, head, position, feature], as `repeat_kv` does."""
    if shared in (1, HEADS):
        return x
    batch, length = net.op("Shape", x, end=1), length or net.op("Shape", x, start=2, end=3)
    target = net.op(
        "Concat", batch, net.ints(shared, HEADS // shared), length, net.ints(SIZE), axis=0
    )
    kept = net.op("Equal", target, net.ints(*[-1] * 5))
    target = net.op("Where", kept, net.ints(*[1] * 5), target)
    copies = net.op("Expand", net.op("Unsqueeze", x, net.ints(2)), target)
    return net.op(
        "Reshape", copies, net.op("Concat", batch, net.ints(HEADS), length, net.ints(SIZE), axis=0)
    )


def _attend(net: Net, how: Spelling, x: str, memory: str, mask: str) -> str:
    if how.single_head:
        q, k, v = (net.dense(each, WIDTH, WIDTH) for each in (x, memory, memory))
        k = net.op("Transpose", k, perm=[0, 2, 1])
    else:
        q = split_heads(net, x, HEADS)
        k, v = (split_heads(net, memory, how.shared_heads) for _ in range(2))
    if not (how.single_head or how.einsum):
        q, k, v = (net.op("Transpose", each, perm=[0, 2, 1, 3]) for each in (q, k, v))
        k, v = (repeated(net, each, how.shared_heads) for each in (k, v))
        k = net.op("Transpose", k, perm=[0, 1, 3, 2])
    if how.scale == "split":
        q, k = (net.op("Mul", each, net.const([SIZE**-0.25])) for each in (q, k))
    if how.scale == "queries":
        q = net.op("Mul", net.const(SIZE**-0.5), q)
    if how.einsum:
        weights = _weights(net, how, net.op("Einsum", k, q, equation="aecd,abcd->acbe"), mask)
        mixed = net.op("Einsum", weights, v, equation="acbe,aecd->abcd")
    else:
        mixed = net.op("MatMul", _weights(net, how, net.op("MatMul", q, k), mask), v)
        if how.single_head:
            return mixed
        mixed = net.op("Transpose", mixed, perm=[0, 2, 1, 3])
    return net.op("Reshape", mixed, net.ints(0, 0, WIDTH))


def _weights(net: Net, how: Spelling, scores: str, mask: str) -> str:
    if how.scale == "divide":
        scores = net.op("Div", scores, net.const(SIZE**0.5))
    if how.relative_bias:
        table, ends = net.const(net.normal(HEADS, 16, 16)), net.op("Shape", "x", start=1, end=2)
        ends = net.op("Concat", ends, ends, axis=0)
        scores = net.op("Add", net.op("Slice", table, net.ints(0, 0), ends, net.ints(1, 2)), scores)
    if how.mask == "fill":
        scores = net.op("Where", mask, scores, net.const(how.floor))
    elif how.mask != "none":
        scores = net.op("Sub" if how.mask == "subtract" else "Add", scores, mask)
    weights = net.op("Softmax", scores, axis=how.softmax_axis)
    if how.nan_guard:
        return net.op("Where", net.op("IsNaN", weights), net.const(0), weights)
    return weights
