"""A product with a constant diagonal matrix scales each column.

    x @ diag(d)  =  x * d

That takes n multiplications a row in place of n * n. `x @ torch.diag(d)` exports as this pattern.
"""

import numpy as np
import onnx_ir as ir

from autotune.plugins.graph import Emitter, Outcome, Settings, constant, kind, operand, sweep


def diagonal_matmul(model: ir.Model, settings: Settings, /) -> Outcome:
    """Replace every such MatMul with a Mul."""
    return sweep(model, "diagonal", _rewrite, "no MatMul has a constant diagonal matrix")


def _rewrite(node: ir.Node, emit: Emitter) -> bool:
    matrix = constant(node.inputs[1]) if kind(node) == "MatMul" else None
    if matrix is None or matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        return False
    diagonal = np.diagonal(matrix)
    if np.count_nonzero(matrix) != np.count_nonzero(diagonal):
        return False
    emit.replace(emit.op("Mul", operand(node), emit.const(diagonal, matrix.dtype)))
    return True
