"""Running and comparing models, with the helpers of the published contract tests."""

from __future__ import annotations

import onnx_ir as ir

from autotune.plugins.contracts.graphs import (
    Feed,
    assert_normal_form,
    assert_same_outputs,
    normalized,
    run,
    serialized,
)

__all__ = ["Feed", "assert_normal_form", "assert_same_outputs", "normalized", "run", "serialized"]


def operators(model: ir.Model) -> list[str]:
    return [node.op_type for node in model.graph.all_nodes()]
