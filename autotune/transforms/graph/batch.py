"""Proving that a value's first axis is the batch: the first axis of one of the model's inputs."""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.graph.equalities import Size
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.shapes import BROADCASTING

_KEEP_FIRST_AXIS = ("Cast", "Conv", "MatMul", "Relu")


def leads_with_batch(model: ir.Model, value: ir.Value) -> bool:
    """Tell whether each index along the first axis holds one sample, or there is only one."""
    fed = [sizes(x) for x in model.graph.inputs if not x.is_initializer()]
    if all(shape is not None and (len(shape) < 2 or shape[0] == 1) for shape in fed):
        return True
    batches: set[Size] = {shape[0] for shape in fed if shape and len(shape) > 1} - {None, 1}
    unnamed = {x for x in model.graph.inputs if not x.is_initializer()}
    for node in model.graph.all_nodes():
        if value in unnamed or (sizes(value) or [None])[0] in batches:
            return True
        # The batch axis gets a new name by broadcasting, and a first one if it had none.
        shape = sizes(node.outputs[0])
        if shape and not node.domain and node.op_type in (*BROADCASTING, *_KEEP_FIRST_AXIS):
            operands = node.inputs if node.op_type in BROADCASTING else node.inputs[:1]
            for x in operands:
                own = sizes(x) or []
                if len(own) == len(shape) > 1 and (x in unnamed or own[0] in batches):
                    batches |= {shape[0]} - {1}
    return False
