"""Take a maximum before the activation, which then runs on a few values instead of all.

    f rising:                max f(x)  =  f(max x)
    f falling, then rising:  max f(x)  =  max(f(min x), f(max x))

GELU and HardSwish are of the second kind. The reduction also moves above a bias that is
constant along the reduced axes, and above a Squeeze, to read the producer's output directly.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import (
    attributes_of,
    constant,
    kind,
    made_by,
    only_reader,
    operand,
    optional,
    rank,
    reduced_axes,
)
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweep
from autotune.transforms.rewrites.fuse_gelu import Gelu, emit_gelu, match_gelu

_RISING = ("Erf", "Exp", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")
_FALLING_FIRST = ("Abs", "FastGelu", "Gelu", "HardSwish", "Mish")


def pool_first(model: ir.Model, settings: Settings, /) -> Outcome:
    """Move every global maximum above the activation that feeds it."""
    gelus: dict[ir.Value, Gelu] = {}

    def step(node: ir.Node, emit: Emitter) -> bool:
        if found := match_gelu(node):
            gelus[found.result] = found
        axes = _pooled_axes(node)
        if not axes or only_reader(operand(node)) is not node:
            return False
        producer = operand(node).producer()
        activation: Callable[[ir.Value], ir.Value]
        if gelu := gelus.get(operand(node)):
            x, rising, activation = gelu.x, False, partial(emit_gelu, model, emit, tanh=gelu.tanh)
        elif producer and kind(producer) in _RISING + _FALLING_FIRST and len(producer.inputs) == 1:
            x, rising = operand(producer), producer.op_type in _RISING
            attributes = attributes_of(producer)
            activation = partial(emit.op, producer.op_type, domain=producer.domain, **attributes)
        else:
            return False
        y = activation(_extreme("ReduceMax", x, axes, emit))
        if not rising:
            y = emit.op("Max", y, activation(_extreme("ReduceMin", x, axes, emit)))
        shape = sizes(operand(node)) or []
        if node.op_type == "ReduceMax" and not all(isinstance(shape[a], int) for a in axes):
            y = _unless_empty(y, emit)
        if not node.attributes.get_int("keepdims", 1):
            y = emit.op("Squeeze", y, emit.ints(*axes))
        substitute(node.outputs[0], y)
        return True

    return sweep(model, "pool", step, "no global maximum is taken of an activation")


def _pooled_axes(node: ir.Node) -> list[int] | None:
    if kind(node) not in ("GlobalMaxPool", "ReduceMax") or operand(node).dtype != ir.DataType.FLOAT:
        return None
    if node.op_type == "GlobalMaxPool":
        return list(range(2, rank(node.inputs[0])))
    return reduced_axes(node)


def _unless_empty(y: ir.Value, emit: Emitter) -> ir.Value:
    """The maximum over an empty axis is minus infinity, whatever the activation makes of that."""
    reduction = y.producer()
    while reduction is not None and reduction.op_type != "ReduceMax":
        reduction = operand(reduction).producer()
    assert reduction is not None
    empty = emit.op("Equal", emit.op("Size", reduction.inputs[0]), emit.const(0, np.int64))
    return emit.op("Where", empty, emit.const(-np.inf), y)


def _extreme(reduction: str, x: ir.Value, axes: list[int], emit: Emitter) -> ir.Value:
    """Reduce `x`, keeping its rank, as far up the graph as gives the same result."""
    if node := made_by(x, "Add"):
        for inner, other in (node.inputs, node.inputs[::-1]):
            bias = constant(other)
            if inner is not None and bias is not None and rank(inner) == rank(x):
                shape = (1,) * (rank(x) - bias.ndim) + bias.shape
                if all(shape[axis] == 1 for axis in axes):
                    return emit.op("Add", _extreme(reduction, inner, axes, emit), other)
    if (node := made_by(x, "Squeeze")) and (dropped := constant(optional(node, 1))) is not None:
        count = rank(x) + dropped.size
        kept = [axis for axis in range(count) if axis not in dropped % count]
        inner = _extreme(reduction, operand(node), [kept[axis] for axis in axes], emit)
        return emit.op("Squeeze", inner, node.inputs[1])
    return emit.op(reduction, x, emit.ints(*axes))
