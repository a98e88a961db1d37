"""Rotary positions in one kernel, in place of seven operators for the queries and for the keys.

    x * cos + concat(-x[d/2:], x[:d/2]) * sin  =  RotaryEmbedding(x, cos[:d/2], sin[:d/2])

where the two halves of cos are equal, and those of sin. The kernel does not broadcast, so
operands are expanded unless their batch and length are proved to be those of the result.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import onnx_ir as ir

from autotune.transforms.attention import opset
from autotune.transforms.attention.heads import Heads, rearrange, traced, unscaled
from autotune.transforms.attention.sizes import settle_sizes
from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import constant, kind, made_by, operand, optional, rank, scalar
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweep

_DECLINED = "no float32 heads are rotated by halves"


@dataclass(frozen=True)
class _Rotation:
    x: Heads
    cos: ir.Value
    sin: ir.Value


def fuse_rotary(model: ir.Model, settings: Settings, /) -> Outcome:
    """Fuse every rotation of queries or keys."""
    if not any(map(_match, model.graph.all_nodes())):
        return Outcome(declined=_DECLINED)
    if not opset.can_raise(model):
        return Outcome(declined=f"an operator of the model has no equal in opset {opset.OPSET}")
    settle_sizes(model)
    tables: dict[tuple[object, ...], ir.Value] = {}

    def step(node: ir.Node, emit: Emitter) -> bool:
        if (found := _match(node)) is None:
            return False
        opset.raise_opset(model)
        result = Heads(node.outputs[0], found.x.layout)
        rows = _rows(emit, found, result)
        halves = []
        for table in (found.cos, found.sin):
            key = (node.graph, table, result.layout, result.size("b"), result.size("l"))
            if key not in tables:
                tables[key] = _half(emit, table, result, rows)
            halves.append(tables[key])
        rotated = emit.op("RotaryEmbedding", rows, *halves, num_heads=result.fixed("h"))
        split = emit.reshape(rotated, 0, 0, result.fixed("h"), result.fixed("d"))
        substitute(result.value, rearrange(emit, split, "blhd", result.layout))
        return True

    return sweep(model, "rotary", step, _DECLINED)


def _rows(emit: Emitter, found: _Rotation, result: Heads) -> ir.Value:
    """Give x as [batch, position, head * feature], with the batch and length of the result."""
    x = traced(found.x, scales=False).unsplit()
    rows = x.rows(emit)
    if all(x.size(axis) == result.size(axis) for axis in "bl"):
        return rows
    for table in (found.cos, found.sin):
        shape = emit.op("Shape", _by_position(emit, table, result), end=2)
        rows = emit.op("Expand", rows, emit.op("Concat", shape, emit.ints(1), axis=0))
    return rows


def _by_position(emit: Emitter, table: ir.Value, result: Heads) -> ir.Value:
    return rearrange(emit, table, result.layout[-rank(table) :], "bld")


def _half(emit: Emitter, table: ir.Value, result: Heads, rows: ir.Value) -> ir.Value:
    """Give the first half of a table, with a row for each of `rows`."""
    bounds = emit.ints(0), emit.ints(result.fixed("d") // 2), emit.ints(2)
    half = emit.op("Slice", _by_position(emit, table, result), *bounds)
    shape = emit.op("Concat", emit.op("Shape", rows, end=2), emit.ints(1), axis=0)
    return emit.op("Expand", half, shape)


def _match(node: ir.Node) -> _Rotation | None:
    if kind(node) != "Add" or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    for kept, rotated in permutations(made_by(operand(node, i), "Mul") for i in (0, 1)):
        for i, j in ((0, 0), (0, 1), (1, 0), (1, 1)) if kept and rotated else ():
            assert kept is not None and rotated is not None
            x, tables = operand(kept, i), (operand(kept, 1 - i), operand(rotated, 1 - j))
            if rank(x) == rank(node.outputs[0]) == 4 and _swaps_halves(operand(rotated, j), x):
                return _rotation(x, *tables)
    return None


def _rotation(x: ir.Value, cos: ir.Value, sin: ir.Value) -> _Rotation | None:
    """Find the axis of heads, which is fixed and along which the tables do not vary."""
    for heads in (Heads(x, "bhld"), Heads(x, "blhd")):
        tables = [Heads(table, heads.layout[-rank(table) :]) for table in (cos, sin)]
        if heads.fixed("h") and all(
            1 <= rank(table.value) <= 4
            and (table.size("h"), table.size("d")) == (1, heads.size("d"))
            and _has_equal_halves(table.value)
            for table in tables
        ):
            return _Rotation(heads, cos, sin)
    return None


def _swaps_halves(value: ir.Value, x: ir.Value) -> bool:
    """Recognize concat(-x[d/2:], x[:d/2])."""
    join, size = made_by(value, "Concat"), (sizes(x) or [None])[-1]
    if not join or len(join.inputs) != 2 or not _is_last(join.attributes["axis"].as_int(), x):
        return False
    negation = made_by(operand(join), "Neg")
    if negation is None or not isinstance(size, int) or size % 2 or not size:
        return False
    parts = _features(operand(negation), x, size), _features(operand(join, 1), x, size)
    return parts == (range(size // 2, size), range(size // 2))


def _features(part: ir.Value, x: ir.Value, size: int) -> range | None:
    """Tell which elements of the last axis of x a Slice or a Split takes."""
    node = made_by(part, "Slice", "Split")
    if node is None or operand(node) is not x:
        return None
    if node.op_type == "Split":
        halves = len(node.outputs) == 2 and (sizes(part) or [None])[-1] == size // 2
        last = _is_last(node.attributes.get_int("axis", 0), x)
        taken = range(size // 2) if part is node.outputs[0] else range(size // 2, size)
        return taken if halves and last else None
    start, end, axis = (scalar(optional(node, i)) for i in (1, 2, 3))
    step = 1 if optional(node, 4) is None else scalar(node.inputs[4])
    if start is None or end is None or axis is None or step != 1 or not _is_last(int(axis), x):
        return None
    return range(size)[int(start) : int(end)]


def _is_last(axis: int, value: ir.Value) -> bool:
    return axis in (-1, rank(value) - 1)


def _has_equal_halves(table: ir.Value) -> bool:
    """Follow the last axis back to a constant, or to a Concat of one tensor with itself."""
    size = (sizes(table) or [None])[-1]
    while (array := constant(table)) is None:
        if join := made_by(table, "Concat"):
            twice = len(join.inputs) == 2 and join.inputs[0] is join.inputs[1]
            return twice and _is_last(join.attributes["axis"].as_int(), table)
        source = _row_source(table)
        if source is None or (sizes(source) or [None])[-1] != size:
            return False
        table = source
    first, second = np.split(array, 2, axis=-1)
    return bool(np.array_equal(first, second))


def _row_source(value: ir.Value) -> ir.Value | None:
    """Go back through an operator that treats all elements of the last axis alike."""
    if found := unscaled(value):
        return found[0]
    if node := made_by(value, "Gather"):
        return (
            None if _is_last(node.attributes.get_int("axis", 0), operand(node)) else operand(node)
        )
    node = made_by(
        value, "Cast", "Cos", "Expand", "Reshape", "Sin", "Slice", "Squeeze", "Unsqueeze"
    )
    return operand(node) if node else None
