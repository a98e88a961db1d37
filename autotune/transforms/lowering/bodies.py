"""The function bodies that ONNX gives for its own operators, copied into a graph."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter

# Other operators have bodies too, but those loop, draw random numbers or are no more primitive.
WITH_BODY = frozenset({
    "Attention", "CastLike", "Celu", "Clip", "Elu", "Gelu", "GreaterOrEqual", "GroupNormalization",
    "HardSigmoid", "HardSwish", "LayerNormalization", "LeakyRelu", "LessOrEqual", "LogSoftmax",
    "MeanVarianceNormalization", "Mish", "PRelu", "ReduceL1", "ReduceL2", "ReduceLogSum",
    "ReduceSumSquare", "RMSNormalization", "RotaryEmbedding", "Selu", "Shrink", "Softmax",
    "Softsign", "Swish", "ThresholdedRelu",
})  # fmt: skip


def inline_body(node: ir.Node, emit: Emitter, opset: int) -> list[ir.Value | None] | None:
    """Emit the body of a standard operator and give its results; None if it has none here."""
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        body = _body(node, schema, opset)
    except (onnx.defs.SchemaError, RuntimeError, ValueError):
        return None
    if body is None or any(a.HasField("g") for step in body.node for a in step.attribute):
        return None
    given = {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    } | dict(node.attributes)
    values = dict(zip(body.input, node.inputs, strict=False))
    for step in body.node:
        attributes = _attributes(step, given)
        if step.op_type == "Constant":
            (attribute,) = attributes.values()
            values[step.output[0]] = _constant(attribute, emit)
            continue
        inputs = [values.get(name) for name in step.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        made = emit.multi(step.op_type, len(step.output), *inputs, domain="", **attributes)
        values.update((name, v) for name, v in zip(step.output, made, strict=True) if name)
    return [values.get(name) for name in body.output]


def _body(node: ir.Node, schema: onnx.defs.OpSchema, opset: int) -> onnx.FunctionProto | None:
    fixed = schema.function_opset_versions  # type: ignore[attr-defined]
    dependent = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((v for v in (*fixed, *dependent) if v <= opset), default=None)
    if version is None or any(value is not None and value.type is None for value in node.inputs):
        return None
    if version in fixed:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [ir.serde.serialize_value(v).type if v else onnx.TypeProto() for v in node.inputs]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version,
            ir.serde.serialize_node(node).SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    body = onnx.FunctionProto.FromString(data)
    return body if body.node else None


def _attributes(step: onnx.NodeProto, given: Mapping[str, ir.Attr]) -> dict[str, ir.Attr]:
    """Resolve the attributes that refer to those of the node."""
    found = {}
    for proto in step.attribute:
        if not proto.ref_attr_name:
            found[proto.name] = ir.serde.deserialize_attribute(proto)
        elif (source := given.get(proto.ref_attr_name)) is not None:
            found[proto.name] = ir.Attr(proto.name, source.type, source.value)
    return found


def _constant(attribute: ir.Attr, emit: Emitter) -> ir.Value:
    if attribute.type == ir.AttributeType.TENSOR:
        array = attribute.as_tensor().numpy()
        return emit.const(array, array.dtype)
    return emit.const(attribute.value, np.int64 if "int" in attribute.name else np.float32)
