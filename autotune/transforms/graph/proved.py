"""What is proved of a value's shape, as against what the file declares.

The runtime checks the rank and the fixed sizes of the model's inputs, and nothing else: not axis
names, not the outputs' shapes, not `value_info`. So transforms read shapes through `sizes`. Most
values hold the proved shape as their own. The interface has to stay as it was declared, and a
declared shape is all that a provider knows of a custom operator, so these hold it in `meta`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx_ir as ir

from autotune.transforms.graph.equalities import Size

_PROVED = "autotune.proved"
# Exporters give these names to axes that have nothing to do with each other.
_ANONYMOUS = ("", "?", "-1", "None", "unk", "dynamic")


def sizes(value: ir.Value | None) -> list[Size] | None:
    """List a value's axes as sizes, or as names that only equal axes share.

    None stands for an axis of which nothing is known, or for the list if even the rank is unknown.
    """
    if value is None or _PROVED not in value.meta:
        return declared_sizes(value)
    proved = value.meta[_PROVED]
    return None if proved is None else list(proved)


def declared_sizes(value: ir.Value | None) -> list[Size] | None:
    """List a value's axes as the file will declare them."""
    if value is None or value.shape is None:
        return None
    found = [d if isinstance(d, int) else d.value for d in value.shape]
    return [None if d in _ANONYMOUS or (isinstance(d, int) and d < 0) else d for d in found]


def set_sizes(value: ir.Value, shape: Sequence[Size] | None, *, declare: bool) -> None:
    """Record what is proved of a value; unless `declare`, the file's declaration stays."""
    if declare:
        value.meta.pop(_PROVED, None)
        value.shape = None if shape is None else ir.Shape(shape)
    else:
        value.meta[_PROVED] = None if shape is None else tuple(shape)


def rename_sizes(value: ir.Value, shape: Sequence[Size]) -> None:
    """Record the same shape in better-known sizes."""
    set_sizes(value, shape, declare=_PROVED not in value.meta)


def copy_type(source: ir.Value, target: ir.Value) -> None:
    """Give a value the type and the shape, declared and proved, of the one that it stands for."""
    target.type, target.shape = source.type, source.shape
    target.meta.pop(_PROVED, None)
    if _PROVED in source.meta:
        target.meta[_PROVED] = source.meta[_PROVED]


def axis_name(value: ir.Value, axis: int) -> str:
    """Give an axis a name of its own."""
    return f"{value.name}:{axis}"


def name_input_axes(graph: ir.Graph) -> bool:
    """Leave each declared name to the first axis that has it, and tell whether any was shared."""
    taken: set[Size] = set()
    shared = False
    for value in graph.inputs:
        shape = declared_sizes(value)
        for axis, size in enumerate(shape or ()):
            if shape and isinstance(size, str) and (size in taken or re.search(r":\d+$", size)):
                shape[axis], shared = axis_name(value, axis), True
            taken.add(size)
        set_sizes(value, shape, declare=False)
    return shared


def forget_declarations(model: ir.Model) -> None:
    """Take nothing as proved but the shapes of the inputs, in a model that was not inferred."""
    for graph in model.graphs():
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            set_sizes(value, None, declare=False)
    name_input_axes(model.graph)


def proved_copy(model: ir.Model) -> ir.Model:
    """Copy a model for another tool, which would believe any declaration: with only proved ones."""
    copy = model.clone()
    # The runtime shapes a Loop's counter and condition as its body declares them.
    loops = (node for node in copy.graph.all_nodes() if node.op_type == "Loop" and not node.domain)
    given = {x for node in loops for x in node.attributes["body"].as_graph().inputs[:2]}
    for graph in copy.graphs():
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if value not in given:
                set_sizes(value, sizes(value), declare=True)
    return copy
