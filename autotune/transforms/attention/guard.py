"""Test on each run what a fused kernel needs and the graph does not prove.

MatMul and Add broadcast axes of size 1 and accept empty ones; the kernels do not. Where the
original runs, each size is 1 or the common one, so it is enough to compare them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from autotune.transforms.attention.heads import Heads
from autotune.transforms.attention.match import Attention
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.equalities import Size
from autotune.transforms.graph.nodes import kind, made_by, operand, rank
from autotune.transforms.graph.proved import sizes

# What computes shapes, and what stretches a tensor to one.
_MOVABLE = ("Add", "Concat", "Expand", "Gather", "Reshape", "Shape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Axis:
    """One axis of a tensor."""

    value: ir.Value
    index: int

    @property
    def size(self) -> Size:
        return (sizes(self.value) or [])[self.index]


# The first size must not exceed the second.
Limit = tuple[Axis | int, Axis]


def limits(found: Attention, *, nonempty: bool) -> list[Limit]:
    """List the comparisons of sizes that remain to be made on each run."""
    q, k, v = found.queries, found.keys, found.values
    own = {"b": _axis(q, "b"), "s": _axis(q, "l"), "t": _axis(k, "l")}
    equal = [(own["b"], _axis(k, "b")), (own["b"], _axis(v, "b")), (own["t"], _axis(v, "l"))]
    needed: list[Limit] = [*equal, *((b, a) for a, b in equal)]
    for name, whole in own.items():
        terms = [term for term in found.terms if found.term_size(term, name) != 1]
        axes = [Axis(term.value, found.term_layout(term).index(name)) for term in terms]
        for axis in axes:
            # An empty term makes the original's scores empty.
            needed += [(axis, whole), (1, axis)] if axis.size != whole.size else []
        if axes and name != "b" and all(axis.size != whole.size for axis in axes):
            needed.append((whole, axes[-1]))
    needed += [(1, axis) for axis in own.values() if nonempty]
    distinct = {limit_key(limit): limit for limit in needed if not _holds(*limit)}
    return list(distinct.values())


def unstretched(found: Attention) -> tuple[Attention, list[Limit]]:
    """Go back through Expands of the keys' and values' length, which act only on a length of 1."""
    sources, needed = [], list[Limit]()
    for heads in (found.keys, found.values):
        node = made_by(heads.value, "Expand")
        source = replace(heads, value=operand(node)) if node else heads
        same = rank(source.value) == rank(heads.value) and all(
            source.size(axis) == heads.size(axis) for axis in "bhd"
        )
        sources.append(source if same else heads)
        needed += [(2, _axis(source, "l"))] if node and same else []
    return replace(found, keys=sources[0], values=sources[1]), needed


def limit_key(limit: Limit) -> tuple[object, ...]:
    """Give what is equal for limits that compare the same sizes."""
    return tuple(side.size or side if isinstance(side, Axis) else side for side in limit)


def _axis(heads: Heads, name: str) -> Axis:
    return Axis(heads.value, heads.layout.index(name))


def _holds(small: Axis | int, large: Axis) -> bool:
    a, b = small if isinstance(small, int) else small.size, large.size
    return a <= b if isinstance(a, int) and isinstance(b, int) else a is not None and a == b


def sizes_fit(emit: Emitter, needed: Sequence[Limit]) -> ir.Value:
    """Compare the sizes, all at once."""
    sides = [side for limit in needed for side in limit]
    numbers = list(dict.fromkeys(side for side in sides if isinstance(side, int)))
    tensors = list(dict.fromkeys(side.value for side in sides if isinstance(side, Axis)))
    starts = dict(zip(tensors, accumulate(map(rank, tensors), initial=len(numbers)), strict=False))
    at = [numbers.index(x) if isinstance(x, int) else starts[x.value] + x.index for x in sides]
    joined = emit.op("Concat", emit.ints(*numbers), *(emit.op("Shape", x) for x in tensors), axis=0)
    small, large = (emit.op("Gather", joined, emit.ints(*at[i::2])) for i in (0, 1))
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
) -> ir.Node:
    """Add an If whose branches these two functions fill."""
    stem = f"{emit.anchor.outputs[0].name}/"
    branches = {"then_branch": (f"{stem}fused", fast), "else_branch": (f"{stem}general", general)}
    result = emit.op("If", test, **{key: _branch(*each) for key, each in branches.items()})
    choice = result.producer()
    assert choice is not None
    return choice


def _branch(name: str, fill: Callable[[Emitter], ir.Value]) -> ir.Graph:
    # An emitter needs a node to insert before.
    end = ir.node("Identity", [None], outputs=[ir.Value(name=name)], name=name)
    graph = ir.Graph([], [], nodes=[end], name=name)
    result = fill(Emitter(end, "step"))
    result.dtype = ir.DataType.FLOAT
    graph.outputs.append(result)
    graph.remove(end)
    return graph


def defer_to_general(choice: ir.Node) -> None:
    """Move the Expands and the shape arithmetic that only the general branch reads into it."""
    branch, outer = choice.attributes["else_branch"].as_graph(), choice.graph
    pending = [x for node in branch for x in node.inputs]
    while pending:
        value = pending.pop()
        node = value.producer() if value else None
        if (
            not (value and node)
            or outer is None
            or node.graph is not outer
            or value.is_graph_output()
        ):
            continue
        cheap = kind(node) == "Expand" or (
            kind(node) in _MOVABLE and value.dtype == ir.DataType.INT64
        )
        if cheap and all(reader.graph is branch for reader in value.consumers()):
            outer.remove(node)
            branch.insert_before(branch[0], node)
            pending += node.inputs
