"""Compute only the rows that are read: move a Slice or Gather up the graph.

    f(x, y)[rows]  =  f(x[rows], y[rows])

This holds along any axis that f does not mix: every axis of an elementwise operator, the rows of
a MatMul, and the axes that Softmax and normalizations do not reduce. In attention it reaches the
queries, and the keys and values stay whole. A node shrinks only if all its readers want the same
rows, so no work is done twice.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter, array
from autotune.transforms.graph.equalities import factors
from autotune.transforms.graph.nodes import (
    ELEMENTWISE,
    constant,
    is_weight,
    kind,
    operand,
    optional,
    rank,
    reduced_axes,
    scalar,
)
from autotune.transforms.graph.proved import set_sizes, sizes
from autotune.transforms.graph.shapes import OPEN_END
from autotune.transforms.graph.sweep import substitute, sweep

# For each input that has to be cut: its index, and the axis to cut.
_Cuts = dict[int, int]
# For each node that shrinks: the axis of its output, and its cuts.
_Plan = dict[ir.Node, tuple[int, _Cuts]]
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


@dataclass(frozen=True)
class _Rows:
    """What a Slice or Gather reads of its input."""

    axis: int
    # The first or last row is there even when an operand broadcasts along the axis.
    at_edge: bool
    # A Slice of a short axis can select nothing.
    may_be_none: bool = False


def push_slice(model: ir.Model, settings: Settings, /) -> Outcome:
    """Push every constant Slice and Gather up, where that shrinks a MatMul."""
    position = {node: index for index, node in enumerate(model.graph.all_nodes())}

    def step(node: ir.Node, emit: Emitter) -> bool:
        rows = _rows(node)
        plan = _plan(node, rows, position) if rows else {}
        if not rows or not any(moved.op_type in ("MatMul", "Gemm") for moved in plan):
            return False
        _apply(node, rows, plan, emit)
        return True

    return sweep(model, "rows", step, "no MatMul computes rows that a Slice or Gather then drops")


def _rows(node: ir.Node) -> _Rows | None:
    if kind(node) not in ("Gather", "Slice") or (count := rank(node.inputs[0])) < 1:
        return None
    if node.op_type == "Gather":
        at, axis = constant(node.inputs[1]), node.attributes.get_int("axis", 0) % count
        size = (sizes(node.inputs[0]) or [])[axis]
        if at is None or at.ndim > 1 or at.size >= (size if isinstance(size, int) else 2):
            return None
        return _Rows(axis, at.size == 1 and at.item() in (0, -1))
    start, end, named = (scalar(optional(node, index)) for index in (1, 2, 3))
    if start is None or end is None or named is None or (start == 0 and end >= OPEN_END):
        return None
    if optional(node, 4) is not None and scalar(node.inputs[4]) != 1:
        return None
    at_edge = (start, end) == (0, 1) or (start == -1 and end >= OPEN_END)
    some = (start == 0 and end > 0) or (start < 0 and end >= OPEN_END)
    fixed = isinstance((sizes(node.inputs[0]) or [])[int(named) % count], int)
    return _Rows(int(named) % count, at_edge, may_be_none=not (some or fixed))


def _plan(root: ir.Node, rows: _Rows, position: dict[ir.Node, int]) -> _Plan:
    """Choose the nodes that shrink, readers first."""
    plan: _Plan = {}
    wanted = {(root, 0): rows.axis}
    queue: list[tuple[int, ir.Node]] = []
    seen = set()

    def offer(value: ir.Value) -> None:
        node = value.producer()
        if node in position and node not in seen and node.graph is root.graph:
            seen.add(node)
            heapq.heappush(queue, (-position[node], node))

    offer(operand(root))
    while queue:
        _, node = heapq.heappop(queue)
        result = node.outputs[0]
        axes = {wanted.get((use.node, use.idx)) for use in result.uses()}
        if len(node.outputs) > 1 or result.is_graph_output() or len(axes) != 1:
            continue
        axis = axes.pop()
        if axis is not None and (cuts := _cuts(node, axis, rows)):
            plan[node] = axis, cuts
            for index, inner in cuts.items():
                wanted[node, index] = inner
                offer(operand(node, index))
    return plan


def _cuts(node: ir.Node, axis: int, rows: _Rows) -> _Cuts | None:
    name, count = kind(node), rank(node.outputs[0])
    if count < 1 or any(rank(value) < 0 for value in node.inputs if value is not None):
        return None
    if name in ELEMENTWISE:
        return _broadcast_cuts(node, axis, rows)
    if name == "MatMul" and min(map(rank, node.inputs)) >= 2:
        if axis < count - 2:
            return _broadcast_cuts(node, axis, rows)
        index = axis - (count - 2)
        return {index: axis - count + rank(node.inputs[index])}
    if name == "Transpose":
        return {0: node.attributes.get_ints("perm", range(count)[::-1])[axis]}
    if name == "Reshape" and rows.may_be_none:
        # A target's -1 has no solution once there are no rows.
        target = constant(node.inputs[1])
        if target is None or -1 in np.delete(target, axis):
            return None
    return {0: axis} if _keeps_axis(node, axis, count) else None


def _keeps_axis(node: ir.Node, axis: int, count: int) -> bool:
    name = kind(node)
    if name in ("Softmax", "LogSoftmax"):
        return axis != node.attributes.get_int("axis", -1) % count
    if name in _NORMS:
        shared = all(rank(value) < count - axis for value in node.inputs[1:])
        return shared and axis < node.attributes.get_int("axis", -1) % count
    if name in ("ReduceMax", "ReduceMean", "ReduceSum"):
        keeps_rank = bool(node.attributes.get_int("keepdims", 1))
        return keeps_rank and axis not in (reduced_axes(node) or [axis])
    if name == "Gemm":
        shared = rank(optional(node, 2)) < 2
        return shared and axis == 0 and not node.attributes.get_int("transA", 0)
    if name != "Reshape" or axis >= rank(node.inputs[0]):
        return False
    source, result = sizes(node.inputs[0]) or [], sizes(node.outputs[0]) or []
    spans = slice(axis), slice(axis, axis + 1), slice(axis + 1, None)
    # The element count is kept, so if two of these parts match then the third does.
    parts = ((source[span], result[span]) for span in spans)
    return sum(None not in a + b and factors(a) == factors(b) for a, b in parts) >= 2


def _broadcast_cuts(node: ir.Node, axis: int, rows: _Rows) -> _Cuts | None:
    result, cuts = sizes(node.outputs[0]) or [], {}
    for index, value in enumerate(node.inputs):
        shape = sizes(value) or []
        inner = axis - len(result) + len(shape)
        if inner < 0 or shape[inner] == 1:
            continue
        if not rows.at_edge and (shape[inner] is None or shape[inner] != result[axis]):
            return None
        cuts[index] = inner
    return cuts


def _apply(root: ir.Node, rows: _Rows, plan: _Plan, emit: Emitter) -> None:
    at = array(root.inputs[1])
    made: dict[tuple[ir.Value, int], ir.Value] = {}

    def cut(value: ir.Value, axis: int) -> ir.Value:
        if root.op_type == "Gather":
            return emit.op("Gather", value, emit.const(at.reshape(-1), np.int64), axis=axis)
        return emit.op("Slice", value, *root.inputs[1:3], emit.const([axis], at.dtype))

    for node, (axis, cuts) in reversed(plan.items()):
        emit.anchor = node
        for index, inner in cuts.items():
            value = operand(node, index)
            if value.producer() not in plan:
                if (value, inner) not in made:
                    made[value, inner] = cut(value, inner)
                node.replace_input_with(index, made[value, inner])
        if node.op_type == "Reshape":
            _retarget(node, axis, emit)
        # A later Slice must not plan with the old size.
        set_sizes(node.outputs[0], None, declare=True)
    emit.anchor = root
    result = operand(root)
    if root.op_type == "Gather" and at.ndim == 0:
        result = emit.op("Squeeze", result, emit.ints(rows.axis))
    substitute(root.outputs[0], result)


def _retarget(node: ir.Node, axis: int, emit: Emitter) -> None:
    """Make a Reshape take the cut axis from its input."""
    here = np.arange(rank(node.outputs[0])) == axis
    target = operand(node, 1)
    if is_weight(target) and not node.attributes.get_int("allowzero", 0):
        node.replace_input_with(1, emit.const(np.where(here, 0, array(target)), np.int64))
    else:
        size = emit.op("Shape", node.inputs[0], start=axis, end=axis + 1)
        node.replace_input_with(1, emit.op("Where", emit.const(here, np.bool_), size, target))
