"""Between nodes and cases: describe a node as a case, and build a model that runs one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autotune.model.case import Attribute, Case
from autotune.transforms.graph.nodes import is_weight
from autotune.transforms.graph.normalize import OPSET

OPERATORS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
SITE = "site"


def case_of(node: ir.Node, input_shape: Sequence[int]) -> Case | None:
    """Describe a node whose first input has this shape; None if no kernel could take it."""
    if node.domain or node.op_type not in OPERATORS:
        return None
    constants = [value for value in node.inputs[1:] if value is not None]
    weight = constants[0].const_value
    if weight is None or weight.dtype != ir.DataType.FLOAT or not all(map(is_weight, constants)):
        return None
    attributes: dict[str, Attribute] = {
        name: tuple(attr.value) if attr.type == ir.AttributeType.INTS else attr.value
        for name, attr in sorted(node.attributes.items())
        if name != "kernel_shape"
    }
    shapes = tuple(input_shape), tuple(weight.shape.numpy())
    return Case(node.op_type, *shapes, tuple(attributes.items()), bias=len(constants) > 1)


def case_model(case: Case, seed: int = 0) -> ir.Model:
    """Build a model from `x` to `y` whose one node, named `SITE`, has seeded weights."""
    rng = np.random.default_rng(seed)
    attributes = dict(case.attributes)
    x = ir.val("x", ir.DataType.FLOAT, case.input_shape)
    shapes = [case.weight_shape] if case.weight_shape else []
    if case.bias:
        shapes.append((_filters(case),))
    scale = np.float32(math.prod(case.weight_shape[1:]) ** -0.5)
    weights = [
        ir.val(name, const_value=ir.tensor(rng.standard_normal(shape, np.float32) * scale))
        for name, shape in zip(("weight", "bias"), shapes, strict=False)
    ]
    y = ir.val("y", ir.DataType.FLOAT)
    node = ir.node(case.op_type, [x, *weights], attributes, outputs=[y], name=SITE)
    graph = ir.Graph(
        [x], [y], nodes=[node], initializers=weights, opset_imports={"": OPSET}, name="case"
    )
    return ir.Model(graph, ir_version=8)


def _filters(case: Case) -> int:
    attributes = dict(case.attributes)
    if case.op_type == "Conv" or attributes.get("transB"):
        return case.weight_shape[0]
    group = attributes.get("group", 1)
    assert isinstance(group, int)
    return case.weight_shape[1] * group
