"""Free axes of the inputs get fixed sizes, and all that follows from them becomes constant.

Each setting is an input's shape, such as [1, None, 80], in which None leaves an axis free.
This changes the deployment contract: the model then takes only those sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.graph.equalities import Size
from autotune.transforms.graph.nodes import constant, fixed_shape, kind, scalar
from autotune.transforms.graph.normalize import prune, refresh
from autotune.transforms.graph.proved import declared_sizes, set_sizes, sizes
from autotune.transforms.graph.shapes import SMALL

# Exact operators of shape arithmetic that inference does not fold by itself.
_ARITHMETIC = frozenset({
    "Abs", "And", "Ceil", "Clip", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual",
    "Max", "Min", "Mod", "Not", "Or", "Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd",
    "ReduceSum", "Round", "ScatterND", "Split", "Tile", "Xor",
})  # fmt: skip


def freeze_shapes(model: ir.Model, settings: Settings, /) -> Outcome:
    """Bind the axes that the settings give; the sites are the inputs that changed."""
    wanted = {
        value: _bound(value, given)
        for value in model.graph.inputs
        if (given := settings.get(str(value.name)))
    }
    changed = {value: shape for value, shape in wanted.items() if shape != declared_sizes(value)}
    if not changed:
        return Outcome(declined="no free axis of an input was given a size")
    for value, shape in changed.items():
        value.shape = ir.Shape(shape) if value.shape is None else _filled(value.shape, shape)
    with _inferred_outputs(model):
        refresh(model)
        while _fold(model):
            refresh(model)
    prune(model)
    return Outcome(tuple(str(value.name) for value in changed))


def _bound(value: ir.Value, given: list[int | None]) -> list[Size]:
    """Give the input's axes once the setting is applied."""
    if not isinstance(value.type, ir.TensorType):
        raise ValueError(f"input '{value.name}' is not a tensor, so it has no shape to freeze")
    declared = declared_sizes(value)
    shape: list[Size] = [None] * len(given) if declared is None else declared
    if len(shape) != len(given):
        raise ValueError(
            f"input '{value.name}' has {len(shape)} axes, but {given} has {len(given)}"
        )
    for axis, (size, fixed) in enumerate(zip(shape, given, strict=True)):
        if fixed is None:
            continue
        if isinstance(size, int) and size != fixed:
            raise ValueError(f"axis {axis} of input '{value.name}' is fixed at {size}, not {fixed}")
        shape[axis] = fixed
    return shape


def _filled(shape: ir.Shape, known: list[Size]) -> ir.Shape:
    """Give each free axis its size, if that is known."""
    result: ir.Shape = shape.copy()
    for axis, (old, new) in enumerate(zip(shape, known, strict=True)):
        if isinstance(new, int) and not (isinstance(old, int) and old >= 0):
            result[axis] = new
    return result


@contextmanager
def _inferred_outputs(model: ir.Model) -> Iterator[None]:
    """Let inference see the outputs as inner values, and keep the sizes that it finds.

    Exporters name an output's axis after an input's even where their sizes differ, so those
    names count for nothing.
    """
    graph, copies = model.graph, []
    for value in dict.fromkeys(graph.outputs):
        if value.producer() is not None:
            copy = ir.node("Identity", [value], outputs=[ir.Value(name=value.name)])
            copies.append((copy, value.type, value.shape))
            graph.append(copy)
            graph.outputs[:] = [copy.outputs[0] if y is value else y for y in graph.outputs]
            if (shape := declared_sizes(value)) is not None:
                value.shape = ir.Shape([d if isinstance(d, int) else None for d in shape])
    yield
    for copy, declared_type, declared in copies:
        source, result = copy.inputs[0], copy.outputs[0]
        assert source is not None
        found = sizes(source)
        if source.producer() is not None and source.name == result.name:
            graph.outputs[:] = [source if y is result else y for y in graph.outputs]
            graph.remove(copy, safe=True)
            result = source
        else:
            copy.name = f"{result.name}/frozen"
            if source.name == result.name:
                source.name = f"{result.name}/constant"
        if declared is not None and found is not None and len(found) == len(declared):
            declared = _filled(declared, found)
        result.type, result.shape = declared_type, declared
        set_sizes(result, found, declare=False)


def _fold(model: ir.Model) -> bool:
    """Fold what inference left, and tell whether there was any."""
    folded = False
    for graph in list(model.graphs())[::-1]:
        emit = None
        for node in list(graph):
            if kind(node) == "If" and (test := scalar(node.inputs[0])) is not None:
                _take_branch(node, "then_branch" if test else "else_branch")
                folded, emit = True, None
            elif results := _evaluate(node, model):
                emit = emit or Emitter(node, "frozen")
                for value, result in zip(node.outputs, results, strict=True):
                    value.replace_all_uses_with(emit.const(result, result.dtype))
                folded = True
    return folded


def _take_branch(node: ir.Node, name: str) -> None:
    """Put a branch in its If's place: the other may not even be valid at the frozen sizes."""
    graph, branch = node.graph, node.attributes[name].as_graph()
    assert isinstance(graph, ir.Graph)
    results, nodes, weights = list(branch.outputs), list(branch), [*branch.initializers.values()]
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for weight in weights:
        graph.register_initializer(weight)
    graph.insert_before(node, nodes)
    emit = Emitter(node, "branch")
    for old, new in zip(node.outputs, results, strict=True):
        if old.is_graph_output():
            new = emit.op("Identity", new)
            new.type = old.type
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def _evaluate(node: ir.Node, model: ir.Model) -> list[Array]:
    if any(value.is_graph_output() for value in node.outputs):
        return []
    if kind(node) == "Size":
        shape = fixed_shape(node.inputs[0])
        return [] if shape is None else [np.asarray(np.prod(shape, dtype=np.int64))]
    if kind(node) not in _ARITHMETIC:
        return []
    given = [value for value in node.inputs if value is not None]
    if not all(map(_is_small, (*given, *node.outputs))):
        return []
    feed = {str(value.name): constant(value) for value in given}
    if any(array is None for array in feed.values()):
        return []
    from onnx.reference import ReferenceEvaluator

    try:
        with np.errstate(all="raise"):
            proto = ir.serde.serialize_node(node)
            results = ReferenceEvaluator(proto, opsets=dict(model.opset_imports)).run(None, feed)
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        # The node may sit in a branch that never runs; if it does, the runtime reports the error.
        return []
    types = [value.dtype.numpy() for value in node.outputs if value.dtype]
    return [np.asarray(result, dtype) for result, dtype in zip(results, types, strict=True)]


def _is_small(value: ir.Value) -> bool:
    shape = fixed_shape(value)
    return value.dtype is not None and shape is not None and math.prod(shape) <= SMALL
