"""Questions about nodes, values and constants."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Array, array
from autotune.transforms.graph.proved import sizes

# Each output element depends only on the elements that broadcast to its position.
ELEMENTWISE = frozenset({
    "Abs", "Add", "And", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp",
    "FastGelu", "Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsInf",
    "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min", "Mish", "Mul", "Neg", "Not",
    "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Selu", "Sigmoid", "Sign", "Sin", "Softplus",
    "Softsign", "Sqrt", "Sub", "Sum", "Tanh", "Where",
})  # fmt: skip
RUNTIME_DOMAIN = "com.microsoft"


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


def is_used(*values: ir.Value) -> bool:
    """Tell whether any of these values is read by a node or returned by its graph."""
    return any(value.uses() or value.is_graph_output() for value in values)


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the values that a node reads from its own graph, through its subgraphs too."""
    for inner in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
        yield from (x for x in inner.inputs if x is not None and x.graph is node.graph)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """Give the values of a node's attributes, by name."""
    return {name: attribute.value for name, attribute in node.attributes.items()}


def is_weight(value: ir.Value | None) -> bool:
    """Tell whether a value is a constant, which an input with a default is not."""
    return value is not None and value.const_value is not None and not value.is_graph_input()


def constant(value: ir.Value | None) -> Array | None:
    """Read a value if it is a constant."""
    return array(value) if is_weight(value) else None


def scalar(value: ir.Value | None) -> float | None:
    """Read a value if it is a numeric constant with one element."""
    tensor = value.const_value if value is not None and is_weight(value) else None
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    return float(tensor.numpy().item())


def per_channel(value: ir.Value | None, count: int, axis: int, size: int) -> Array | None:
    """Read a constant as `size` numbers, if it varies along only this one of `count` axes."""
    given = constant(value)
    if given is None or given.ndim > count:
        return None
    along = ((1,) * (count - given.ndim) + given.shape)[axis]
    fits = along == given.size and along in (1, size)
    return np.broadcast_to(given.reshape(-1), size) if fits else None


def fixed_shape(value: ir.Value | None) -> list[int] | None:
    """Give a value's shape if none of its axes is free."""
    shape = sizes(value)
    fixed = [size for size in shape or () if isinstance(size, int)]
    return fixed if fixed == shape else None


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
