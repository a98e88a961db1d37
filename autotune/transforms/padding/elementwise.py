"""Rules for elementwise operators, and for arithmetic on sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph import folding
from autotune.transforms.graph.emit import Array
from autotune.transforms.graph.nodes import ELEMENTWISE, operand
from autotune.transforms.padding import intervals
from autotune.transforms.padding.bounds import GAP
from autotune.transforms.padding.facts import Fact, Positions, Rule, Step, UnprovedError
from autotune.transforms.padding.intervals import ANY, ZEROS, Interval
from autotune.transforms.padding.size import ONE, ZERO, Size, product

AS_VALUE = "uses the padded length as a value"
_INDEX_TYPES = (ir.DataType.INT32, ir.DataType.INT64)
_MASKING = ("Add", "Sub", "Sum", "Where")


def of_sizes(contents: Array) -> Fact:
    """Describe a tensor whose elements are known sizes."""
    numbers = [size.number for size in contents.flat]
    values = Interval(min(numbers), max(numbers)) if numbers and None not in numbers else ANY
    return Fact(tuple(map(Size, contents.shape)), values, contents=contents)


def size_arithmetic(step: Step) -> Fact | None:
    """Compute a node whose inputs all hold known sizes; None if it is not such a node."""
    node = step.node
    given = [None if fact is None else fact.contents for fact in step.inputs]
    if node.domain or not given or any(f and f.contents is None for f in step.inputs):
        return None
    dtype, result = node.outputs[0].dtype, None
    try:
        if node.op_type == "Cast":
            # A float that holds the length may still be the limit of a Range.
            result = given[0] if dtype in (*_INDEX_TYPES, ir.DataType.FLOAT) else None
        elif node.op_type == "Concat":
            result = folding.evaluate(node, given)
        elif node.op_type in folding.MOVES:
            rest = [
                None if x is None else np.array(step.numbers(i), np.int64).reshape(x.shape)
                for i, x in enumerate(given[1:], 1)
            ]
            result = folding.evaluate(node, [given[0], *rest])
        elif node.op_type == "ReduceProd" and step[0].rank == 1 and dtype in _INDEX_TYPES:
            result = np.full([1] * step.attribute("keepdims", 1), product(step.sizes(0)))
        elif node.op_type in _ON_SIZES and operand(node, -1).dtype in _INDEX_TYPES:
            function = np.frompyfunc(_ON_SIZES[node.op_type], len(given), 1)
            result = np.asarray(function(*given), object)
    except (ArithmeticError, UnprovedError):
        return None
    if result is None:
        return None
    return replace(of_sizes(result), stride=_stride(step) if node.op_type == "Mul" else None)


def _same_size(a: Size, b: Size) -> Size:
    if a == b or not (a.symbols or b.symbols):
        return Size(int(a == b))
    free, other = (a, b) if a.symbols else (b, a)
    if not other.symbols and free.factor > 0 and other.factor < free.offset:
        return ZERO
    raise ArithmeticError


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Div": operator.truediv,
    "Equal": _same_size,
    "Mul": operator.mul,
    "Sub": operator.sub,
    "Where": lambda test, a, b: a if test == ONE else b,
}


def combine(step: Step, op_type: str, facts: Sequence[Fact], dtype: ir.DataType | None) -> Fact:
    """Describe the result of an elementwise operator."""
    layout = step.broadcast(*facts)
    positions = {}
    for axis, each in layout.positions.items():
        parts = [fact.along(axis - layout.rank + fact.rank) for fact in facts]
        first = intervals.apply(op_type, [part.first for part in parts], dtype)
        cut_off = intervals.apply(op_type, [part.cut_off for part in parts], dtype)
        positions[axis] = Positions(first, cut_off, each.inner)
    values = intervals.apply(op_type, [fact.values for fact in facts], dtype)
    return Fact(layout.shape, values, positions)


def _within(fact: Fact, most: float) -> Fact:
    """Add the knowledge that no element is larger in magnitude than `most`."""

    def clip(x: Interval) -> Interval:
        return Interval(max(x.low, -most), min(x.high, most))

    positions = {
        axis: Positions(clip(each.first), clip(each.cut_off), each.inner)
        for axis, each in fact.positions.items()
    }
    return replace(fact, values=clip(fact.values), positions=positions)


def mask_depth(fact: Fact) -> float:
    """Tell how far from zero a tensor is sure to be, everywhere or in the padding."""
    parts = [fact.values, *(each.cut_off for each in fact.positions.values())]
    return max(max(-part.high, part.low) for part in parts)


def _elementwise(step: Step) -> Fact:
    op_type, dtype = step.node.op_type, step.node.outputs[0].dtype
    facts = step.given()
    if op_type == "Clip":
        ends = (step.optional(i) or Fact((), Interval(x, x)) for i, x in enumerate(ANY, 1))
        facts = [facts[0], *ends]
    elif op_type == "CastLike":
        op_type, facts = "Cast", facts[:1]
    elif op_type in _MASKING and dtype is not None and dtype.is_floating_point():
        facts = _bounded(step, facts)
    result = combine(step, op_type, facts, dtype)
    if dtype in _INDEX_TYPES:
        result = _index(step, result)
    if any(map(step.holds_length, facts)) and not step.holds_length(result):
        raise UnprovedError(AS_VALUE)
    return result


def _bounded(step: Step, facts: list[Fact]) -> list[Fact]:
    """Bound the scores that meet a mask. That reads weights, so it is done nowhere else."""
    depth = max(map(mask_depth, facts))
    if depth < GAP or not any(fact.positions for fact in facts):
        return facts

    def bounded(index: int, fact: Fact) -> Fact:
        if mask_depth(fact) >= GAP or max(map(abs, fact.values)) < depth / 1000:
            return fact
        return _within(fact, step.bounds.magnitude(operand(step.node, index)))

    return [bounded(index, fact) for index, fact in enumerate(facts)]


def _stride(step: Step) -> Size | None:
    """Find the free size by which a Mul scales indices that do not depend on the length."""
    for size, other in ((step[0], step[1]), (step[1], step[0])):
        if size.contents is not None and size.contents.size == 1 and not step.holds_length(other):
            found: Size = size.contents.item()
            if found.symbols:
                return found
    return None


def _index(step: Step, result: Fact) -> Fact:
    """Follow `row * length + column`, with which exporters index a flattened mask."""
    op_type = step.node.op_type
    if op_type in ("Cast", "Identity"):
        return replace(result, counts=step[0].counts, stride=step[0].stride)
    if op_type == "Mul":
        return replace(result, stride=_stride(step))
    if op_type == "Add":
        for columns, rows in ((step[0], step[1]), (step[1], step[0])):
            whole_rows = rows.values == ZEROS or (rows.stride and rows.counts is None)
            if columns.counts is None or columns.stride or not whole_rows:
                continue
            axis = columns.counts + result.rank - columns.rank
            if result.shape[axis] == columns.shape[columns.counts]:
                return replace(result, counts=axis, stride=rows.stride)
    return result


def _rescale(step: Step) -> Fact:
    if any(fact.shape not in ((), (ONE,)) for fact in filter(None, step.inputs[1:])):
        raise UnprovedError("has a scale for each index of an axis")
    return step[0].computed()


_MORE = (
    "BiasGelu", "CastLike", "Celu", "Identity", "Mean", "Mod", "QuickGelu", "Round", "Swish", "Tan",
    "ThresholdedRelu", "Xor",
)  # fmt: skip
RULES: dict[str, Rule] = {
    **dict.fromkeys((*ELEMENTWISE, *_MORE), _elementwise),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _rescale),
}
