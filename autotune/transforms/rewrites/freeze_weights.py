"""Weights that are also inputs become constants, which the runtime can fold, fuse and pack.

This changes the deployment contract: those inputs can no longer be overridden.
"""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.normalize import refresh


def freeze_weights(model: ir.Model, settings: Settings, /) -> Outcome:
    """Freeze every input that has a default; the sites are the nodes that read one."""
    weights = [value for value in model.graph.inputs if value.is_initializer()]
    sites = dict.fromkeys(str(node.name) for value in weights for node in value.consumers())
    if not sites:
        return Outcome(declined="no weight is also an input of the model")
    for value in weights:
        model.graph.inputs.remove(value)
    refresh(model)
    return Outcome(tuple(sites))
