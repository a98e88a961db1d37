"""Compute no key and no value for the padding at the end of a batch.

    softmax(Q K^T + M) V  =  softmax(Q K[:n]^T + M[:, :n]) V[:n]

where every column of M from n on lies so far below the largest of its row that no score can make
up for it. `transforms.padding.bounds` says how far that is, and the graph finds n from M on each
run. Every query is still answered, so the padded rows of the output stay too.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import kind, made_by, only_reader, operand, rank, scalar
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.shapes import OPEN_END
from autotune.transforms.graph.sweep import sweep
from autotune.transforms.padding.bounds import GAP, LARGEST, Bounds
from autotune.transforms.rewrites.attention import KEYS, VALUES, Projection, projection

# Lies between the two levels of the usual masks, the mildest of which is -10000.
_MASKED = -9000.0
_MOVES = ("Expand", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class _Attention:
    """`add` joins the scores, which are its input number `side`, with the mask."""

    add: ir.Node
    side: int
    keys: Projection
    values: Projection

    @property
    def mask(self) -> ir.Value:
        return operand(self.add, 1 - self.side)


def skip_masked_keys(model: ir.Model, settings: Settings, /) -> Outcome:
    """Shorten the keys and values of every attention that adds a computed mask to its scores."""
    bounds, declined = Bounds(), "no attention adds a mask of padding"
    sites: dict[ir.Node, _Attention] = {}
    # How far below the largest of its row an element of each mask has to be.
    gaps: dict[ir.Value, float] = {}
    for node in model.graph.all_nodes():
        if (found := _match(node)) is None:
            continue
        step, gap = _step(found.mask), 2 * LARGEST
        if step is None or step < gap:
            gap = min(2 * bounds.magnitude(operand(found.add, found.side)) + GAP, gap)
        if step is not None and step < gap:
            declined = f"the scores of Softmax '{node.name}' may make up for its mask of {-step:g}"
            continue
        sites[node], gaps[found.mask] = found, max(gap, gaps.get(found.mask, 0))
    cuts: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}

    def rewrite(node: ir.Node, emit: Emitter) -> bool:
        if (found := sites.get(node)) is None:
            return False
        if found.mask not in cuts:
            cuts[found.mask] = _cut(emit, found.mask, gaps[found.mask])
        _shorten(emit, found, *cuts[found.mask])
        return True

    return sweep(model, "unmasked", rewrite, declined, reorders=True)


def _match(node: ir.Node) -> _Attention | None:
    if kind(node) != "Softmax" or node.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    add, mixing = made_by(operand(node), "Add"), only_reader(node.outputs[0])
    if not (add and only_reader(add.outputs[0]) and mixing and kind(mixing) == "MatMul"):
        return None
    side = int(_scores(operand(add)) is None)
    scores, mask = _scores(operand(add, side)), operand(add, 1 - side)
    if scores is None or operand(mixing) is not node.outputs[0] or mask.dtype != ir.DataType.FLOAT:
        return None
    keys, values = projection(operand(scores, 1)), projection(operand(mixing, 1))
    if not (keys and values and (keys.order, values.order) == (KEYS, VALUES)):
        return None
    source = mask.producer()
    if source is None or not 1 <= rank(mask) <= 4 or isinstance((sizes(mask) or [0])[-1], int):
        return None
    if any(each.graph is not node.graph for each in (source, keys.product, values.product)):
        return None
    return _Attention(add, side, keys, values)


def _scores(value: ir.Value) -> ir.Node | None:
    """Find the product of queries and keys behind any scalar factors."""
    while only_reader(value) and (node := made_by(value, "Mul", "Div")) and scalar(node.inputs[1]):
        value = operand(node)
    return made_by(value, "MatMul") if only_reader(value) and rank(value) == 4 else None


def _step(mask: ir.Value) -> float | None:
    """Find a number of which the mask holds only whole multiples, if the graph shows one."""
    while node := made_by(mask, *_MOVES):
        mask = operand(node)
    if node := made_by(mask, "Where"):
        levels = [scalar(value) for value in node.inputs[1:]]
        other = levels[levels[0] == 0] if 0 in levels else None
        return abs(other) if other else None
    if node := made_by(mask, "Mul"):
        for flags, factor in (node.inputs, node.inputs[::-1]):
            if flags is not None and (step := scalar(factor)) and _is_whole(flags):
                return abs(step)
    return None


def _is_whole(value: ir.Value) -> bool:
    if (number := scalar(value)) is not None:
        return number.is_integer()
    if value.dtype is not None and (value.dtype.is_integer() or value.dtype == ir.DataType.BOOL):
        return True
    if node := made_by(value, "Sub"):
        return _is_whole(operand(node)) and _is_whole(operand(node, 1))
    node = made_by(value, "Cast", *_MOVES)
    return node is not None and _is_whole(operand(node))


def _cut(emit: Emitter, mask: ir.Value, gap: float) -> tuple[ir.Value, ir.Value]:
    """Count the columns that can get any weight, and cut the mask to them."""
    if (_step(mask) or 0) >= -_MASKED:
        # Whatever passes this test is a whole step above whatever fails it.
        live = emit.op("Greater", mask, emit.const(_MASKED))
    else:
        floor = emit.op("Sub", emit.op("ReduceMax", mask, emit.ints(-1)), emit.const(gap))
        live = emit.op("Not", emit.op("Less", mask, floor))
    end = _live_columns(emit, live)
    # A mask that broadcasts has one column, and then stands for every key.
    broadcasts = emit.op("Equal", emit.op("Shape", mask, start=-1), emit.ints(1))
    end = emit.op("Where", broadcasts, emit.ints(OPEN_END), end)
    return end, emit.op("Slice", mask, emit.ints(0), end, emit.ints(-1))


def _live_columns(emit: Emitter, live: ir.Value) -> ir.Value:
    """Count the columns up to the last that is true in any row, as a vector of one.

    A row that is all false attends to everything alike, so it keeps every column.
    """
    flags = emit.op("Cast", live, to=ir.DataType.INT32)
    last = emit.op("ArgMax", flags, axis=-1, select_last_index=1)
    rows = emit.op("Concat", emit.reshape(last, -1), emit.ints(0), axis=0)
    return emit.op("Add", emit.op("ReduceMax", rows), emit.ints(1))


def _shorten(emit: Emitter, found: _Attention, end: ir.Value, mask: ir.Value) -> None:
    found.add.replace_input_with(1 - found.side, mask)
    sources = dict.fromkeys((found.keys.x, found.values.x))
    rows = {x: emit.op("Slice", x, emit.ints(0), end, emit.ints(1)) for x in sources}
    for each in (found.keys, found.values):
        each.product.replace_input_with(0, rows[each.x])
        each.reshape.replace_input_with(1, emit.ints(0, 0, *each.bias.shape))
        each.reshape.attributes.pop("allowzero", None)
