"""An Einsum of two operands as one MatMul, whose weights the runtime packs once.

An axis is of the batch (in both operands and the result), summed (in both operands only), a row
(not in the second operand) or a column (not in the first). With the axes of each sort merged, the
product is [*batch, rows, summed] @ [*batch, summed, columns].
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter, array
from autotune.transforms.graph.equalities import Size
from autotune.transforms.graph.indices import Ints, vector
from autotune.transforms.graph.nodes import is_weight, operand
from autotune.transforms.graph.proved import sizes
from autotune.transforms.lowering.einsum import arranged, axis_labels
from autotune.transforms.operators.rule import rewriting
from autotune.transforms.operators.views import extent, product, view


@dataclass(frozen=True)
class _Term:
    """An operand, with the size of each of its axes by label."""

    value: ir.Value
    axes: dict[str, Size]

    @property
    def labels(self) -> str:
        return "".join(self.axes)

    def extents(self, emit: Emitter, labels: str) -> list[Ints]:
        return [extent(emit, self.value, self.labels.index(n), self.axes[n]) for n in labels]


def _einsum(node: ir.Node, emit: Emitter) -> ir.Value | None:
    labels = axis_labels(node)
    if labels is None:
        return None
    left, right, result = labels
    if (set(left) ^ set(right)) - set(result):
        return None
    a, b = (
        _Term(x, dict(zip(own, sizes(x) or (), strict=True)))
        for x, own in ((operand(node), left), (operand(node, 1), right))
    )
    summed = "".join(label for label in left if label not in result)
    if not summed:
        return None
    if _packs(a, b, result) or (not _packs(b, a, result) and result and result[-1] not in right):
        a, b = b, a
    a, b = _broadcast(emit, a, b, summed), _broadcast(emit, b, a, summed)
    return (_packed if _packs(b, a, result) else _batched)(emit, a, b, result)


def _packs(term: _Term, other: _Term, result: str) -> bool:
    """Tell whether a term is one constant matrix, which no axis of the other term stretches."""
    shared = [label for label in term.axes if label in other.axes]
    plain = all(n not in result and (term.axes[n] != 1 or other.axes[n] == 1) for n in shared)
    return is_weight(term.value) and plain and 0 not in term.axes.values()


def _broadcast(emit: Emitter, term: _Term, other: _Term, summed: str) -> _Term:
    """Einsum broadcasts a summed axis of size 1, which MatMul does not."""
    may_broadcast = [
        label
        for label, size in term.axes.items()
        if label in summed
        and (size == 1 or not isinstance(size, int))
        and other.axes[label] != 1
        and (size is None or size != other.axes[label])
    ]
    if not may_broadcast:
        return term
    shape = [other.extents(emit, label)[0] if label in may_broadcast else 1 for label in term.axes]
    grown = {n: other.axes[n] if isinstance(other.axes[n], int) else None for n in may_broadcast}
    return _Term(emit.op("Expand", term.value, vector(emit, *shape)), term.axes | grown)


def _packed(emit: Emitter, a: _Term, b: _Term, result: str) -> ir.Value:
    summed = "".join(label for label in a.axes if label not in result)
    rows = "".join(label for label in a.axes if label in result)
    columns = "".join(label for label in result if label in b.axes)
    weight = array(b.value).transpose([b.labels.index(label) for label in summed + columns])
    depth, widths = math.prod(weight.shape[: len(summed)]), weight.shape[len(summed) :]
    x, same = arranged(emit, a.value, a.labels, rows + summed), [0] * len(rows)
    if len(summed) > 1:
        x = emit.reshape(x, *same, depth)
    y = emit.op("MatMul", x, emit.const(weight.reshape(depth, -1)))
    if len(columns) != 1:
        y = emit.reshape(y, *same, *widths)
    return arranged(emit, y, rows + columns, result)


def _batched(emit: Emitter, a: _Term, b: _Term, result: str) -> ir.Value:
    summed = "".join(label for label in a.axes if label not in result)
    batch = "".join(label for label in result if label in a.axes and label in b.axes)
    rows = "".join(label for label in result if label not in b.axes)
    columns = "".join(label for label in result if label not in a.axes)
    matrices = _matrix(emit, a, batch, rows, summed), _matrix(emit, b, batch, summed, columns)
    y = emit.op("MatMul", *matrices)
    if len(rows) != 1 or len(columns) != 1:
        leading = [extent(emit, y, axis) for axis in range(len(batch))]
        y = view(emit, y, *leading, *a.extents(emit, rows), *b.extents(emit, columns))
    return arranged(emit, y, batch + rows + columns, result)


def _matrix(emit: Emitter, term: _Term, batch: str, down: str, across: str) -> ir.Value:
    x = arranged(emit, term.value, term.labels, batch + down + across)
    if len(down) == len(across) == 1:
        return x
    merged = (product(emit, term.extents(emit, labels)) for labels in (down, across))
    return view(emit, x, *term.extents(emit, batch), *merged)


einsum_matmul = rewriting("einsum", "no Einsum is a product of two operands", Einsum=_einsum)
