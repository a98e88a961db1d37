"""Reshape, Transpose, Reshape with more than four axes in the middle is done in at most four.

Axes of size one do not move data, and axes that stay side by side move as one. If more than
four remain, each step swaps two neighbouring runs of axes: [before, a, b, after].
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import fixed_shape, kind, made_by, only_reader, operand
from autotune.transforms.graph.sweep import substitute, sweeping

_MAX_RANK = 4
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")

# The shape to view the data in, and the permutation to apply to it.
Move = tuple[list[int], list[int]]


@sweeping("rank", f"no Transpose between Reshapes has fixed sizes and more than {_MAX_RANK} axes")
def lower_rank(node: ir.Node, emit: Emitter) -> bool:
    """Lower every such chain whose sizes are fixed; the sites are its last Reshapes."""
    transpose = made_by(operand(node), "Transpose") if kind(node) in _RESHAPES else None
    if transpose is None or only_reader(transpose.outputs[0]) is not node:
        return False
    first = made_by(operand(transpose), *_RESHAPES)
    shape, final = fixed_shape(operand(transpose)), fixed_shape(node.outputs[0])
    if first is None or not shape or final is None or len(shape) <= _MAX_RANK or 0 in shape + final:
        return False
    x = operand(first)
    for view, order in _moves(
        shape, transpose.attributes.get_ints("perm") or range(len(shape))[::-1]
    ):
        x = emit.transpose(emit.reshape(x, *view), *order)
    substitute(node.outputs[0], emit.reshape(x, *final))
    return True


def _moves(shape: Sequence[int], order: Sequence[int]) -> Iterator[Move]:
    shape, order = _merged(shape, order)
    while len(shape) > _MAX_RANK:
        # Bring forward the first axis that is out of place; it then merges with the one before.
        place = next(i for i, axis in enumerate(order) if axis != i)
        step = [axis for axis in range(len(shape)) if axis != order[place]]
        step.insert(place, order[place])
        yield _merged(shape, step)
        shape, order = _merged([shape[axis] for axis in step], [step.index(a) for a in order])
    if len(shape) > 1:
        yield shape, order


def _merged(shape: Sequence[int], order: Sequence[int]) -> Move:
    """Give the same move in the fewest axes."""
    real = [axis for axis, size in enumerate(shape) if size != 1]
    runs: list[list[int]] = []
    for index in (real.index(axis) for axis in order if axis in real):
        if runs and runs[-1][-1] == index - 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    source = sorted(runs)
    view = [math.prod(shape[real[index]] for index in run) for run in source]
    return view, [source.index(run) for run in runs]
