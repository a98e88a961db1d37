"""Reductions and Softmax along the axes, and of the sorts, that the runtime has no fast loop for.

Its vector loops reduce the last axes, or inner ones if at least two slices lie before them: so not
the channels or the tokens of a single sample. There, a sum is a product with a row of ones, and a
maximum is that of a few parts. A sum over very short rows is such a product too. Norms have no
vector loop at all, and are sums of squares or of absolute values. Softmax swaps an inner axis with
the last element by element, and pays a fixed price for each row, so one with few classes is
written out with the classes as whole planes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.indices import Ints, vector
from autotune.transforms.graph.nodes import operand, rank, reduced_axes
from autotune.transforms.lowering.formulas import FORMULAS
from autotune.transforms.operators.rule import LARGE, fixed_size, is_large, likely_shape, rewriting
from autotune.transforms.operators.views import around, extents, moved, swapped, view

# A row of fewer elements costs more to start than to compute.
_LONG = 16
# The most planes that are taken one by one.
_FEW = 32
_SHORT_ROW = 4
_PAIRWISE = {"ReduceMax": "Max", "ReduceMin": "Min"}


def _span(node: ir.Node) -> tuple[int, int] | None:
    """Give the first and the last axis of a large reduction over neighbouring axes."""
    axes = reduced_axes(node)
    if not axes or not is_large(operand(node)) or axes != [*range(axes[0], axes[-1] + 1)]:
        return None
    return axes[0], axes[-1]


def _likely(x: ir.Value, first: int, last: int) -> list[int]:
    shape = likely_shape(x)
    return [math.prod(part) for part in (shape[:first], shape[first : last + 1], shape[last + 1 :])]


def _is_inner(x: ir.Value, first: int, last: int) -> bool:
    """Tell whether the axes are inner ones of what is likely to be a single slice."""
    before, count, after = _likely(x, first, last)
    return before == 1 and count > 1 and after >= _LONG


def _is_short(x: ir.Value, first: int, last: int, most: int) -> bool:
    """Tell whether the axes are the last one alone, with at most this many elements."""
    return first == last == rank(x) - 1 and 1 < fixed_size(x, last) <= most


def _ones(emit: Emitter, count: Ints) -> ir.Value:
    return emit.op("Expand", emit.const(1), vector(emit, 1, count))


def _column_sums(emit: Emitter, x: ir.Value, count: Ints) -> ir.Value:
    """Sum [before, count, after] to [before, 1, after]."""
    return emit.op("MatMul", _ones(emit, count), x)


def _planes(emit: Emitter, op_type: str, x: ir.Value, count: int) -> ir.Value:
    """Combine the `count` planes along axis 1 element by element."""
    return emit.op(op_type, *emit.multi("Split", count, x, axis=1, num_outputs=count))


def _result(emit: Emitter, y: ir.Value, shape: Sequence[Ints], first: int, last: int) -> ir.Value:
    kept = [1] * (last + 1 - first) * emit.anchor.attributes.get_int("keepdims", 1)
    return view(emit, y, *shape[:first], *kept, *shape[last + 1 :])


def _sum(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, span = operand(node), _span(node)
    if span is None or not (_is_inner(x, *span) or _is_short(x, *span, _SHORT_ROW)):
        return None
    shape = extents(emit, x)
    merged = around(emit, shape, *span)
    y = _summed(emit, x, x, *span)
    if node.op_type == "ReduceMean":
        # The runtime's mean of nothing is 0.
        y = emit.op("Div", y, emit.op("Cast", merged[1].at_least(1).value, to=ir.DataType.FLOAT))
    return _result(emit, y, shape, *span)


def _extreme(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, span = operand(node), _span(node)
    if span is None or not _is_inner(x, *span):
        return None
    count = math.prod(fixed_size(x, axis) for axis in range(span[0], span[1] + 1))
    parts = next((n for n in range(2, _FEW + 1) if count % n == 0), 0)
    if not count or not parts or math.prod(likely_shape(x)) < parts * LARGE:
        return None
    shape = extents(emit, x)
    before, _, after = around(emit, shape, *span)
    if parts < count:
        x = emit.op(
            node.op_type, view(emit, x, before * parts, count // parts, after), emit.ints(1)
        )
    y = _planes(emit, _PAIRWISE[node.op_type], view(emit, x, before, parts, after), parts)
    return _result(emit, y, shape, *span)


def _has_fast_sum(x: ir.Value, first: int, last: int) -> bool:
    _, count, after = _likely(x, first, last)
    long = (count if after == 1 else after) >= _LONG
    return long or _is_inner(x, first, last) or _is_short(x, first, last, _LONG)


def _summed(emit: Emitter, terms: ir.Value, like: ir.Value, first: int, last: int) -> ir.Value:
    """Sum terms of the shape of `like` over these axes, into a shape that the caller has to set."""
    before, count, after = around(emit, extents(emit, like), first, last)
    if _is_inner(like, first, last):
        return _column_sums(emit, view(emit, terms, before, count, after), count)
    if not after.equals(1):
        return emit.op("ReduceSum", view(emit, terms, before, count, after), emit.ints(1))
    rows = view(emit, terms, before, count)
    if _is_short(like, first, last, _LONG):
        return emit.op("Gemm", _ones(emit, count), rows, transB=1)
    return emit.op("ReduceSum", rows, emit.ints(1))


def _powers_summed(emit: Emitter, x: ir.Value, power: int, first: int, last: int) -> ir.Value:
    return _summed(emit, emit.op("Abs", x) if power == 1 else emit.op("Mul", x, x), x, first, last)


def _norm(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, span = operand(node), _span(node)
    if span is None or not _has_fast_sum(x, *span):
        return None
    y = _powers_summed(emit, x, 1 if node.op_type == "ReduceL1" else 2, *span)
    y = emit.op("Sqrt", y) if node.op_type == "ReduceL2" else y
    return _result(emit, y, extents(emit, x), *span)


def _normalization(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, power = operand(node), node.attributes.get_int("p", 2)
    axis = node.attributes.get_int("axis", -1) % max(rank(x), 1)
    if not is_large(x) or not _has_fast_sum(x, axis, axis):
        return None
    norm, shape = _powers_summed(emit, x, power, axis, axis), extents(emit, x)
    norm = emit.op("Sqrt", norm) if power == 2 else norm
    # The runtime gives 0 where the norm is 0.
    norm = emit.op("Where", emit.op("Equal", norm, emit.const(0)), emit.const(np.inf), norm)
    return emit.op("Div", x, view(emit, norm, *shape[:axis], 1, *shape[axis + 1 :]))


def _log_sum_exp(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, span = operand(node), _span(node)
    if span is None or not _has_fast_sum(x, *span):
        return None
    return (FORMULAS["", node.op_type](node, emit) or [None])[0]


def _softmax(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x = operand(node)
    if not is_large(x):
        return None
    axis = node.attributes.get_int("axis", -1) % rank(x)
    before, _, after = _likely(x, axis, axis)
    count = fixed_size(x, axis)
    # Each class costs a call of its own.
    few = 1 < count <= _FEW and before * after >= LARGE // 4
    in_planes = few and after >= 4 * _LONG
    in_rows = few and axis == rank(x) - 1 and count <= _SHORT_ROW
    if not (in_planes or in_rows or axis < rank(x) - 2):
        return None
    shape = extents(emit, x)
    merged = around(emit, shape, axis, axis)
    if in_planes:
        y = _written_out(emit, view(emit, x, *merged), count)
    elif in_rows:
        rows, classes, one = merged
        planes = swapped(emit, x, [one, rows, classes], 1, count, rows)
        y = moved(emit, _written_out(emit, planes, count), one, classes, rows)
    else:
        y = emit.op(node.op_type, view(emit, x, *merged), axis=1)
    return view(emit, y, *shape)


def _written_out(emit: Emitter, x: ir.Value, count: int) -> ir.Value:
    shifted = emit.op("Sub", x, _planes(emit, "Max", x, count))
    powers = emit.op("Exp", shifted)
    total = _column_sums(emit, powers, Ints(emit, count))
    if emit.anchor.op_type == "LogSoftmax":
        return emit.op("Sub", shifted, emit.op("Log", total))
    return emit.op("Div", powers, total)


fast_reductions = rewriting(
    "reduce",
    "no large reduction is a norm or lies along an inner axis",
    **dict.fromkeys(("ReduceSum", "ReduceMean"), _sum),
    **dict.fromkeys(_PAIRWISE, _extreme),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _norm),
    LpNormalization=_normalization,
    ReduceLogSumExp=_log_sum_exp,
)
fast_softmax = rewriting(
    "softmax",
    "no large Softmax has few classes or lies along an inner axis",
    Softmax=_softmax,
    LogSoftmax=_softmax,
)
