"""Counting each node's arithmetic, from the shapes that it has in a run on the CPU."""

from __future__ import annotations

import math
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from autotune.builder.ranges import FeedFile
from autotune.measure.worker import end_profile
from autotune.model.facts import ModelFile
from autotune.targets.placement import Work

Shapes = list[list[int]]

_SHRINKS = ("Reduce", "Pool", "ArgM", "TopK")


def name_nodes(file: ModelFile, destination: Path) -> ModelFile:
    """Return a model in which every node has its own name: placement is told by name."""
    from autotune.model.load import load, save

    model = load(file.path)
    nodes = list(model.graph.all_nodes())
    names = Counter(node.name for node in nodes)
    unclear = [node for node in nodes if not node.name or names[node.name] > 1]
    for index, node in enumerate(unclear):
        node.name = f"{node.op_type} #{index} to {node.outputs[0].name}"
    return save(model, destination) if unclear else file


def count_arithmetic(model: ModelFile, feed: FeedFile) -> list[Work]:
    """List a model's nodes after the basic optimizations, which come before placement."""
    import onnx_ir as ir
    import onnxruntime as ort

    from autotune.builder.child.sessions import session_options

    options = session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    config = options.add_session_config_entry
    config("session.optimized_model_external_initializers_file_name", "basic.data")
    config("session.disable_prepacking", "1")  # The profiler omits the shapes of packed weights.
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "basic.onnx"))
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = ort.InferenceSession(model.path, options, ["CPUExecutionProvider"])
        session.run(None, feed.read())
        events, graph = end_profile(session)[0]["nodes"], ir.load(Path(folder, "basic.onnx")).graph
    named: dict[str, float] = defaultdict(float)
    for event in events:
        named[event["name"]] += arithmetic(event["op_type"], event["inputs"], event["outputs"])
    return [
        Work(
            name=node.name or "",
            op_type=node.op_type,
            amount=named[node.name or ""],
            reads=tuple(str(value.name) for value in node.inputs if value is not None),
            writes=tuple(value.name for value in node.outputs if value.name),
        )
        for node in graph.all_nodes()
    ]


def arithmetic(op_type: str, inputs: Shapes, outputs: Shapes) -> float:
    """Count a product's multiply-adds, and for any other node the values that it handles."""
    if not (inputs and outputs):
        return 1
    first, result = math.prod(inputs[0]), math.prod(outputs[0])
    weights = [shape for shape in inputs[1:] if len(shape) > 1]
    if "Conv" in op_type and weights:
        return (first if "Transpose" in op_type else result) * math.prod(weights[0][1:])
    if "MatMul" in op_type and inputs[0]:
        return result * inputs[0][-1]
    if "Gemm" in op_type and outputs[0]:
        return first * outputs[0][-1]
    if op_type.endswith(("LSTM", "GRU", "RNN", "Attention")) and first:
        return first / inputs[0][-1] * sum(map(math.prod, weights[:2]))
    if op_type == "Einsum":
        return math.sqrt(result * math.prod(map(math.prod, inputs)))
    return first if any(word in op_type for word in _SHRINKS) else result
