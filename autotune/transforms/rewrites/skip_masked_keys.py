"""Compute no key and no value for the padding at the end of a batch.

    softmax(Q K^T + M) V  =  softmax(Q K[:n]^T + M[:, :n]) V[:n]

where every column of M from n on is so low that its weights are exactly zero. The graph finds n
from M on each run. Every query is still answered, so the padded rows of the output stay too.
"""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.emit import Emitter
from autotune.transforms.rewrites.attention import KEYS, VALUES, live_columns, projection
from autotune.transforms.rewrites.sweep import (
    kind,
    made_by,
    only_reader,
    operand,
    rank,
    scalar,
    sweep,
)
from autotune.transforms.shapes import OPEN_END, sizes

# The mildest mask in use is -10000, and no score comes within thousands of making up for it.
_MASKED = -9000.0
_Cuts = dict[ir.Value, tuple[ir.Value, ir.Value]]


def skip_masked_keys(model: ir.Model, settings: Settings, /) -> Outcome:
    """Shorten the keys and values of every attention that adds a computed mask to its scores."""
    step = partial(_rewrite, {})
    return sweep(model, "unmasked", step, "no attention adds a mask of padding", reorders=True)


def _rewrite(cuts: _Cuts, node: ir.Node, emit: Emitter) -> bool:
    if kind(node) != "Softmax" or node.attributes.get_int("axis", -1) not in (-1, 3):
        return False
    add, mixing = made_by(operand(node), "Add"), only_reader(node.outputs[0])
    if not (add and only_reader(add.outputs[0]) and mixing and kind(mixing) == "MatMul"):
        return False
    side = int(_scores(operand(add)) is None)
    scores, mask = _scores(operand(add, side)), operand(add, 1 - side)
    if scores is None or operand(mixing) is not node.outputs[0] or mask.dtype != ir.DataType.FLOAT:
        return False
    keys, values = projection(operand(scores, 1)), projection(operand(mixing, 1))
    if not (keys and values and (keys.order, values.order) == (KEYS, VALUES)):
        return False
    source = mask.producer()
    if source is None or rank(mask) < 1 or isinstance((sizes(mask) or [0])[-1], int):
        return False
    if any(each.graph is not node.graph for each in (source, keys.product, values.product)):
        return False

    if mask not in cuts:
        # A mask that broadcasts has one column, and then stands for every key.
        end = live_columns(emit, emit.op("Greater", mask, emit.const(_MASKED)))
        broadcasts = emit.op("Equal", emit.op("Shape", mask, start=-1), emit.ints(1))
        end = emit.op("Where", broadcasts, emit.ints(OPEN_END), end)
        cuts[mask] = end, emit.op("Slice", mask, emit.ints(0), end, emit.ints(-1))
    end, short = cuts[mask]
    add.replace_input_with(1 - side, short)
    sources = dict.fromkeys((keys.x, values.x))
    rows = {x: emit.op("Slice", x, emit.ints(0), end, emit.ints(1)) for x in sources}
    for each in (keys, values):
        each.product.replace_input_with(0, rows[each.x])
        each.reshape.replace_input_with(1, emit.ints(0, 0, *each.bias.shape))
        each.reshape.attributes.pop("allowzero", None)
    return True


def _scores(value: ir.Value) -> ir.Node | None:
    """Find the product of queries and keys behind any scalar factors."""
    while only_reader(value) and (node := made_by(value, "Mul", "Div")) and scalar(node.inputs[1]):
        value = operand(node)
    return made_by(value, "MatMul") if only_reader(value) and rank(value) == 4 else None
