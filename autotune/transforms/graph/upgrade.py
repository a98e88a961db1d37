"""Raising a model's opset, so that it still computes what the runtime's old kernels did.

ONNX's converter does most of it. Where its result differs from the runtime's old kernel, this
module corrects the node, or refuses the model if no operator of the new opset is equivalent.

The runtime also has operators in the default domain that ONNX lacks at the model's opset, such as
SimplifiedLayerNormalization, or LayerNormalization before 17. They pass the converter unseen.
"""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

from autotune.transforms.graph import proved, shapes
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import is_used, operand
from autotune.transforms.graph.retired import RETIRED, replace_retired

SOFTMAXES = ("Hardmax", "LogSoftmax", "Softmax")
# The converter leaves every domain alone but the default one.
_UNSEEN = "autotune.unseen"


def upgraded(model: ir.Model, opset: int) -> ir.Model:
    """Give a copy in the new opset, or raise a `ValueError` with the reason why there is none."""
    old = model.opset_imports[""]
    for node in model.graph.all_nodes():
        if reason := _why_unconvertible(node, old):
            raise ValueError(f"opset {old} cannot be converted to {opset}: {reason}")
    result = _converted(model, opset)
    before = {node.name: node.op_type for node in model.graph.all_nodes()}
    for node in list(result.graph.all_nodes()):
        if node.domain:
            continue
        if node.op_type in RETIRED:
            replace_retired(node)
        elif old < 11 and node.op_type == "Resize":
            _fix_resize(node, may_shrink=before.get(node.name) == "Resize")
        elif old < 11 and node.op_type in ("Clip", "Pad"):
            _fix_constants(node)
        elif old < 13 and node.op_type == "Reshape" and node.name not in before:
            _fix_unflatten(node)
    return result


def _why_unconvertible(node: ir.Node, old: int) -> str:
    if node.domain:
        return ""
    if node.op_type == "Scan" and old < 9:
        return f"the Scan '{node.name}' runs over a batch, which later ones do not"
    if node.op_type == "MeanVarianceNormalization" and old < 9:
        return f"the MeanVarianceNormalization '{node.name}' has attributes that later ones lack"
    masks = node.outputs[1:] if node.op_type == "Dropout" and old < 12 else ()
    if is_used(*masks):
        return f"the mask of the Dropout '{node.name}' is read, and later ones fill it differently"
    return ""


def _converted(model: ir.Model, opset: int) -> ir.Model:
    """Convert a copy without its weights, which may be too large to serialize."""
    without_weights = proved.proved_copy(model)
    weights = {}
    for name, value in list(without_weights.graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and (tensor.size > shapes.SMALL or value.is_graph_input()):
            weights[name] = tensor
            del without_weights.graph.initializers[name]
            value.const_value = None
            if not value.is_graph_input():
                value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
                without_weights.graph.inputs.append(value)
    old = model.opset_imports[""]
    for node in without_weights.graph.all_nodes():
        if not node.domain and not onnx.defs.has(node.op_type, old):
            node.domain = _UNSEEN
            without_weights.opset_imports[_UNSEEN] = 1
    try:
        converted = onnx.version_converter.convert_version(ir.to_proto(without_weights), opset)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        # The reason comes after a place in ONNX's source and the assertion that failed there.
        reason = str(error).rpartition("` failed: ")[2]
        raise ValueError(f"opset {old} cannot be converted to {opset}: {reason}") from error
    result = ir.from_proto(converted)
    result.opset_imports.pop(_UNSEEN, None)
    for node in result.graph.all_nodes():
        if node.domain == _UNSEEN:
            node.domain = ""
    inputs = list(result.graph.inputs)
    result.graph.inputs.clear()
    result.graph.inputs.extend(inputs[: len(model.graph.inputs)])
    for value in inputs:
        if value.name in weights:
            value.const_value = weights[value.name]
            result.graph.register_initializer(value)
    return result


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    if value is None or value.is_graph_input():
        return None
    return ir.convenience.get_const_tensor(value)


def _fix_resize(node: ir.Node, *, may_shrink: bool) -> None:
    """The old kernel rounds a position down on axes that grow, and up on those that shrink."""
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    if not may_shrink or node.attributes.get_string("mode", "nearest") != "nearest":
        return
    x, region, scales = node.inputs[:3]
    known = _constant(scales)
    if known is not None and (known.numpy() >= 1).all():
        return
    if known is not None and (known.numpy() <= 1).all():
        node.attributes.add(ir.AttrString("nearest_mode", "ceil"))
        return
    # One Resize has one way to round, so the axes that shrink go first.
    emit = Emitter(node, "shrink")
    if known is None:
        down, up = (emit.op(bound, scales, emit.const(1)) for bound in ("Min", "Max"))
    else:
        down, up = (emit.const(bound(known.numpy(), 1)) for bound in (np.minimum, np.maximum))
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "ceil"}
    node.replace_input_with(0, emit.op("Resize", x, region, down, **rounding))
    node.replace_input_with(2, up)


def _fix_constants(node: ir.Node) -> None:
    """The converter turns attributes into float32 inputs, whatever the data's type."""
    node.attributes.pop("value", None)
    dtype = operand(node).dtype
    if dtype in (None, ir.DataType.FLOAT):
        return
    emit = Emitter(node, "typed")
    largest = np.finfo(np.float32).max
    defaults = {1: -largest, 2: largest} if node.op_type == "Clip" else {2: np.float32(0)}
    node.resize_inputs(3)
    for index, default in defaults.items():
        given = _constant(node.inputs[index])
        with np.errstate(over="ignore"):
            number = emit.const(default if given is None else given.numpy(), dtype.numpy())
        node.replace_input_with(index, number)


def _fix_unflatten(node: ir.Node) -> None:
    """The Reshape after a flattened Softmax would take the size of an empty axis for "copy"."""
    softmax = operand(node).producer()
    flatten = softmax.inputs[0].producer() if softmax and softmax.inputs[0] is not None else None
    if not softmax or softmax.op_type not in SOFTMAXES or not flatten:
        return
    shape = proved.sizes(flatten.inputs[0])
    # An empty first axis is copied rightly, if the rows still have it.
    at_risk = shape and shape[bool(flatten.attributes.get_int("axis", 1)) :]
    if at_risk is None or not all(isinstance(size, int) and size for size in at_risk):
        node.attributes.add(ir.AttrInt64("allowzero", 1))
