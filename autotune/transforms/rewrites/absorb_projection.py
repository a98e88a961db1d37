"""With one query, attention need not project every position to a key and a value.

    q (X Wk + bk)^T  =  (q Wk^T) X^T + q bk^T
    p (X Wv + bv)    =  (p X) Wv + sum(p) bv

For each head the weights then meet one row instead of all the rows of X. One query is what
`push_slice` leaves in the last layer of a classifier, and what attention pooling has anyway.
"""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import kind, operand
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweeping
from autotune.transforms.rewrites.attention import KEYS, projection


@sweeping("absorbed", "no attention has a single query")
def absorb_projection(node: ir.Node, emit: Emitter) -> bool:
    """Reorder the products of every attention that has a single query."""
    shape = sizes(node.inputs[0]) if kind(node) == "MatMul" else None
    if not shape or len(shape) != 4 or shape[2] != 1 or operand(node).dtype != ir.DataType.FLOAT:
        return False
    found = projection(operand(node, 1))
    if found is None or shape[1] != found.weight.shape[1]:
        return False
    row, axis = operand(node), emit.ints(2)

    def with_rows(left: ir.Value, rows: ir.Value) -> ir.Value:
        # The heads become the rows of one product.
        return emit.op("Unsqueeze", emit.op("MatMul", emit.op("Squeeze", left, axis), rows), axis)

    if found.order == KEYS:
        query = emit.op("MatMul", row, emit.const(found.weight.transpose(1, 2, 0)))
        product = with_rows(query, emit.transpose(found.x, 0, 2, 1))
        offset = emit.op("MatMul", row, emit.const(found.bias[:, :, None]))
    else:
        weight = emit.const(found.weight.transpose(1, 0, 2))
        product = emit.op("MatMul", with_rows(row, found.x), weight)
        total = emit.op("ReduceSum", row, emit.ints(3))
        offset = emit.op("Mul", total, emit.const(found.bias[:, None, :]))
    substitute(node.outputs[0], emit.op("Add", product, offset))
    return True
