"""Give native layers their images channels last, and keep that layout between them.

Convolutions always move. For the operators around them the choice is the minimum cut that
`transforms/kernels/layout.py` describes, but here a tie moves too, since a kernel can then fuse
the operator.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter, names_in, remove
from autotune.transforms.graph.nodes import (
    attributes_of,
    constant,
    is_used,
    kind,
    made_by,
    operand,
    rank,
)
from autotune.transforms.graph.proved import set_sizes, sizes
from autotune.transforms.kernels import layout, relayout
from autotune.transforms.native.layers import Described, is_float

_RANKS = (3, 4, 5)
_CONVOLUTIONS = ("conv", "conv_transpose", "depthwise")


def move_images(
    graph: ir.Graph, described: dict[ir.Node, Described], skipped: Collection[ir.Node]
) -> None:
    """Put Transposes around the layers with windows, and cancel as many as possible.

    Those nodes then have no meaning until their functions undo the Transposes. The pools and
    reductions that are better left channels first are taken out of `described`.
    """
    taken, windowed = (
        names_in(graph),
        [n for n in graph if n in described and described[n].layer.windows],
    )
    convolutions = [node for node in windowed if described[node].layer.kind in _CONVOLUTIONS]
    optional = {node: described.pop(node) for node in windowed if node not in convolutions}
    if not convolutions:
        return
    for node in [node for node in graph if node not in skipped]:
        _split_batch_norm(Emitter(node, "native", taken))
    for node in convolutions:
        _surround(Emitter(node, "native", taken))
    _settle(graph)
    free = (node for node in graph if node not in skipped and node not in described)
    movable = {
        node: data
        for node in free
        if (data := [operand(node)] if node in optional else relayout.data_inputs(node, _RANKS))
    }
    movable = _connected(movable, convolutions)
    first = layout.minimum_cut(layout.layout_groups(graph, movable), layout.FIRST, layout.LAST)
    for node in [node for node in movable if node not in first]:
        if node in optional:
            described[node] = optional[node]
            _surround(Emitter(node, "native", taken))
        else:
            relayout.move(Emitter(node, "native", taken), _RANKS)
    _settle(graph)
    for node in [node for node in graph if kind(node) == "Gather" and node not in skipped]:
        _gather_before_transpose(node, skipped)


def _gather_before_transpose(node: ir.Node, skipped: Collection[ir.Node]) -> None:
    """Taking one index needs no Transpose that leaves the other axes in their order."""
    transpose = made_by(operand(node), "Transpose")
    if transpose is None or transpose in skipped or rank(node.inputs[1]) != 0:
        return
    if not (perm := list(layout.permutation(transpose))):
        return
    axis = perm.pop(node.attributes.get_int("axis", 0))
    if perm == sorted(perm):
        node.replace_input_with(0, operand(transpose))
        node.attributes["axis"] = ir.AttrInt64("axis", axis)
        if not is_used(*transpose.outputs):
            remove(transpose)


def _connected(
    movable: dict[ir.Node, list[ir.Value]], convolutions: Collection[ir.Node]
) -> dict[ir.Node, list[ir.Value]]:
    """Keep the nodes that movable nodes join to a convolution's Transposes."""
    transposes = [
        transpose
        for node in convolutions
        for transpose in (*node.predecessors(), *node.successors())
    ]
    pending = [
        value
        for transpose in transposes
        for value in (*transpose.inputs, *transpose.outputs)
        if value
    ]
    found: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        for node in (value.producer(), *value.consumers()):
            if node is not None and node in movable and node not in found:
                found.add(node)
                pending += [*movable[node], *node.outputs]
    return {node: data for node, data in movable.items() if node in found}


def _surround(emit: Emitter) -> None:
    node = emit.anchor
    x, y = operand(node), node.outputs[0]
    node.replace_input_with(0, emit.transpose(x, *relayout.to_last(rank(x))))
    result = emit.transpose(y, *relayout.to_first(rank(x)))
    transpose = result.producer()
    assert transpose is not None
    transpose.replace_input_with(0, None)
    y.replace_all_uses_with(result, replace_graph_outputs=True)
    transpose.replace_input_with(0, y)
    emit.graph.insert_after(node, transpose)
    shape = sizes(y) or [None] * rank(x)
    y.name, result.name = result.name, y.name
    result.type, result.shape = y.type, y.shape
    set_sizes(result, shape, declare=not result.is_graph_output())
    set_sizes(y, [shape[axis] for axis in relayout.to_last(len(shape))], declare=True)


def _settle(graph: ir.Graph) -> None:
    """Give both sides of each Transpose the shape that one of them has, and then merge them."""
    for node in graph:
        if not (perm := layout.permutation(node)):
            continue
        source, target = operand(node), node.outputs[0]
        if sizes(source) is None:
            source, target, perm = target, source, tuple(np.argsort(perm).tolist())
        if sizes(target) is None and (shape := sizes(source)) and not target.is_graph_output():
            target.type = source.type
            set_sizes(target, [shape[axis] for axis in perm], declare=True)
    layout.merge_transposes(graph)


def _split_batch_norm(emit: Emitter) -> None:
    """Write a BatchNormalization as Mul and Add, which work in any layout and can be fused."""
    node = emit.anchor
    if kind(node) != "BatchNormalization" or attributes_of(node).get("training_mode"):
        return
    x, given = operand(node), [constant(value) for value in node.inputs[1:]]
    known = [each.astype(np.float64) for each in given if each is not None]
    if len(known) < 4 or not is_float(x) or rank(x) not in _RANKS or is_used(*node.outputs[1:]):
        return
    scale, bias, mean, variance = (each.reshape(-1, *[1] * (rank(x) - 2)) for each in known)
    factor = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    scaled = emit.op("Mul", x, emit.const(factor))
    scaled.type = x.type
    set_sizes(scaled, sizes(x), declare=True)
    emit.replace(emit.op("Add", scaled, emit.const(bias - mean * factor)))
