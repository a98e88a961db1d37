"""Products with a transposed weight, as exporters write a head that is tied to an embedding.

    x @ Transpose(W)  =  Gemm(rows(x), W, transB=1)

The weight then is a constant of the product, which can be quantized, and it is still stored once.
"""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter, array, remove
from autotune.transforms.graph.nodes import is_used, is_weight, kind, made_by, operand


def read_tied_weights(model: ir.Model) -> None:
    """Let each such product read the weight itself."""
    for node in [node for node in model.graph.all_nodes() if kind(node) == "MatMul"]:
        transpose = made_by(operand(node, 1), "Transpose")
        if transpose and _transposes_a_matrix(transpose):
            _replace(node, operand(transpose))
            if not is_used(*transpose.outputs):
                remove(transpose)


def _transposes_a_matrix(transpose: ir.Node) -> bool:
    weight = operand(transpose)
    if not is_weight(weight) or weight.dtype != ir.DataType.FLOAT:
        return False
    swapped = tuple(transpose.attributes.get_ints("perm", (1, 0))) == (1, 0)
    return swapped and array(weight).ndim == 2 and array(weight).size > 0


def _replace(node: ir.Node, weight: ir.Value) -> None:
    emit, x, (outputs, inputs) = Emitter(node, "tied"), operand(node), array(weight).shape
    rows = emit.reshape(x, -1, inputs)
    y = emit.op("Gemm", rows, weight, transB=1)
    # Calibration finds its values by their type.
    rows.dtype = y.dtype = ir.DataType.FLOAT
    shape = emit.op("Concat", emit.op("Shape", x, end=-1), emit.ints(outputs), axis=0)
    emit.replace(emit.op("Reshape", y, shape, allowzero=1))
