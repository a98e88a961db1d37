"""Read hand-written arithmetic as a polynomial, so that a match ignores how it was spelled."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import onnx_ir as ir

from autotune.transforms.graph.nodes import kind, operand, scalar

# Each term is a sorted string of one-letter factors: {"": 1.0, "xx": 2.0} is 1 + 2 x^2.
Polynomial = dict[str, float]
Expand = Callable[[ir.Value], Polynomial | None]

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Neg")
_MAX_DEGREE = 4


def combine(node: ir.Node, expand: Expand) -> Polynomial | None:
    """Expand one arithmetic node, given a way to expand its inputs."""
    if kind(node) not in ARITHMETIC or (a := expand(operand(node))) is None:
        return None
    if node.op_type == "Neg":
        return times(a, {"": -1.0})
    if node.op_type == "Pow":
        power = scalar(node.inputs[1])
        square = times(a, a) if power in (2, 3) else None
        return times(square, a) if square and power == 3 else square
    if (b := expand(operand(node, 1))) is None:
        return None
    if node.op_type == "Mul":
        return times(a, b)
    if node.op_type == "Div":
        return times(a, {"": 1 / b[""]}) if list(b) == [""] and b[""] else None
    sign = 1 if node.op_type == "Add" else -1
    return {term: a.get(term, 0) + sign * b.get(term, 0) for term in a | b}


def times(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """Multiply; None once the degree is beyond anything worth matching."""
    product: Polynomial = {}
    for left, p in a.items():
        for right, q in b.items():
            term = "".join(sorted(left + right))
            product[term] = product.get(term, 0) + p * q
    return product if all(len(term) <= _MAX_DEGREE for term in product) else None


def equal(a: Polynomial | None, b: Polynomial) -> bool:
    """Compare, allowing for constants that were written with five or six digits."""
    return a is not None and all(
        math.isclose(a.get(term, 0), b.get(term, 0), rel_tol=2e-5) for term in a | b
    )


def nearby(value: ir.Value, kinds: tuple[str, ...], *, up: bool, limit: int) -> Iterator[ir.Value]:
    """Walk to the nearest values, up or down the graph, through nodes of these kinds."""
    found = [value]
    for current in found:
        yield current
        maker = current.producer()
        if up:
            beyond = list(maker.inputs) if maker is not None and kind(maker) in kinds else []
        else:
            readers = [n for n in current.consumers() if n.graph is current.graph]
            beyond = [node.outputs[0] for node in readers if kind(node) in kinds]
        for other in beyond:
            if other and other.const_value is None and other not in found and len(found) < limit:
                found.append(other)
