"""Reading a model's facts off its graph."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir as ir

from autotune.model import map_types
from autotune.model.facts import Axis, Layer, ModelFacts, ModelFile, Port
from autotune.model.index_limits import index_limits
from autotune.model.load import load_with_files, tensors
from autotune.model.runtimes import oldest_runtime

_RUNTIME_DOMAINS = {"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc"}
_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU", "RNN"}
_INTEGER_KERNELS = ("QLinear", "Integer", "NBits", "QGemm", "QAttention", "DequantizeLinear")
_LARGEST = 10
_DENORMAL_SAMPLE_BYTES = 64 << 20


def census(path: Path) -> ModelFacts:
    """Describe the model in a file."""
    model, path, weight_files = load_with_files(path)
    graph = model.graph
    nodes = [*graph.all_nodes(), *(n for f in model.functions.values() for n in f.all_nodes())]
    local = {(function.domain, function.name) for function in model.functions.values()}
    nodes = [node for node in nodes if (node.domain, node.op_type) not in local]
    custom = {f"{n.domain}.{n.op_type}" for n in nodes if n.domain not in _RUNTIME_DOMAINS}
    operators = Counter(node.op_type for node in nodes)
    fed = [value for value in graph.inputs if not value.is_initializer()]
    defaults = [str(value.name) for value in graph.inputs if value.is_initializer()]
    stored: Counter[ir.DataType] = Counter()
    for tensor in tensors(model):
        stored[tensor.dtype] += tensor.size
    half_ports = any(v.dtype == ir.DataType.FLOAT16 for v in (*fed, *graph.outputs))
    return ModelFacts(
        file=ModelFile.read(path, weight_files),
        opset=model.opset_imports.get("", 0),
        inputs=tuple(map(port, fed)),
        outputs=tuple(map(port, graph.outputs)),
        operators=dict(operators.most_common()),
        custom_operators=tuple(sorted(custom)),
        largest_layers=_largest_layers(nodes),
        overridable=tuple(defaults) if model.ir_version >= 4 else (),
        index_limits=index_limits(model),
        sampled_outputs=_sampled_outputs(graph) if "Multinomial" in operators else (),
        forks=_forks(graph),
        denormal_weights=_denormal_weights(model),
        float16=half_ports or stored[ir.DataType.FLOAT16] > stored[ir.DataType.FLOAT],
        quantized=any(mark in op for op in operators for mark in _INTEGER_KERNELS),
        oldest_runtime=oldest_runtime(model),
    )


def port(value: ir.Value) -> Port:
    """Describe an input or output."""
    # An optional tensor that is given is fed and returned like any other.
    kind = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
    if not isinstance(kind, ir.TensorType):
        name = "map" if map_types.DOMAIN in repr(kind) else str(kind)
        return Port(str(value.name), name, None, tensor=False)
    dtype = kind.dtype
    name = "str" if dtype == ir.DataType.STRING else dtype.numpy().name
    shape = None if value.shape is None else tuple(map(_axis, value.shape))
    return Port(str(value.name), name, shape)


def _axis(dim: int | ir.SymbolicDim) -> Axis:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim.value in (None, "", "?", "None", "-1") else str(dim.value)


def _largest_layers(nodes: list[ir.Node]) -> tuple[Layer, ...]:
    layers = []
    for node in nodes:
        weights = [ir.convenience.get_const_tensor(value) for value in node.inputs if value]
        size = sum(w.nbytes for w in weights if w is not None and w.dtype != ir.DataType.STRING)
        if size:
            layers.append(Layer(node.name or str(node.outputs[0].name), node.op_type, size))
    return tuple(sorted(layers, key=lambda layer: -layer.weight_bytes)[:_LARGEST])


def _sampled_outputs(graph: ir.Graph) -> tuple[str, ...]:
    sampled: set[ir.Value | None] = set()
    graph.sort()
    for node in graph:
        inner = ir.traversal.RecursiveGraphIterator([node])  # type: ignore[arg-type]
        if any(n.op_type == "Multinomial" or not sampled.isdisjoint(n.inputs) for n in inner):
            sampled.update(node.outputs)
    return tuple(str(value.name) for value in graph.outputs if value in sampled)


def _forks(graph: ir.Graph) -> int:
    """Count the heavy nodes that are off the longest path, and so could run beside it."""
    depth: dict[ir.Node, int] = {}
    for node in graph:
        before = max((depth.get(other, 0) for other in node.predecessors()), default=0)
        depth[node] = before + (node.op_type in _HEAVY)
    return sum(node.op_type in _HEAVY for node in graph) - max(depth.values(), default=0)


def _denormal_weights(model: ir.Model) -> int:
    count, room = 0, _DENORMAL_SAMPLE_BYTES
    for tensor in tensors(model):
        if tensor.dtype == ir.DataType.FLOAT and tensor.nbytes <= room:
            room -= tensor.nbytes
            size = np.abs(tensor.numpy())
            count += int(np.count_nonzero((size > 0) & (size < np.finfo(np.float32).tiny)))
    return count
