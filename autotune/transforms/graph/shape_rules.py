"""The shapes that broadcasting, Concat and Reshape give, where some sizes are only names."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from autotune.transforms.graph.equalities import Size
from autotune.transforms.graph.proved import sizes


def broadcast(a: Sequence[Size], b: Sequence[Size]) -> list[Size]:
    """Broadcast two shapes."""
    rank = max(len(a), len(b))
    pairs = zip([1] * (rank - len(a)) + [*a], [1] * (rank - len(b)) + [*b], strict=True)
    return [
        q
        if p in (1, q)
        else p
        if q == 1 or isinstance(p, int)
        else q
        if isinstance(q, int)
        else None
        for p, q in pairs
    ]


def concatenated(node: ir.Node, inferred: list[Size]) -> list[Size]:
    """Correct ONNX's shape of a Concat: the runtime lets an empty operand have any shape."""
    axis = node.attributes["axis"].as_int() % len(inferred)
    shapes = filled_operands(node) or [sizes(x) or [None] * len(inferred) for x in node.inputs]
    for i, size in enumerate(inferred):
        names = {shape[i] for shape in shapes}
        if i != axis and isinstance(size, str) and names != {size}:
            named = [shape[i] for shape in filled_operands(node) if shape[i] is not None]
            inferred[i] = named[0] if named else None
    return inferred


def filled_operands(concat: ir.Node) -> list[list[Size]]:
    """List the shapes of the operands that have a fixed size, not 0, along the joined axis."""
    axis = concat.attributes["axis"].as_int()
    shapes = [s for s in map(sizes, concat.inputs) if s and -len(s) <= axis < len(s)]
    return [shape for shape in shapes if isinstance(shape[axis], int) and shape[axis]]


def quotient(whole: list[Size], part: list[Size]) -> Size:
    """Give the size that -1 stands for in a Reshape, if it is a number or one of the names."""
    if None in whole or None in part:
        return None
    names = [size for size in whole if isinstance(size, str)]
    for size in part:
        if isinstance(size, str):
            if size not in names:
                return None
            names.remove(size)
    above, below = (math.prod(d for d in dims if isinstance(d, int)) for dims in (whole, part))
    if not names and below and above % below == 0:
        return above // below
    return names[0] if len(names) == 1 and above == below else None
