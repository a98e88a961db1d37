"""Keep a residual addition apart from the normalization after it.

    Add(x, y)  =  Sum(x, y)

At load the runtime fuses Add and a normalization into SkipLayerNormalization, which on some
processors is slower than the two, and which ignores the normalization's axis. It leaves Sum
alone. Other rewrites can bring that fusion about, by making shapes known that were not.
"""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import is_weight, kind, rank, reduced_axes
from autotune.transforms.graph.sweep import sweeping

_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")


@sweeping("residual", "no normalization reads a residual addition")
def separate_residual(node: ir.Node, emit: Emitter) -> bool:
    """Turn every Add of two activations that a normalization reads into a Sum."""
    result = node.outputs[0]
    if kind(node) != "Add" or result.dtype != ir.DataType.FLOAT or rank(result) not in (2, 3):
        return False
    if any(map(is_weight, node.inputs)) or not any(map(_normalizes, result.consumers())):
        return False
    node.op_type = "Sum"
    return True


def _normalizes(node: ir.Node) -> bool:
    """Recognize a normalization, or the start of one that the runtime will fuse."""
    if kind(node) == "ReduceMean" and reduced_axes(node) == [rank(node.inputs[0]) - 1]:
        return any(kind(reader) == "Sub" for reader in node.outputs[0].consumers())
    return kind(node) in _NORMS
