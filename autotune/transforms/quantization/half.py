"""Float16 weights and arithmetic for chosen nodes. The runtime drops casts that meet."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter, array
from autotune.transforms.graph.nodes import attributes_of, is_weight

_LARGEST = float(np.finfo(np.float16).max)


def halve(node: ir.Node, halved: dict[tuple[int, ir.Value], ir.Value]) -> None:
    """Compute a node in float16. `halved` remembers the inputs that earlier nodes converted."""
    emit = Emitter(node, "half")
    # A table's indices and the lengths and masks of sequence operators are integers.
    integers = {"Gather": 1, "Attention": 3, "LSTM": 4, "GRU": 4}.get(node.op_type)
    inputs = list(node.inputs)
    for index, value in enumerate(inputs):
        if value is None or index == integers:
            continue
        key = id(node.graph), value
        if key not in halved:
            halved[key] = (
                emit.const(np.clip(array(value), -_LARGEST, _LARGEST), np.float16)
                if is_weight(value)
                else emit.op("Cast", value, to=int(ir.DataType.FLOAT16))
            )
        inputs[index] = halved[key]
    attributes = attributes_of(node)
    results = emit.multi(node.op_type, len(node.outputs), *inputs, domain=node.domain, **attributes)
    emit.replace(*(emit.op("Cast", y, to=int(ir.DataType.FLOAT)) for y in results))
