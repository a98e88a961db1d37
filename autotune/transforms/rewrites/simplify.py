"""Remove nodes that provably do nothing, and arithmetic on shapes that are already known.

An Expand, Reshape, Slice or Cast that keeps its input's shape and type goes, as do x + 0 and
x * 1. A computed Reshape target becomes a constant where 0 (copy the axis) or -1 can stand for
its free axes. Tensors that hold the same sizes are computed once.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph import shapes
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import (
    constant,
    is_weight,
    kind,
    made_by,
    operand,
    optional,
    same_shape,
    scalar,
)
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweep

_NEUTRAL = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0, "Pow": 1.0}


def simplify(model: ir.Model, settings: Settings, /) -> Outcome:
    """Drop needless nodes everywhere."""
    contents = shapes.infer(model)
    first: dict[Any, ir.Value] = {}

    def step(node: ir.Node, emit: Emitter) -> bool:
        result = node.outputs[0]
        if result.is_graph_output():
            return False
        same = _unchanged_input(node)
        if same is None and result in contents and None not in contents[result].flat:
            held = contents[result]
            same = first.setdefault((node.graph, result.dtype, held.shape, *held.flat), result)
        if same is not None and same is not result:
            substitute(result, same)
            return True
        return kind(node) == "Reshape" and (_swap_axes(node, emit) or _fix_target(node, emit))

    return sweep(model, "simple", step, "no node is needless and no computed shape is known")


def _unchanged_input(node: ir.Node) -> ir.Value | None:
    name, result = kind(node), node.outputs[0]
    if name == "Cast":
        return operand(node) if operand(node).dtype == node.attributes.get_int("to") else None
    if name in _NEUTRAL:
        for index in (0, 1) if name in ("Add", "Mul") else (0,):
            x = operand(node, index)
            if scalar(node.inputs[1 - index]) == _NEUTRAL[name] and same_shape(x, result):
                return x
    if name == "Slice" and optional(node, 4) is not None:
        steps = constant(node.inputs[4])
        if steps is None or (steps != 1).any():
            return None
    if name in ("Expand", "Reshape", "Slice") and same_shape(operand(node), result):
        return operand(node)
    return None


def _swap_axes(node: ir.Node, emit: Emitter) -> bool:
    """Reshape to three axes, swap the last two and reshape back: one Transpose."""
    swap = made_by(operand(node), "Transpose")
    if swap is None or tuple(swap.attributes.get_ints("perm", ())) != (0, 2, 1):
        return False
    merge = made_by(operand(swap), "Reshape")
    if merge is None:
        return False
    before, middle, after = map(sizes, (operand(merge), operand(swap), node.outputs[0]))
    if not (before and middle and after) or None in before or before[-2:] != middle[-2:]:
        return False
    if after != [*before[:-2], before[-1], before[-2]]:
        return False
    last = len(before) - 1
    substitute(node.outputs[0], emit.transpose(operand(merge), *range(last - 1), last, last - 1))
    return True


def _fix_target(node: ir.Node, emit: Emitter) -> bool:
    source, result = sizes(operand(node)) or [], sizes(node.outputs[0])
    if is_weight(node.inputs[1]) or result is None or 0 in result:
        return False
    free = [i for i, size in enumerate(result) if not isinstance(size, int)]
    copied = all(i < len(source) and source[i] == result[i] is not None for i in free)
    # 0 and -1 are never mixed: -1 has no solution once a copied axis is empty.
    if not copied and len(free) > 1:
        return False
    target = [size if isinstance(size, int) else 0 if copied else -1 for size in result]
    node.replace_input_with(1, emit.ints(*target))
    node.attributes.pop("allowzero", None)
    return True
