"""How fast this processor multiplies and copies at best."""

from __future__ import annotations

import timeit
from dataclasses import dataclass

import numpy as np

_ROWS, _WIDTH = 480, 512
_REPEATS = 12
# Copies of 64 kB, which stay in a core's cache, up to those of 64 MB, which do not.
_COPIED = (2**16, 2**20, 2**23, 2**26)


@dataclass(frozen=True)
class PeakRates:
    """Multiply-adds a second, and bytes read and written a second by how many there are."""

    multiply_adds: float
    copies: tuple[tuple[int, float], ...]

    def least_seconds(self, multiply_adds: float, moved: float) -> tuple[float, str]:
        """Give the least time that some work could take, and what sets it."""
        sizes, rates = zip(*self.copies, strict=True)
        memory = moved / float(np.interp(np.log2(moved + 1), np.log2(sizes), rates))
        return max((multiply_adds / self.multiply_adds, "arithmetic"), (memory, "memory"))


def measure_peak_rates(threads: int | None) -> PeakRates:
    """Time a float32 MatMul with packed weights, and plain copies on one thread."""
    import onnx_ir as ir

    from autotune.builder.child.sessions import open_graph

    rows = np.ones((_ROWS, _WIDTH), np.float32)
    x = ir.val("x", ir.DataType.FLOAT, rows.shape)
    weight = ir.val("w", const_value=ir.tensor(np.ones((_WIDTH, _WIDTH), np.float32)))
    node = ir.node("MatMul", [x, weight], outputs=[ir.val("y", ir.DataType.FLOAT, rows.shape)])
    graph = ir.Graph(
        [x], node.outputs, nodes=[node], initializers=[weight], opset_imports={"": 18}, name="peak"
    )
    session = open_graph(ir.Model(graph, ir_version=10), threads)
    product = min(timeit.repeat(lambda: session.run(None, {"x": rows}), number=1, repeat=_REPEATS))
    return PeakRates(rows.size * _WIDTH / product, tuple((n, _copy_rate(n)) for n in _COPIED))


def memory_rate() -> float:
    """Give the bytes a second that one core moves when they do not fit its caches."""
    return _copy_rate(_COPIED[-1])


def _copy_rate(moved: int) -> float:
    source, target = np.ones((2, moved // 2), np.uint8)
    return moved / min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=_REPEATS))
