"""Build the operators that take a node's place, with the same names on every build."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike, NDArray

from autotune.transforms.graph.proved import copy_type

Array = NDArray[Any]


class Emitter:
    """Inserts nodes just before `anchor`, and constants into the graph that holds it.

    Names are the anchor's output name, the tag and a counter. A value's name is unique across
    nested graphs, so these are too; any that an earlier emitter took in this graph is skipped.
    A pass that edits many nodes can share one `taken`, from `names_in`, to save a scan for each.
    """

    def __init__(self, anchor: ir.Node, tag: str, taken: set[str | None] | None = None) -> None:
        assert isinstance(anchor.graph, ir.Graph)
        self.anchor = anchor
        self.graph = anchor.graph
        self._prefix = f"{anchor.outputs[0].name or anchor.name}/{tag}"
        self._taken = names_in(self.graph) if taken is None else taken
        self._count = 0

    def _name(self) -> str:
        while True:
            self._count += 1
            name = f"{self._prefix}{self._count}"
            if name not in self._taken and name not in self.graph.initializers:
                self._taken.add(name)
                return name

    def const(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> ir.Value:
        """Add an initializer."""
        name = self._name()
        tensor = ir.tensor(np.asarray(value, dtype, order="C"), name=name)
        constant = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(constant)
        return constant

    def ints(self, *values: int) -> ir.Value:
        """Add a vector of int64, such as a shape or a list of axes."""
        return self.const(values, np.int64)

    def multi(
        self,
        op_type: str,
        outputs: int,
        /,
        *inputs: ir.Value | None,
        domain: str = "",
        **attrs: Any,
    ) -> Sequence[ir.Value]:
        """Add a node with several outputs. The caller imports any domain but the default."""
        name = self._name()
        values = [ir.val(f"{name}.{i}" if i else name) for i in range(outputs)]
        node = ir.node(op_type, inputs, attrs, domain=domain, outputs=values, name=name)
        self.graph.insert_before(self.anchor, node)
        return values

    def op(self, op_type: str, /, *inputs: ir.Value | None, **attrs: Any) -> ir.Value:
        """Add a node with one output; `domain=` selects another operator set."""
        return self.multi(op_type, 1, *inputs, **attrs)[0]

    def plus(self, x: ir.Value, term: ir.Value | Array | None) -> ir.Value:
        """Add a term, such as a bias, if there is one."""
        if term is None:
            return x
        return self.op("Add", x, term if isinstance(term, ir.Value) else self.const(term))

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        """Reshape to a constant shape, in which 0 copies an axis and -1 takes the rest."""
        return self.op("Reshape", x, self.ints(*shape))

    def transpose(self, x: ir.Value, *perm: int) -> ir.Value:
        """Permute the axes."""
        return self.op("Transpose", x, perm=list(perm))

    def replace(self, *results: ir.Value) -> None:
        """Let `results` stand for the anchor's outputs, under their names, and remove it.

        Constants that only the anchor read go with it; other dead nodes stay for a later pass.
        """
        for old, new in zip(self.anchor.outputs, results, strict=False):
            producer = new.producer()
            if producer is None or not (producer.name or "").startswith(self._prefix):
                # A value from elsewhere keeps its own name.
                new = self.op("Identity", new)
            name, old.name = old.name, self._name()
            new.name = name
            copy_type(old, new)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        remove(self.anchor)


def names_in(graph: ir.Graph) -> set[str | None]:
    """Collect the names of a graph's nodes and of their outputs."""
    nodes = list(graph)
    return {node.name for node in nodes} | {y.name for node in nodes for y in node.outputs}


def remove(node: ir.Node) -> None:
    """Remove a node that nothing reads, and the constants that only it read."""
    assert node.graph is not None
    inputs = [value for value in node.inputs if value is not None]
    node.graph.remove(node, safe=True)
    for value in inputs:
        unread = not (value.uses() or value.is_graph_input() or value.is_graph_output())
        if unread and value.is_initializer():
            assert isinstance(value.graph, ir.Graph) and value.name
            del value.graph.initializers[value.name]


def array(value: ir.Value | None) -> Array:
    """Read a constant."""
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()
