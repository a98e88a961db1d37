"""Types and shapes for every value, and constants for what depends on no input.

ONNX infers each node; this module adds what ONNX loses on models with free axes. It follows
sizes through Shape, Slice, Concat and the like into Reshape and Expand, and it names every
unknown axis, so that two axes with one name are known to be equal. It starts from the inputs'
ranks and fixed sizes alone; `proved` says why, and `equalities` what else the graph forces.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph import folding, proved, shape_rules
from autotune.transforms.graph.emit import Array
from autotune.transforms.graph.equalities import Equalities, Size
from autotune.transforms.graph.node_inference import infer_outputs
from autotune.transforms.graph.nodes import fixed_shape
from autotune.transforms.graph.proved import axis_name, set_sizes, sizes

# Nodes of this domain are hidden from transforms for a while. Their outputs keep the shapes that
# were inferred before, so nothing may change the shapes of their inputs.
KEPT_DOMAIN = "autotune.kept"
# Inference reads the contents of constants no larger than this.
SMALL = 64
# Folding may make a constant this large; the runtime folds larger ones when it loads.
FOLD_LIMIT = 1 << 22
# Exporters write "to the end" as a Slice that ends here or later.
OPEN_END = 10**9

# Folding these on a large scale would make the file larger.
_GROWING = ("Cast", "ConstantOfShape", "Expand", "Range")
_LOOPS = ("Loop", "Scan")
BROADCASTING = (
    "Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max",
    "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor",
)  # fmt: skip


def infer(model: ir.Model, *, solving: bool = False) -> dict[ir.Value, Array]:
    """Fill in types and shapes and fold constants, in one pass; the interface stays.

    Returns the contents of the tensors that hold sizes of free axes. Which free axes the operators
    force to be equal is worked out if inputs share an axis name, or with `solving`.
    """
    inference = _Inference(model)
    inference.solving |= solving
    inference.visit(model.graph)
    return inference.contents


class _Inference:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.contents: dict[ir.Value, Array] = {}
        # Axes of size min(n, free axis) with n > 1, as when a table of positions is cut to length.
        self.capped: dict[Size, Size] = {}
        self.declared = set(model.graph.outputs)
        self.facts = Equalities()
        # Input axes that share a name count as distinct, until the operators prove them equal.
        self.solving = proved.name_input_axes(model.graph)
        for value in model.graph.inputs:
            for size in sizes(value) or ():
                self.facts.find(size)

    def visit(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                value.dtype = value.const_value.dtype
                value.shape = ir.Shape(value.const_value.shape.numpy())
        for node in graph:
            bodies = [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
            for body in bodies:
                self._visit_body(node, body)
            if node.domain == KEPT_DOMAIN:
                continue
            if node.op_type == "If" and not node.domain:
                self._infer_if(node, bodies)
            elif bodies:
                # The body of a Loop has one more output than the node: its condition.
                for value, end in zip(node.outputs[::-1], bodies[0].outputs[::-1], strict=False):
                    value.type = value.type or (end.type if node.op_type in _LOOPS else None)
                for value in node.outputs:
                    set_sizes(value, None, declare=False)
            else:
                self._infer_node(node)
                self._fold(node, graph)
        if self.solving:
            self._unify_names(graph)

    def _visit_body(self, node: ir.Node, body: ir.Graph) -> None:
        for index, value in enumerate(body.inputs):
            # The runtime makes a Loop's counter to suit the body; other inputs are not checked.
            counter = node.op_type == "Loop" and index == 0
            set_sizes(value, proved.declared_sizes(value) if counter else None, declare=False)
        outer, self.facts = self.facts, self.facts.copy()
        self.visit(body)
        self.facts = outer

    def _unify_names(self, graph: ir.Graph) -> None:
        """Give one name to the axes that the graph forces to be equal."""
        self.facts.solve()
        inner = ir.traversal.RecursiveGraphIterator(graph)
        for value in (*graph.inputs, *(value for node in inner for value in node.outputs)):
            shape = sizes(value) or []
            if (found := [self.facts.find(size) for size in shape]) != shape:
                proved.rename_sizes(value, found)
            if (held := self.contents.get(value)) is not None:
                found = [self.facts.find(size) for size in held.flat]
                self.contents[value] = np.array(found, object).reshape(held.shape)

    def _known(self, value: ir.Value | None, limit: int) -> Array | None:
        if value is None or value.const_value is None or value.is_graph_input():
            return None if value is None else self.contents.get(value)
        tensor = value.const_value
        if tensor.size > limit or tensor.dtype == ir.DataType.STRING:
            return None
        return tensor.numpy()

    def _set(self, value: ir.Value, shape: Sequence[Size] | None, *, opaque: bool = False) -> None:
        if shape is not None:
            named = [axis_name(value, i) if d is None else d for i, d in enumerate(shape)]
            shape = [self.facts.find(size) for size in named]
        set_sizes(value, shape, declare=not opaque and value not in self.declared)

    def _infer_if(self, node: ir.Node, branches: list[ir.Graph]) -> None:
        for value, *ends in zip(node.outputs, *(b.outputs for b in branches), strict=True):
            value.type = value.type or ends[0].type
            a, b = map(sizes, ends)
            if a is not None and b is not None and len(a) == len(b):
                self._set(value, [p if p == q else None for p, q in zip(a, b, strict=True)])
            else:
                self._set(value, None, opaque=True)

    def _infer_node(self, node: ir.Node) -> None:
        constants = [self._known(value, SMALL) for value in node.inputs]
        results = infer_outputs(node, constants, self.model.opset_imports)
        for index, (value, result) in enumerate(zip(node.outputs, results, strict=True)):
            if result is None:
                given = [sizes(x) for x in node.inputs]
                shape = None if index else shape_rules.first_output(node, given)
                self._set(value, shape, opaque=True)
                continue
            kind, inferred = result
            if value not in self.declared:
                value.type = kind or value.type
            shape = self._follow_sizes(node, inferred)
            self._set(value, inferred if shape is None else shape)
        if self.solving and not node.domain:
            self._note_equalities(node)

    def _note_equalities(self, node: ir.Node) -> None:
        """Note the sizes without which the node would fail."""
        if node.op_type not in ("Concat", "MatMul", "Reshape"):
            return
        shapes, result = [sizes(value) for value in node.inputs], sizes(node.outputs[0])
        if node.op_type == "Reshape" and shapes[0] is not None and result is not None:
            self.facts.equate_products(shapes[0], result)
        elif node.op_type == "MatMul" and shapes[0] and shapes[1]:
            self.facts.equate(shapes[0][-1], shapes[1][-2:][0])
        elif node.op_type == "Concat" and result:
            axis = node.attributes["axis"].as_int() % len(result)
            for shape in shape_rules.filled_operands(node):
                for i, (size, joined) in enumerate(zip(shape, result, strict=False)):
                    if i != axis:
                        self.facts.equate(size, joined)

    def _follow_sizes(self, node: ir.Node, inferred: list[Size] | None) -> list[Size] | None:
        """Work out what ONNX does not: None leaves the shape that it `inferred`."""
        if node.domain:
            return None
        if node.op_type == "Add" or (self.solving and node.op_type in BROADCASTING):
            return self._broadcast(node, [sizes(value) for value in node.inputs])
        if node.op_type == "MatMul" and self.solving:
            a, b = map(sizes, node.inputs)
            if a is None or b is None or min(len(a), len(b)) < 2:
                return None
            return [*(self._broadcast(node, [a[:-2], b[:-2]]) or ()), a[-2], b[-1]]
        if node.op_type == "Concat" and inferred:
            return shape_rules.concatenated(node, inferred)
        return self._follow_contents(node, inferred)

    def _follow_contents(self, node: ir.Node, inferred: list[Size] | None) -> list[Size] | None:
        """Work out the shapes that depend on the contents of a tensor."""
        if node.op_type == "Range":
            start, limit, step = (self._known(value, 1) for value in node.inputs)
            counts = start == 0 and step == 1 and limit is not None and limit.dtype == object
            return [limit.item()] if counts and limit is not None else None
        if node.op_type not in ("Reshape", "Expand", "ConstantOfShape", "Slice"):
            return None
        source = sizes(node.inputs[0])
        if node.op_type == "Slice":
            return self._sliced(node, source, inferred)
        contents = self._known(node.inputs[-1], SMALL)
        length = sizes(node.inputs[-1])
        if contents is not None and contents.ndim == 1:
            target = contents.tolist()
        elif length and isinstance(length[0], int) and length[0] <= SMALL:
            target = [None] * length[0]
        else:
            return None
        if node.op_type == "Reshape":
            return self._reshaped(node, source, target)
        if node.op_type == "Expand":
            return self._broadcast(node, [source, target])
        return list(target)

    def _sliced(
        self, node: ir.Node, source: list[Size] | None, inferred: list[Size] | None
    ) -> list[Size] | None:
        given = [self._known(value, SMALL) for value in node.inputs[1:]]
        starts, ends, axes, steps = (*given, None, None, None, None)[:4]
        if source is None or axes is None or axes.dtype == object:
            return None
        shape = inferred or [None] * len(source)
        cut = [axis % len(source) for axis in axes.tolist()]
        if starts is not None and ends is not None and (len(given) < 4 or steps is not None):
            for i, axis in enumerate(list(cut)):
                end, size = ends.tolist()[i], source[axis]
                if starts[i] != 0 or (steps is not None and steps[i] != 1):
                    continue
                if isinstance(end, int) and end >= OPEN_END:
                    cut.remove(axis)
                elif isinstance(end, str) and isinstance(size, int) and size > 1:
                    self.capped[axis_name(node.outputs[0], axis)] = end
        return [shape[i] if i in cut else size for i, size in enumerate(source)]

    def _broadcast(self, node: ir.Node, shapes: list[list[Size] | None]) -> list[Size] | None:
        known = [shape for shape in shapes if shape is not None]
        if len(known) < len(shapes):
            return None
        rank = max(map(len, known))
        result: list[Size] = []
        aligned = ([1] * (rank - len(shape)) + shape for shape in known)
        for axis, column in enumerate(zip(*aligned, strict=True)):
            size = column[0]
            for other in column[1:]:
                # Only the whole column's broadcast may take the name of the result's axis.
                name = axis_name(node.outputs[0], axis) if len(set(column) - {1}) < 3 else None
                size = self._broadcast_axis(size, other, name)
            result.append(size)
        return result

    def _broadcast_axis(self, a: Size, b: Size, name: str | None) -> Size:
        a, b = self.facts.find(a), self.facts.find(b)
        if not isinstance(a, str) or not isinstance(b, str):
            return shape_rules.broadcast_size(a, b)
        for mine, other in ((a, b), (b, a)):
            # A capped axis that broadcasts with its free axis is equal to it.
            if mine == other or (
                mine in self.capped and self.facts.covers(other, self.capped[mine])
            ):
                return other
        return self.facts.broadcast(a, b, name) if self.solving and name else None

    def _reshaped(self, node: ir.Node, source: list[Size] | None, target: list[Size]) -> list[Size]:
        literal = node.attributes.get_int("allowzero", 0)
        shape = [
            size if size != 0 or literal else source[i] if source and i < len(source) else None
            for i, size in enumerate(target)
        ]
        if -1 in shape:
            axis, others = shape.index(-1), [size for size in shape if size != -1]
            shape[axis] = None if source is None else shape_rules.quotient(source, others)
            if self.solving and source is not None and shape[axis] is None:
                shape[axis] = self.facts.quotient(source, others, axis_name(node.outputs[0], axis))
        return shape

    def _fold(self, node: ir.Node, graph: ir.Graph) -> None:
        value = node.outputs[0]
        array = self._contents(node)
        if array is None or value.dtype is None:
            return
        if array.dtype == object and not all(isinstance(d, int) for d in array.flat):
            self.contents[value] = array
        elif not value.is_graph_output():
            tensor = ir.tensor(np.array(array, value.dtype.numpy(), order="C"))
            constant = ir.val(value.name, tensor.dtype, array.shape, const_value=tensor)
            value.replace_all_uses_with(constant)
            graph.remove(node, safe=True)
            graph.register_initializer(constant)

    def _contents(self, node: ir.Node) -> Array | None:
        if node.op_type == "Shape" and not node.domain:
            shape = sizes(node.inputs[0])
            span = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            return None if shape is None else np.array(shape[span], object)
        if (result := fixed_shape(node.outputs[0])) is None:
            return None
        if node.op_type not in folding.MOVES and node.op_type not in folding.ARITHMETIC:
            return None
        limit = SMALL**2 if node.op_type in _GROWING else FOLD_LIMIT
        unknown = (x for x in node.inputs if x and x.const_value is None and x not in self.contents)
        if math.prod(result) > limit or not all(map(_is_short_list, unknown)):
            return None
        inputs = [self._known(value, FOLD_LIMIT) for value in node.inputs]
        for i, value in enumerate(node.inputs):
            if value is not None and inputs[i] is None:
                if node.op_type != "Concat" or not _is_short_list(value):
                    return None
                inputs[i] = np.array([None] * int((sizes(value) or [0])[0] or 0), object)
        return folding.evaluate(node, inputs)


def _is_short_list(value: ir.Value) -> bool:
    shape = sizes(value) or []
    short = len(shape) == 1 and isinstance(shape[0], int) and shape[0] <= SMALL
    return short and value.dtype in (ir.DataType.INT32, ir.DataType.INT64)
