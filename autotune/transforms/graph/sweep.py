"""What rewrites share: one pass over all graphs, and questions about nodes and constants."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from autotune.transforms.base import Outcome
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.normalize import refresh
from autotune.transforms.graph.proved import copy_type
from autotune.transforms.graph.shapes import sizes
from autotune.transforms.kernels.cases import is_weight

# Each output element depends only on the elements that broadcast to its position.
ELEMENTWISE = frozenset({
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp",
    "FastGelu", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsInf",
    "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Not",
    "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Selu", "Sigmoid", "Sign", "Sin", "Softplus",
    "Softsign", "Sqrt", "Sub", "Sum", "Tanh", "Where",
})  # fmt: skip
RUNTIME_DOMAIN = "com.microsoft"

Step = Callable[[ir.Node, Emitter], bool]


def sweep(
    model: ir.Model, tag: str, step: Step, declined: str, *, reorders: bool = False
) -> Outcome:
    """Offer each node to `step`, which says whether it rewrote there.

    The emitter inserts before the offered node. A step may leave dead nodes behind; they are
    removed, and the shapes of new values inferred, once the pass is over. One that `reorders`
    lets earlier nodes read what it inserts.
    """
    sites = []
    for graph in list(model.graphs()):
        emit = None
        for node in list(graph):
            if node.graph is None or not is_read(node):
                continue
            # One emitter serves a whole graph, because making one costs a pass over it.
            emit = emit or Emitter(node, tag)
            emit.anchor = node
            if step(node, emit):
                sites.append(str(node.name))
    if not sites:
        return Outcome(declined=declined)
    if reorders:
        model.graph.sort()
    refresh(model)
    return Outcome(tuple(sites))


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Let everything that reads `old` read `new`, which must be made before `old` is."""
    node = old.producer()
    assert node is not None and node.graph is not None
    if new.type is None:
        copy_type(old, new)
    if old.is_graph_output():
        # The old value is dead from here on, and is pruned before its name could clash.
        new_output = ir.Value(name=old.name)
        copy_type(old, new_output)
        copy = ir.node("Identity", [new], outputs=[new_output], name=f"{node.name}/{old.name}")
        node.graph.insert_after(node, copy)
        old.replace_all_uses_with(new_output, replace_graph_outputs=True)
    else:
        old.replace_all_uses_with(new)


def kind(node: ir.Node | None) -> str:
    """Name a standard operator or one of the runtime's GELUs; "" for anything else."""
    if node is None:
        return ""
    fused = node.domain == RUNTIME_DOMAIN and node.op_type in ("Gelu", "FastGelu")
    return node.op_type if fused or not node.domain else ""


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Get an input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    """Get an input that may be left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def made_by(value: ir.Value, *kinds: str) -> ir.Node | None:
    """Get the node that makes a value, if it is of one of these kinds."""
    return value.producer() if kind(value.producer()) in kinds else None


def only_reader(value: ir.Value) -> ir.Node | None:
    """Get the one node that reads a value, if it is in the same graph and nothing else does."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0]


def is_read(node: ir.Node) -> bool:
    """Tell whether anything reads a node's outputs."""
    return any(value.uses() or value.is_graph_output() for value in node.outputs)


def constant(value: ir.Value | None) -> Array | None:
    """Read a value if it is a constant."""
    return array(value) if is_weight(value) else None


def scalar(value: ir.Value | None) -> float | None:
    """Read a value if it is a numeric constant with one element."""
    tensor = value.const_value if value is not None and is_weight(value) else None
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    return float(tensor.numpy().item())


def rank(value: ir.Value | None) -> int:
    """Count a value's axes; -1 if unknown."""
    shape = sizes(value)
    return -1 if shape is None else len(shape)


def same_shape(a: ir.Value, b: ir.Value) -> bool:
    """Tell whether two values have one shape at every size of the inputs."""
    shape = sizes(a)
    return shape is not None and None not in shape and shape == sizes(b)


def reduced_axes(node: ir.Node) -> list[int] | None:
    """List the axes that a Reduce node names, in order and counted from the front."""
    axes, count = constant(optional(node, 1)), rank(node.inputs[0])
    if axes is None or not axes.size or count < 1:
        return None
    return sorted(int(axis) % count for axis in axes.flat)
