"""Test on each run what a fused kernel needs and the graph does not prove.

MatMul and Add broadcast axes of size 1 and accept empty ones; the kernels do not. Where the
original runs, each size is 1 or the common one, so it is enough to compare them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.transforms.attention.heads import Heads
from autotune.transforms.attention.match import Attention
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.equalities import Size
from autotune.transforms.graph.nodes import rank
from autotune.transforms.graph.proved import sizes


@dataclass(frozen=True)
class Axis:
    """One axis of a tensor."""

    value: ir.Value
    index: int

    @property
    def size(self) -> Size:
        return (sizes(self.value) or [])[self.index]


# The first size must not exceed the second. None stands for 1.
Limit = tuple[Axis | None, Axis]


def limits(found: Attention, *, nonempty: bool) -> list[Limit]:
    """List the comparisons of sizes that remain to be made on each run."""
    q, k, v = found.queries, found.keys, found.values
    own = {"b": _axis(q, "b"), "s": _axis(q, "l"), "t": _axis(k, "l")}
    equal = [(own["b"], _axis(k, "b")), (own["b"], _axis(v, "b")), (own["t"], _axis(v, "l"))]
    needed: list[Limit] = [*equal, *((b, a) for a, b in equal)]
    for term in found.terms:
        for index, name in enumerate(found.term_layout(term)):
            if name in own and (axis := Axis(term.value, index)).size != 1:
                # An empty term makes the original's scores empty.
                needed += [(axis, own[name]), *([(None, axis)] * (axis.size != own[name].size))]
    needed += [(None, axis) for axis in own.values() if nonempty]
    distinct = {limit_key(limit): limit for limit in needed if not _holds(*limit)}
    return list(distinct.values())


def limit_key(limit: Limit) -> tuple[object, ...]:
    """Give what is equal for limits that compare the same sizes."""
    return tuple(1 if axis is None else axis.size or axis for axis in limit)


def _axis(heads: Heads, name: str) -> Axis:
    return Axis(heads.value, heads.layout.index(name))


def _holds(small: Axis | None, large: Axis) -> bool:
    a, b = 1 if small is None else small.size, large.size
    return a <= b if isinstance(a, int) and isinstance(b, int) else a is not None and a == b


def sizes_fit(emit: Emitter, needed: Sequence[Limit]) -> ir.Value:
    """Compare the sizes, all at once."""
    tensors = list(dict.fromkeys(axis.value for limit in needed for axis in limit if axis))
    starts = dict(zip(tensors, np.cumsum([1, *map(rank, tensors)]).tolist(), strict=False))
    joined = emit.op("Concat", emit.ints(1), *(emit.op("Shape", x) for x in tensors), axis=0)
    small, large = (
        emit.op("Gather", joined, emit.ints(*(starts[a.value] + a.index if a else 0 for a in side)))
        for side in zip(*needed, strict=True)
    )
    excess = emit.op("ReduceMax", emit.op("Sub", small, large), keepdims=0)
    return emit.op("Less", excess, emit.const(1, np.int64))


def scores_within(emit: Emitter, found: Attention, limit: float) -> ir.Value:
    """Test that all scores are finite and below a limit, by the Cauchy-Schwarz inequality."""
    lengths = (emit.op("ReduceL2", x.value, keepdims=0) for x in (found.queries, found.keys))
    return emit.op("Less", emit.op("Mul", *lengths), emit.const(limit / found.scale))


def choose(
    emit: Emitter,
    test: ir.Value,
    fast: Callable[[Emitter], ir.Value],
    general: Callable[[Emitter], ir.Value],
) -> ir.Value:
    """Add an If whose branches these two functions fill."""
    stem = f"{emit.anchor.outputs[0].name}/"
    branches = {"then_branch": (f"{stem}fused", fast), "else_branch": (f"{stem}general", general)}
    return emit.op("If", test, **{key: _branch(*each) for key, each in branches.items()})


def _branch(name: str, fill: Callable[[Emitter], ir.Value]) -> ir.Graph:
    # An emitter needs a node to insert before.
    end = ir.node("Identity", [None], outputs=[ir.Value(name=name)], name=name)
    graph = ir.Graph([], [], nodes=[end], name=name)
    result = fill(Emitter(end, "step"))
    result.dtype = ir.DataType.FLOAT
    graph.outputs.append(result)
    graph.remove(end)
    return graph
