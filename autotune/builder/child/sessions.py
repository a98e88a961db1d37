"""The CPU sessions that the builder process opens, to look at a graph's values and times."""

from __future__ import annotations

import uuid
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime

from autotune.model import map_types
from autotune.model.load import INLINE_LIMIT, save, weight_bytes
from autotune.transforms.graph.noise import hold_noise

# The user's custom operators, which the parent names when it starts this process.
LIBRARIES: list[str] = []


def session_options(threads: int | None = None) -> Any:
    """Make the options of a quiet session whose threads do not spin between runs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for library in LIBRARIES:
        options.register_custom_ops_library(library)
    return options


def open_graph(
    model: ir.Model, threads: int | None, *, profile: bool = False, optimized: bool = True
) -> Any:
    """Open a session on a graph in memory, with any noise held fixed so that runs compare."""
    options, model = session_options(threads), model.clone()
    # Older runtimes name a profile by the second in which it began.
    options.enable_profiling, options.profile_file_prefix = profile, uuid.uuid4().hex
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the graph's own order, a value is freed as soon as the nodes next to it have read it.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    hold_noise(model)
    source: bytes | Path
    if weight_bytes(model) > INLINE_LIMIT:
        source = save(model, Path("observed.onnx")).path
    else:
        proto = ir.to_proto(ir.external_data.load_to_model(model))
        map_types.restore(proto)
        source = proto.SerializeToString()
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
