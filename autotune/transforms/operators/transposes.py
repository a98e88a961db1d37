"""A Transpose that the runtime does element by element, as a few that it does in blocks.

The runtime is fast where one axis moves past a run of others, or where the axes that stay at the
end hold many elements. Any permutation is a sequence of swaps [before, a, b, after] to
[before, b, a, after], and the cheapest sequence is a shortest path. DepthToSpace is such a
Transpose. CumSum and ArgMax are fast along some axes only, so their axis is moved there and back.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.indices import Ints
from autotune.transforms.graph.nodes import attributes_of, constant, kind, operand, rank, scalar
from autotune.transforms.operators.rule import fixed_size, is_large, likely_shape, rewriting
from autotune.transforms.operators.views import around, extents, moved, product, swapped, view

Order = tuple[int, ...]
# The axes before, in a, in b and after.
Swap = tuple[Order, Order, Order, Order]

# Nanoseconds: for each element of a pass, for each matrix that is transposed, and for each piece
# that the general loop or a swap copies by itself. Only their ratios matter.
_PASS, _MATRIX, _LOOP, _PIECE = 0.2, 10, 4, 9
# Matrices are transposed in tiles of this size, and narrower ones at half the speed.
_TILE = 4
_LEAST_GAIN = 2
_MOST_AXES = 6
_LONG = 16


def _swap_cost(a: int, b: int, after: int) -> float:
    if after > 2:
        return _PASS + _PIECE / after
    return _PASS * (2 if min(a, b) < _TILE else 1) + _MATRIX / (a * b * after)


@lru_cache(maxsize=256)
def _plan(shape: Order, order: Order) -> tuple[float, tuple[Swap, ...]]:
    """Find the cheapest swaps; axes of size 1 are left out, as they move no data."""
    goal = tuple(axis for axis in order if shape[axis] != 1)
    pending: list[tuple[float, Order, tuple[Swap, ...]]] = [(0, tuple(sorted(goal)), ())]
    seen = set()
    while True:
        cost, now, swaps = heapq.heappop(pending)
        if now == goal:
            return cost, swaps
        if now in seen:
            continue
        seen.add(now)
        for i, j, k in combinations(range(len(now) + 1), 3):
            swap = before, a, b, after = now[:i], now[i:j], now[j:k], now[k:]
            if (reached := before + b + a + after) not in seen:
                more = _swap_cost(*(math.prod(shape[n] for n in run) or 1 for run in swap[1:]))
                heapq.heappush(pending, (cost + more, reached, (*swaps, swap)))


def permuted(
    emit: Emitter, x: ir.Value, shape: Sequence[Ints], likely: Sequence[int], order: Sequence[int]
) -> ir.Value:
    """Permute a tensor seen in `shape`. The caller gives the result its own shape."""
    # A free axis that is likely to be 1 has to move all the same.
    sized = tuple(1 if size.equals(1) else max(n, 2) for size, n in zip(shape, likely, strict=True))
    for swap in _plan(sized, tuple(order))[1]:
        x = moved(emit, x, *(product(emit, (shape[axis] for axis in run)) for run in swap))
    return x


def _moves_one_axis(order: Sequence[int]) -> bool:
    rests = ([axis for axis in order if axis != moved] for moved in order)
    return any(rest == sorted(rest) for rest in rests)


def _transpose(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x = operand(node)
    likely = likely_shape(x)
    order = tuple(node.attributes.get_ints("perm") or range(len(likely))[::-1])
    if not is_large(x) or sum(fixed_size(x, axis) != 1 for axis in order) > _MOST_AXES:
        return None
    # The runtime merges Transposes that follow each other.
    neighbours = x.producer(), *node.outputs[0].consumers()
    if _moves_one_axis(order) or "Transpose" in map(kind, neighbours):
        return None
    last_moved = max(i for i, axis in enumerate(order) if axis != i)
    cost, swaps = _plan(tuple(likely), order)
    if not swaps or cost * _LEAST_GAIN > _LOOP / math.prod(likely[last_moved + 1 :]):
        return None
    shape = extents(emit, x)
    return view(emit, permuted(emit, x, shape, likely, order), *(shape[axis] for axis in order))


def interleaved(
    emit: Emitter,
    x: ir.Value,
    shape: Sequence[Ints],
    likely: Sequence[int],
    blocks: Sequence[int],
    *,
    blocks_first: bool,
) -> ir.Value:
    """Spread the phases that lie among the channels over space; `shape` is that of one phase."""
    phases = [Ints(emit, block) for block in blocks]
    at, order = (1, (0, 3, 4, 1, 5, 2)) if blocks_first else (2, (0, 1, 4, 2, 5, 3))
    whole, guess = [*shape[:at], *phases, *shape[at:]], [*likely[:at], *blocks, *likely[at:]]
    y = permuted(emit, x, whole, guess, order)
    return view(emit, y, *shape[:2], shape[2] * blocks[0], shape[3] * blocks[1])


def _depth_to_space(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, block = operand(node), node.attributes.get_int("blocksize", 0)
    # The stock kernel's inner loop is over one block.
    if rank(x) != 4 or not is_large(x) or not 1 < block < _TILE:
        return None
    shape, likely = extents(emit, x), likely_shape(x)
    shape[1], likely[1] = shape[1] // block**2, likely[1] // block**2
    first = node.attributes.get_string("mode", "DCR") == "DCR"
    return interleaved(emit, x, shape, likely, [block] * 2, blocks_first=first)


def _along_rows(node: ir.Node, emit: Emitter, picks: ir.Value | None) -> ir.Value:
    """Apply an operator of the last axis down the columns of the transposed matrix."""
    x, attributes = operand(node), attributes_of(node)
    *leading, length = extents(emit, x)
    rows = product(emit, leading)
    one = Ints(emit, 1)
    y = swapped(emit, x, [one, rows, length], length, rows)
    if picks is None:
        y, last = emit.op("CumSum", y, emit.const(0, "int64"), **attributes), [length]
    else:
        y, last = emit.op("Gather", y, picks, axis=0), extents(emit, picks)
    return swapped(emit, y, [one, product(emit, last), rows], *leading, *last)


def _has_many_rows(x: ir.Value, axis: float | None) -> bool:
    return axis in (-1, rank(x) - 1) and is_large(x) and math.prod(likely_shape(x)[:-1]) >= _LONG


def _cumulative_sum(node: ir.Node, emit: Emitter) -> ir.Value | None:
    many = _has_many_rows(operand(node), scalar(node.inputs[1]))
    return _along_rows(node, emit, None) if many else None


def _gather(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, picks = operand(node), operand(node, 1)
    if rank(picks) < 0 or constant(x) is not None:
        return None
    if not _has_many_rows(x, node.attributes.get_int("axis", 0)):
        return None
    # The stock kernel copies each element by itself, but only those that are picked.
    share = math.prod(likely_shape(picks)) / likely_shape(x)[-1]
    return _along_rows(node, emit, picks) if share * _PIECE > _LEAST_GAIN * 4 * _PASS else None


def _arg_extreme(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x = operand(node)
    if not is_large(x):
        return None
    likely, axis = likely_shape(x), node.attributes.get_int("axis", 0) % rank(x)
    if min(fixed_size(x, axis), math.prod(likely[axis + 1 :])) < _LONG:
        return None
    shape, kept = extents(emit, x), [1] * node.attributes.get_int("keepdims", 1)
    before, count, after = parts = around(emit, shape, axis, axis)
    y = swapped(emit, x, parts, before * after, count)
    y = emit.op(node.op_type, y, **attributes_of(node) | {"axis": 1})
    return view(emit, y, *shape[:axis], *kept, *shape[axis + 1 :])


fast_transposes = rewriting(
    "swap",
    "no large Transpose, DepthToSpace, CumSum, Gather or ArgMax works element by element",
    Transpose=_transpose,
    DepthToSpace=_depth_to_space,
    CumSum=_cumulative_sum,
    Gather=_gather,
    ArgMax=_arg_extreme,
    ArgMin=_arg_extreme,
)
