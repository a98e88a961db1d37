"""Queries, keys and values, traced back past the operators that only rearrange or scale them.

A layout names a tensor's axes: b is the batch, h the head, l the position and d the feature.
Attention over three axes has no h, and counts as one head.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.equalities import Size
from autotune.transforms.graph.nodes import made_by, operand, rank, scalar
from autotune.transforms.graph.proved import sizes


@dataclass(frozen=True)
class Heads:
    """The tensor `value * scale`, whose axes are named by `layout`.

    In the layout "blw", the axis w holds the features of `packed` heads, one after the other.
    """

    value: ir.Value
    layout: str
    scale: float = 1.0
    packed: int = 1

    def size(self, axis: str) -> Size:
        """Give the size of an axis."""
        shape = dict(zip(self.layout, sizes(self.value) or (), strict=True))
        if isinstance(width := shape.get("w"), int):
            shape |= {"h": self.packed, "d": width // self.packed}
        return shape.get(axis, 1)

    def fixed(self, axis: str) -> int:
        """Give the size of an axis; 0 if it is free."""
        size = self.size(axis)
        return size if isinstance(size, int) else 0

    def unsplit(self) -> Heads:
        """Go back through the Reshape that splits a projection into these heads, if one does."""
        merged = [self.size("b"), self.size("l"), self.fixed("h") * self.fixed("d")]
        split = made_by(self.value, "Reshape") if self.layout == "blhd" else None
        if split and None not in merged and sizes(operand(split)) == merged:
            return Heads(operand(split), "blw", self.scale, self.fixed("h"))
        return self

    def arranged(self, emit: Emitter, layout: str) -> ir.Value:
        """Give the tensor, without its scale, in another layout."""
        if self.layout != "blw":
            return rearrange(emit, self.value, self.layout, layout)
        split = emit.reshape(self.value, 0, 0, self.packed, self.fixed("d"))
        return rearrange(emit, split, "blhd", layout)

    def rows(self, emit: Emitter) -> ir.Value:
        """Give the tensor, without its scale, as [batch, position, head * feature]."""
        if self.layout in ("bld", "blw"):
            return self.value
        return emit.reshape(self.arranged(emit, "blhd"), 0, 0, self.fixed("h") * self.fixed("d"))


def rearrange(emit: Emitter, x: ir.Value, old: str, new: str) -> ir.Value:
    """Change a layout. Axes that only one of the two has are of size 1."""
    if dropped := [i for i, axis in enumerate(old) if axis not in new]:
        x = emit.op("Squeeze", x, emit.ints(*dropped))
    kept = [axis for axis in old if axis in new]
    if (perm := [kept.index(axis) for axis in new if axis in kept]) != sorted(perm):
        x = emit.transpose(x, *perm)
    if added := [i for i, axis in enumerate(new) if axis not in old]:
        x = emit.op("Unsqueeze", x, emit.ints(*added))
    return x


def transposed(layout: str, node: ir.Node, *, back: bool = False) -> str:
    """Give the layout after a Transpose, or the one before it."""
    perm = list(node.attributes.get_ints("perm", range(len(layout))[::-1]))
    return "".join(layout[perm.index(i) if back else perm[i]] for i in range(len(perm)))


def unscaled(value: ir.Value) -> tuple[ir.Value, float] | None:
    """Split a value that is another one times a positive number."""
    if (node := made_by(value, "Cast")) and operand(node).dtype == value.dtype:
        return operand(node), 1.0
    node = made_by(value, "Mul", "Div")
    if node is None:
        return None
    for side in (0, 1) if node.op_type == "Mul" else (0,):
        x, factor = operand(node, side), scalar(node.inputs[1 - side])
        if factor is not None and 0 < factor < math.inf and rank(x) == rank(value):
            return x, factor if node.op_type == "Mul" else 1 / factor
    return None


def traced(heads: Heads, *, scales: bool = True) -> Heads:
    """Go back through Transposes, and through scalar factors if `scales`."""
    while True:
        node = made_by(heads.value, "Transpose")
        if node and rank(node.inputs[0]) == len(heads.layout):
            heads = Heads(operand(node), transposed(heads.layout, node, back=True), heads.scale)
        elif (found := unscaled(heads.value)) and (scales or found[1] == 1):
            heads = replace(heads, value=found[0], scale=heads.scale * found[1])
        else:
            return heads


def ungrouped(heads: Heads) -> Heads:
    """Go back through the copies that give each head of a group the same keys or values."""
    merge = made_by(heads.value, "Reshape")
    copy = merge and made_by(operand(merge), "Expand")
    insert = copy and made_by(operand(copy), "Unsqueeze")
    if not (copy and insert) or "h" not in heads.layout:
        return heads
    source, before, after = map(sizes, (operand(insert), operand(copy), heads.value))
    if not (source and before and after) or None in source or len(source) != 4:
        return heads
    at = heads.layout.index("h")
    if before != [*source[: at + 1], 1, *source[at + 1 :]] or not isinstance(source[at], int):
        return heads
    copies = sizes(copy.outputs[0]) or []
    if len(copies) != 5 or [*copies[: at + 1], *copies[at + 2 :]] != source:
        return heads
    if [*after[:at], source[at], *after[at + 1 :]] != source:
        return heads
    return traced(replace(heads, value=operand(insert)), scales=False)
