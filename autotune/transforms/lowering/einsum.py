"""An Einsum of two operands that sums over one shared axis is a MatMul between transposes.

Axes that only one operand has are broadcast over the other, so their sizes need not be known.
"""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import operand, rank
from autotune.transforms.graph.proved import sizes

# Equations use only letters, so these are free to label other axes.
_ELLIPSIS, _NO_ROW, _NO_COLUMN = "9876543210", "<", ">"


def einsum(node: ir.Node, emit: Emitter) -> list[ir.Value] | None:
    """Emit the MatMul, if the node is one."""
    labels = axis_labels(node)
    if labels is None:
        return None
    left, right, result = labels
    summed = set(left + right) - set(result)
    if len(summed) != 1 or not summed <= set(left) & set(right):
        return None
    inner, a, b = summed.pop(), operand(node), operand(node, 1)
    # Einsum broadcasts the summed axis too, which MatMul does not.
    depth = (sizes(a) or [])[left.index(inner)]
    if depth is None or depth != (sizes(b) or [])[right.index(inner)]:
        return None
    row = next((label for label in result[::-1] if label not in right), _NO_ROW)
    column = next((label for label in result[::-1] if label not in left), _NO_COLUMN)
    batch = result.replace(row, "").replace(column, "")
    a = arranged(emit, a, left, _from_first(batch, left) + row + inner)
    b = arranged(emit, b, right, _from_first(batch, right) + inner + column)
    return [arranged(emit, emit.op("MatMul", a, b), batch + row + column, result)]


def axis_labels(node: ir.Node) -> tuple[str, str, str] | None:
    """Label each axis of the operands and the result; None if a term takes a diagonal."""
    given, arrow, result = node.attributes["equation"].as_string().replace(" ", "").partition("->")
    if len(node.inputs) != 2 or min(map(rank, node.inputs)) < 1:
        return None
    if not arrow:
        once = sorted(label for label in given if label.isalpha() and given.count(label) == 1)
        result = "..." + "".join(once)
    terms, widest = [], ""
    for term, value in zip(given.split(","), node.inputs, strict=True):
        count = rank(value) - len(term.replace("...", ""))
        if not 0 <= count <= len(_ELLIPSIS):
            return None
        hidden = _ELLIPSIS[len(_ELLIPSIS) - count :]
        terms.append(term.replace("...", hidden))
        widest = max(widest, hidden, key=len)
    labels = terms[0], terms[1], result.replace("...", widest)
    return labels if all(len(set(term)) == len(term) for term in labels) else None


def _from_first(batch: str, own: str) -> str:
    """Drop the leading axes that an operand lacks, which MatMul adds by itself."""
    return batch.lstrip("".join(label for label in batch if label not in own))


def arranged(emit: Emitter, x: ir.Value, have: str, want: str) -> ir.Value:
    """Reorder the axes, and drop or add those of size one."""
    if extra := [i for i, label in enumerate(have) if label not in want]:
        x = emit.op("Squeeze", x, emit.ints(*extra))
    kept = [label for label in have if label in want]
    order = [kept.index(label) for label in want if label in kept]
    if order != sorted(order):
        x = emit.transpose(x, *order)
    if missing := [i for i, label in enumerate(want) if label not in have]:
        x = emit.op("Unsqueeze", x, emit.ints(*missing))
    return x
