"""ONNX's inference for one node. Layers repeat and graphs are inferred often, so it is cached."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Mapping, Sequence

import onnx
import onnx_ir as ir

from autotune.transforms.graph import shape_rules
from autotune.transforms.graph.emit import Array
from autotune.transforms.graph.equalities import Size
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN
from autotune.transforms.graph.proved import sizes

# An output's type and shape, or None if nothing is inferred of it.
Inferred = tuple[ir.TypeProtocol | None, list[Size] | None] | None

_PLAIN = (int, float, str, bytes)
_MOST_CACHED = 50_000
_CACHE: dict[Hashable, list[Inferred]] = {}


def infer_outputs(
    node: ir.Node, contents: Sequence[Array | None], imports: Mapping[str, int]
) -> list[Inferred]:
    """Infer each output, given the `contents` of those inputs that are known."""
    data = [None if array is None or array.dtype == object else array for array in contents]
    key = _key(node, data, imports)
    if (found := _CACHE.get(key)) is None:
        types = _types(node, data, imports)
        found = [_read(types.get(value.name or "")) for value in node.outputs]
        if len(_CACHE) >= _MOST_CACHED:
            _CACHE.clear()
        if key:
            _CACHE[key] = found
    # Values change their types in place.
    return [each and (_copy(each[0]), copy.copy(each[1])) for each in found]


def _key(node: ir.Node, data: Sequence[Array | None], imports: Mapping[str, int]) -> Hashable:
    """Give all that inference depends on; None where that includes a tensor or a sequence."""
    parts: list[Hashable] = [node.domain, node.op_type, *imports.items()]
    for name, attribute in node.attributes.items():
        values = attribute.value if isinstance(attribute.value, list | tuple) else [attribute.value]
        if not all(isinstance(each, _PLAIN) for each in values):
            return None
        parts.append((name, attribute.type, *values))
    for value, array in zip(node.inputs, data, strict=True):
        if value is not None and not isinstance(value.type, ir.TensorType):
            return None
        shape = sizes(value)
        held = None if array is None else (array.dtype, array.shape, array.tobytes())
        parts.append(value and (value.dtype, None if shape is None else tuple(shape), held))
    return (*parts, tuple(bool(value.name) for value in node.outputs))


def _types(
    node: ir.Node, data: Sequence[Array | None], imports: Mapping[str, int]
) -> dict[str, onnx.TypeProto]:
    fused = node.domain in ("", RUNTIME_DOMAIN) and node.inputs
    if fused and node.op_type in shape_rules.LIKE_INPUT and node.inputs[0] is not None:
        return {str(node.outputs[0].name): _type_proto(node.inputs[0])}
    given = [(x, array) for x, array in zip(node.inputs, data, strict=True) if x is not None]
    if any(x.type is None for x, _ in given):
        return {}
    types = {str(x.name): _type_proto(x) for x, _ in given}
    tensors = {str(x.name): onnx.numpy_helper.from_array(a) for x, a in given if a is not None}
    opsets = [onnx.helper.make_opsetid(*item) for item in imports.items()]
    try:
        domain, op_type = node.domain, node.op_type
        if standard := shape_rules.standard_form(node):
            domain, op_type = "", standard[0]
        schema = onnx.defs.get_schema(op_type, imports.get(domain, 1), domain)
        proto = ir.serde.serialize_node(node)
        if standard:
            passed = [a for a in proto.attribute if a.name in standard[1]]
            proto = onnx.helper.make_node(op_type, proto.input[:3], proto.output)
            proto.attribute.extend(passed)
        return onnx.shape_inference.infer_node_outputs(
            schema, proto, types, tensors, opset_imports=opsets
        )
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        ValueError,
    ):
        return {}


def _type_proto(value: ir.Value) -> onnx.TypeProto:
    if isinstance(value.type, ir.TensorType):
        return onnx.helper.make_tensor_type_proto(int(value.type.dtype), sizes(value))
    return ir.serde.serialize_value(ir.Value(name=value.name, type=value.type)).type


def _read(proto: onnx.TypeProto | None) -> Inferred:
    if proto is None:
        return None
    shape = sizes(ir.Value(shape=ir.serde.deserialize_type_proto_for_shape(proto)))
    return ir.serde.deserialize_type_proto_for_type(proto), shape


def _copy(kind: ir.TypeProtocol | None) -> ir.TypeProtocol | None:
    if isinstance(kind, ir.TensorType):
        return ir.TensorType(kind.dtype, denotation=kind.denotation)
    return copy.deepcopy(kind)
