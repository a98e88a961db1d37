"""Interval arithmetic for elementwise operators. False and true are 0 and 1."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from autotune.transforms.padding.bounds import LARGEST


class Interval(NamedTuple):
    """The least and the greatest value that some elements can have."""

    low: float
    high: float


ANY = Interval(-math.inf, math.inf)
FALSE, TRUE, UNIT = Interval(0, 0), Interval(1, 1), Interval(0, 1)
ZEROS = FALSE
# The results of products and normalizations, which no mask has been added to yet.
ACTIVATION = Interval(-LARGEST, LARGEST)
_IEEE = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def hull(*parts: Interval) -> Interval:
    """Give the smallest interval that holds all of these."""
    return Interval(min(part.low for part in parts), max(part.high for part in parts))


def apply(op_type: str, operands: Sequence[Interval], dtype: ir.DataType | None) -> Interval:
    """Bound the result of an elementwise operator, whose type is `dtype`."""
    function = _FUNCTIONS.get(op_type)
    with np.errstate(all="ignore"):
        result = function(*operands) if function else ANY
        if math.isnan(result.low) or math.isnan(result.high):
            result = ANY
        return _stored(result, dtype)


def _stored(x: Interval, dtype: ir.DataType | None) -> Interval:
    if dtype == ir.DataType.BOOL:
        return FALSE if x == ZEROS else TRUE if x.low > 0 or x.high < 0 else UNIT
    if dtype in _IEEE:
        return Interval(*np.array(x, float).astype(dtype.numpy()).tolist())
    # Integers that overflow wrap around.
    if dtype is not None and dtype.is_integer() and dtype.min <= x.low <= x.high <= dtype.max:
        return Interval(math.trunc(x.low), math.trunc(x.high))
    return ZEROS if x == ZEROS else ANY


def _add(a: Interval, b: Interval) -> Interval:
    if -math.inf in (a.high, b.high):
        return Interval(-math.inf, -math.inf)
    return Interval(a.low + b.low, a.high + b.high)


def _neg(x: Interval) -> Interval:
    return Interval(-x.high, -x.low)


def _mul(a: Interval, b: Interval) -> Interval:
    corners = [p * q if p and q else 0 for p in a for q in b]
    return Interval(min(corners), max(corners))


def _div(a: Interval, b: Interval) -> Interval:
    if b.low <= 0 <= b.high:
        return ZEROS if a == ZEROS else ANY
    corners = np.divide.outer(np.array(a, float), np.array(b, float))
    return Interval(float(corners.min()), float(corners.max()))


def _max(*parts: Interval) -> Interval:
    return Interval(max(part.low for part in parts), max(part.high for part in parts))


def _min(*parts: Interval) -> Interval:
    return _neg(_max(*map(_neg, parts)))


def _not(x: Interval) -> Interval:
    return Interval(1 - min(x.high, 1), 1 - max(x.low, 0))


def _less(a: Interval, b: Interval) -> Interval:
    return TRUE if a.high < b.low else FALSE if a.low >= b.high else UNIT


def _equal(a: Interval, b: Interval) -> Interval:
    if a.high < b.low or b.high < a.low:
        return FALSE
    return TRUE if a.low == a.high == b.low == b.high else UNIT


def _rising(function: Callable[[float], float]) -> Callable[[Interval], Interval]:
    return lambda x: Interval(float(function(x.low)), float(function(x.high)))


_FUNCTIONS: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(("Cos", "Erf", "Sin"), lambda x: Interval(-1, 1)),
    "Abs": lambda x: _max(x, _neg(x), ZEROS),
    "Add": _add,
    "And": _min,
    "Cast": lambda x: x,
    "Clip": lambda x, low, high: _min(_max(x, low), high),
    "Div": _div,
    "Equal": _equal,
    "Exp": _rising(np.exp),
    "Gelu": lambda x: Interval(-1, max(x.high, 0)),
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _not(_less(a, b)),
    "Identity": lambda x: x,
    "Less": _less,
    "LessOrEqual": lambda a, b: _not(_less(b, a)),
    "Log": _rising(np.log),
    "Max": _max,
    "Min": _min,
    "Mul": _mul,
    "Neg": _neg,
    "Not": _not,
    "Or": _max,
    "Relu": lambda x: _max(x, ZEROS),
    "Sigmoid": lambda x: UNIT,
    "Sqrt": _rising(np.sqrt),
    "Sub": lambda a, b: _add(a, _neg(b)),
    "Sum": lambda *parts: reduce(_add, parts),
    "Tanh": _rising(np.tanh),
    "Where": lambda test, a, b: a if test == TRUE else b if test == FALSE else hull(a, b),
}
