"""A Where that only replaces NaN or infinity passes its input on.

    Where(IsNaN(x), c, x)  =  x    for finite x

This covers `nan_to_num`, and the guard that PyTorch puts after the Softmax of attention for
rows that are masked entirely. Nothing proves that x is finite: the check of the candidate does.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import kind, made_by, operand, same_shape, scalar
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.shape_rules import broadcast_size
from autotune.transforms.graph.sweep import substitute, sweeping

# A tensor that is all true or all false stays so through these.
_KEEP_TRUTH = ("Cast", "Expand", "ReduceMax", "ReduceMin", "Reshape", "Unsqueeze")
# Exporters write short tests, and a longer one would take exponential time to follow.
_MAX_DEPTH = 10


@sweeping("guard", "no Where only replaces NaN or infinity")
def drop_nan_guards(node: ir.Node, emit: Emitter) -> bool:
    """Drop every such guard."""
    if kind(node) != "Where":
        return False
    test = operand(node)
    for index, taken_when in ((1, True), (2, False)):
        x, fill = operand(node, index), operand(node, 3 - index)
        softmax = made_by(x, "Softmax")
        finite = {x, operand(softmax)} if softmax else {x}
        if _truth(test, finite, _MAX_DEPTH) is not taken_when:
            continue
        if same_shape(x, node.outputs[0]) or (_fits(test, x) and _fits(fill, x)):
            substitute(node.outputs[0], x)
            return True
    return False


def _fits(value: ir.Value, x: ir.Value) -> bool:
    """Tell whether broadcasting with the value leaves the shape of x as it is."""
    test, mine, whole = made_by(value, "IsInf", "IsNaN"), sizes(value), sizes(x)
    if mine == [] or (test is not None and operand(test) is x):
        return True
    if mine is None or whole is None or None in mine or len(mine) > len(whole):
        return False
    return all(broadcast_size(a, b) == b for a, b in zip(mine[::-1], whole[::-1], strict=False))


def _truth(test: ir.Value, finite: set[ir.Value], depth: int) -> bool | None:
    """Give what a test says everywhere if the given values are finite; None if that varies."""
    node = test.producer()
    name = kind(node)
    if node is None or not depth:
        return None
    if name in ("IsInf", "IsNaN"):
        return False if operand(node) in finite else None
    if name == "Equal":
        return _equal(operand(node), operand(node, 1), finite)
    if name not in ("And", "Not", "Or", *_KEEP_TRUTH):
        return None
    first = _truth(operand(node), finite, depth - 1)
    if name in ("And", "Or"):
        second, decisive = _truth(operand(node, 1), finite, depth - 1), name == "Or"
        return decisive if decisive in (first, second) else first if first is second else None
    return not first if name == "Not" and first is not None else first


def _equal(a: ir.Value, b: ir.Value, finite: set[ir.Value]) -> bool | None:
    for x, other in ((a, b), (b, a)):
        if x in finite and (other is x or math.isinf(scalar(other) or 0)):
            return other is x
    return None
