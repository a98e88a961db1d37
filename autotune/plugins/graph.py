"""What the code of a rewrite or a kernel needs. This imports onnx, so only that code imports it."""

from autotune.model.case import Case
from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import (
    constant,
    kind,
    made_by,
    only_reader,
    operand,
    rank,
    scalar,
)
from autotune.transforms.graph.normalize import refresh
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import substitute, sweep

__all__ = [
    "Case",
    "Emitter",
    "Outcome",
    "Settings",
    "constant",
    "kind",
    "made_by",
    "only_reader",
    "operand",
    "rank",
    "refresh",
    "scalar",
    "sizes",
    "substitute",
    "sweep",
]
