"""Shorten runs of nodes that only add, drop or move axes of size 1.

Moving images channels last leaves many of them around 1-D layers. Each costs a copy and the
runtime's overhead for a node, which is much of a small model's time.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter, names_in
from autotune.transforms.graph.nodes import kind, operand
from autotune.transforms.graph.proved import sizes
from autotune.transforms.kernels.layout import permutation

_REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")


def shorten_moves(graph: ir.Graph, kept: Collection[ir.Node]) -> None:
    """Rewrite the runs, but for the `kept` nodes. Their earlier nodes stay, for pruning."""
    taken = names_in(graph)
    for node in [node for node in graph if node not in kept]:
        if _moves_unit_axes(node):
            _shorten(Emitter(node, "native", taken), kept)


def _moves_unit_axes(node: ir.Node) -> bool:
    name = kind(node)
    if name not in ("Squeeze", "Unsqueeze", "Transpose", *_REDUCTIONS):
        return False
    before, after = sizes(operand(node)), sizes(node.outputs[0])
    if before is None or after is None or _others(before) != _others(after):
        return False
    if name != "Transpose":
        return True
    moved = [axis for axis in permutation(node) if before[axis] != 1]
    return bool(permutation(node)) and moved == sorted(moved)


def _others(shape: Sequence[object]) -> int:
    return sum(size != 1 for size in shape)


def _shorten(emit: Emitter, kept: Collection[ir.Node]) -> None:
    """Replace the run that ends at a node by one Squeeze or Unsqueeze, or by nothing."""
    result, source, count = emit.anchor.outputs[0], operand(emit.anchor), 1
    while (node := source.producer()) and node not in kept and _moves_unit_axes(node):
        source, count = operand(node), count + 1
    before, after = sizes(source) or [], sizes(result) or []
    axes = _extra_axes(*sorted((before, after), key=len))
    if count == 1 or axes is None:
        return
    if axes:
        grows = len(after) > len(before)
        emit.replace(emit.op("Unsqueeze" if grows else "Squeeze", source, emit.ints(*axes)))
    elif result.is_graph_output():
        emit.replace(emit.op("Identity", source))
    else:
        result.replace_all_uses_with(source)


def _extra_axes(short: Sequence[object], long: Sequence[object]) -> list[int] | None:
    """Find the axes of size 1 without which the long shape is the short one."""
    wanted, extra = [size == 1 for size in short], []
    for axis, size in enumerate(long):
        if wanted and wanted[0] == (size == 1):
            del wanted[0]
        elif size == 1:
            extra.append(axis)
        else:
            return None
    return None if wanted else extra
