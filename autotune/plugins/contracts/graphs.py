"""Running and comparing models, for the tests of rewrites and kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from autotune.transforms.graph.normalize import normalize

Feed = Mapping[str, Any]


def normalized(proto: onnx.ModelProto) -> ir.Model:
    model = ir.from_proto(onnx.load_from_string(proto.SerializeToString()))
    normalize(model)
    return model


def serialized(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


def session(data: bytes, *, optimize: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(data, options)


def run(data: bytes, feeds: Sequence[Feed], optimize: bool = False) -> list[list[Any]]:
    loaded = session(data, optimize=optimize)
    return [loaded.run(None, feed) for feed in feeds]


def assert_same_outputs(
    original: onnx.ModelProto,
    model: ir.Model,
    feeds: Sequence[Feed],
    limit: float = 1e-4,
    optimize: bool = False,
) -> None:
    expected = run(original.SerializeToString(), feeds)
    for wanted, got in zip(expected, run(serialized(model), feeds, optimize), strict=True):
        for a, b in zip(wanted, got, strict=True):
            if isinstance(a, np.ndarray) and a.dtype.kind == "f":
                peak = float(np.abs(a).max(initial=1e-3))
                np.testing.assert_allclose(b, a, rtol=0, atol=limit * peak, strict=True)
            else:
                np.testing.assert_equal(b, a)


def assert_normal_form(original: onnx.ModelProto, model: ir.Model) -> None:
    """The interface is as declared, names are unique and every result has a type."""
    graph = ir.to_proto(model).graph
    weights = {w.name for w in original.graph.initializer} if original.ir_version < 4 else set()
    before = [*original.graph.input, *original.graph.output]
    declared = [(v.name, v.type) for v in before if v.name not in weights]
    assert [(v.name, v.type) for v in (*graph.input, *graph.output)] == declared
    nodes = list(model.graph.all_nodes())
    for names in ([n.name for n in nodes], [v.name for n in nodes for v in n.outputs if v.uses()]):
        assert all(names)
        assert len(set(names)) == len(names)
    assert all(node.outputs[0].type is not None for node in nodes)
