"""Jobs that look at the values between a model's nodes, to find where a target goes wrong."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from autotune.builder.child.build_jobs import pipeline_of
from autotune.builder.ranges import FeedFile
from autotune.model.facts import ModelFile
from autotune.space.arguments import Arguments

FLOAT16_MAX = 65504.0
# Other feeds reach further than the few that are looked at.
_HEADROOM = 2


def find_overflow(
    source: ModelFile, transforms: Arguments, feeds: tuple[FeedFile, ...]
) -> list[tuple[str, str]]:
    """Name the nodes that read or write values near the end of float16, with their operators."""
    import onnx_ir as ir

    from autotune.builder.child.observer import Observer

    model = pipeline_of(source).build(transforms, {})[0]
    values = [y for node in model.graph for y in node.outputs if y.dtype == ir.DataType.FLOAT]
    observer = Observer(model, [str(value.name) for value in values], None)
    seen = observer.floats([file.read() for file in feeds])
    large = {name for name, value in seen if np.abs(value).max() * _HEADROOM > FLOAT16_MAX}
    return [
        (str(node.name), node.op_type)
        for node in model.graph
        if any(value and value.name in large for value in (*node.inputs, *node.outputs))
    ]


@dataclass(frozen=True)
class Origin:
    """The node that writes a value, and the values that it reads."""

    node: str
    op_type: str
    reads: tuple[str, ...]


def expose_values(file: ModelFile, destination: Path) -> tuple[ModelFile, dict[str, Origin]]:
    """Save a model that returns every float value; give their origins in the graph's order."""
    import onnx_ir as ir

    from autotune.model.load import load, save
    from autotune.transforms.graph.normalize import normalize

    model = load(file.path)
    normalize(model)
    origins, outputs = {}, model.graph.outputs
    for node in model.graph:
        reads = tuple(str(value.name) for value in node.inputs if value is not None)
        for value in node.outputs:
            origins[str(value.name)] = Origin(str(node.name), node.op_type, reads)
            if value.dtype == ir.DataType.FLOAT and value.uses() and value not in outputs:
                outputs.append(value)
    return save(model, destination), origins
