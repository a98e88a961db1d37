"""The layers that take the most time, and how near each is to the processor's limit."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from autotune.builder.child.peak_rates import PeakRates
from autotune.builder.child.placement_jobs import arithmetic
from autotune.measure.replies import NodeRun, Shapes
from autotune.space.evidence import Site
from autotune.targets.readback import CONTROL_FLOW

_LAYERS = 5
_BYTES = 4
# The profiler adds some microseconds to each node, which hide the speed of a shorter one.
_TOO_SHORT = 30e-6
# The profile lacks the shapes of these operators' packed weights, and so their work.
_UNKNOWN_WORK = ("LSTM", "GRU", "RNN", "Attention", "ConvTranspose", "Einsum")
# The peak rates are those of float32.
_INTEGER = ("Integer", "QLinear", "Quantize", "NBits", "QGemm")
# These read only as much as they write.
_SELECTING = ("Gather", "Slice")


@dataclass(frozen=True)
class HotLayer:
    """The nodes of one operator and size.

    They run at `of_limit` of the speed that their `bound`, arithmetic or memory, allows: None
    where that is not known. `kernels` are those of the search that fit them.
    """

    op_type: str
    shape: tuple[int, ...]
    nodes: int
    share: float
    of_limit: float | None
    bound: str
    kernels: tuple[str, ...]

    @property
    def name(self) -> str:
        """The operator, and the shape of its first input."""
        return f"{self.op_type} {'x'.join(map(str, self.shape))}".strip()


def hot_layers(
    events: Sequence[NodeRun], rates: PeakRates, sites: Mapping[str, Sequence[Site]]
) -> tuple[HotLayer, ...]:
    """Rank the layers in the events of several runs."""
    groups: dict[tuple[str, Shapes, Shapes], list[NodeRun]] = defaultdict(list)
    for event in events:
        if event.op_type not in CONTROL_FLOW:
            groups[event.op_type, event.inputs, event.outputs].append(event)
    seconds = {key: median(event.seconds for event in own) for key, own in groups.items()}
    times = {key: seconds[key] * len(own) for key, own in groups.items()}
    layers = []
    for key in sorted(filter(times.get, times), key=lambda key: -times[key])[:_LAYERS]:
        op_type, inputs, outputs = key
        shape, known = inputs[0] if inputs else (), inputs and outputs
        least, bound = rates.least_seconds(*_work(op_type, inputs, outputs)) if known else (0, "")
        if seconds[key] < _TOO_SHORT or any(w in op_type for w in (*_UNKNOWN_WORK, *_INTEGER)):
            bound = ""
        layers.append(
            HotLayer(
                op_type=op_type,
                shape=shape,
                nodes=len({event.name for event in groups[key]}),
                share=times[key] / sum(times.values()),
                of_limit=min(1, least / seconds[key]) if bound else None,
                bound=bound,
                kernels=tuple(k for k, own in sites.items() if _fits(op_type, shape, own)),
            )
        )
    return tuple(layers)


def _work(op_type: str, inputs: Shapes, outputs: Shapes) -> tuple[float, float]:
    """Count the multiply-adds, and the bytes that are read and written."""
    written = sum(map(math.prod, outputs))
    read = written if op_type.startswith(_SELECTING) else sum(map(math.prod, inputs))
    product = "MatMul" in op_type or "Gemm" in op_type
    if product and inputs[0] and outputs[0] and all(len(shape) < 2 for shape in inputs[1:]):
        read += inputs[0][-1] * outputs[0][-1]
    shapes = ([list(shape) for shape in side] for side in (inputs, outputs))
    return arithmetic(op_type, *shapes), _BYTES * (read + written)


def _fits(op_type: str, shape: tuple[int, ...], sites: Sequence[Site]) -> bool:
    """The runtime renames fused operators, and flattens the rows of a MatMul for a Gemm."""
    family = op_type.replace("Gemm", "MatMul")
    return any(
        family.endswith(site.case.op_type.replace("Gemm", "MatMul"))
        and math.prod(site.case.input_shape) == math.prod(shape)
        for site in sites
    )
