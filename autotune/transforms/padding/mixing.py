"""Rules for operators that mix the elements along an axis: sums, maxima, softmax, products.

Along the sequence they are proved only where the cut-off part is neutral to them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.transforms.padding.bounds import GAP
from autotune.transforms.padding.facts import Fact, Positions, Rule, Step, UnprovedError
from autotune.transforms.padding.intervals import ACTIVATION, ANY, UNIT, ZEROS, Interval
from autotune.transforms.padding.size import ONE, Size

_SUMS = ("ReduceL1", "ReduceL2", "ReduceSum", "ReduceSumSquare")
_OTHER_REDUCTIONS = ("ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
_NOT_ZERO = "sums over padded positions that are not shown to be zero"


def need_masked(keys: Positions) -> None:
    """Refuse scores whose cut-off part may get any weight from a softmax."""
    if keys.cut_off.high == -math.inf or keys.first.low - keys.cut_off.high >= GAP:
        return
    if keys.cut_off.low < keys.first.low or keys.cut_off.high < keys.first.high:
        raise UnprovedError("is not shown to rank padding far below the first key, for any query")
    raise UnprovedError("weighs padded positions, which no mask hides")


def _softmax(step: Step) -> Fact:
    x = step[0]
    axis, weights = step.axis(-1), step.node.op_type == "Softmax"
    result = x.computed(UNIT if weights else ANY)
    if axis not in x.positions:
        return result
    need_masked(x.positions[axis])
    keys = result.positions[axis]
    return result.with_positions(axis, replace(keys, cut_off=ZEROS) if weights else keys)


def _reduce(step: Step) -> Fact:
    x, op_type = step[0], step.node.op_type
    axes = [axis % x.rank for axis in step.numbers(1)] if step.optional(1) else []
    if not axes and not step.attribute("noop_with_empty_axes", 0):
        axes = list(range(x.rank))
    for each in (x.positions[axis] for axis in axes if axis in x.positions):
        _need_neutral(op_type, each)
    result = x if op_type in ("ReduceMax", "ReduceMin") else x.computed()
    if op_type in _SUMS:
        for axis, each in x.positions.items():
            if each.cut_off == ZEROS:
                result = result.with_positions(axis, Positions(ANY, ZEROS, each.inner))
    result = replace(result, counts=None)
    if not step.attribute("keepdims", 1):
        return result.without(axes)
    for axis in axes:
        result = result.resized(axis, ONE)
    return result


def _need_neutral(op_type: str, each: Positions) -> None:
    if op_type in _SUMS:
        if each.cut_off != ZEROS:
            raise UnprovedError(_NOT_ZERO)
    elif op_type == "ReduceLogSumExp":
        need_masked(each)
    elif op_type == "ReduceMean":
        raise UnprovedError("divides by the padded length")
    elif not (
        (op_type == "ReduceMax" and each.cut_off.high <= each.first.low)
        or (op_type == "ReduceMin" and each.cut_off.low >= each.first.high)
    ):
        raise UnprovedError("may take its result from a padded position")


def _cumulative_sum(step: Step) -> Fact:
    x = step[0]
    axis = step.numbers(1)[0] % x.rank
    forward = x.shape[axis] == step.length and not step.attribute("reverse", 0)
    if axis in x.positions and not forward and x.positions[axis].cut_off != ZEROS:
        raise UnprovedError(_NOT_ZERO)
    return x.computed()


def _contract(step: Step, terms: Sequence[tuple[Fact, Sequence[str]]], kept: Sequence[str]) -> Fact:
    """Describe a sum of products, given a label for each axis as in an Einsum."""
    labels = list(dict.fromkeys([*kept, *(label for _, own in terms for label in own)]))
    aligned = []
    for fact, own in terms:
        if len(own) != fact.rank or len(set(own)) != len(own):
            raise UnprovedError("takes a diagonal")
        shape = [fact.shape[own.index(label)] if label in own else ONE for label in labels]
        aligned.append(fact.moved(shape, {i: labels.index(label) for i, label in enumerate(own)}))
    layout = step.broadcast(*aligned).computed(ACTIVATION)
    positions = {}
    for axis, each in layout.positions.items():
        if any(fact.along(axis).cut_off == ZEROS for fact in aligned):
            positions[axis] = replace(each, cut_off=ZEROS)
        elif axis < len(kept):
            positions[axis] = each
        else:
            raise UnprovedError(_NOT_ZERO)
    return replace(layout, positions=positions).without(range(len(kept), len(labels)))


def _batch_labels(count: int) -> list[str]:
    return [str(axis) for axis in range(-count, 0)]


def _matmul(step: Step) -> Fact:
    a, b = step[0], step[1]
    rows, columns = ["m"][: a.rank - 1], ["n"][: b.rank - 1]
    left, right = [*_batch_labels(a.rank - 2), *rows, "k"], [*_batch_labels(b.rank - 2), "k"]
    kept = [*_batch_labels(max(a.rank, b.rank) - 2), *rows, *columns]
    return _contract(step, [(a, left), (b, right + columns)], kept)


def _gemm(step: Step) -> Fact:
    left = "km" if step.attribute("transA", 0) else "mk"
    right = "nk" if step.attribute("transB", 0) else "kn"
    result = _contract(step, [(step[0], left), (step[1], right)], "mn")
    return step.broadcast(result, *step.given(2)).computed(ACTIVATION)


def _einsum(step: Step) -> Fact:
    equation = step.node.attributes["equation"].as_string().replace(" ", "").replace("...", ".")
    given, arrow, kept = equation.partition("->")
    if not arrow:
        raise UnprovedError("leaves the axes of its result implicit")

    def labels(term: str, count: int) -> list[str]:
        return [x for letter in term for x in (_batch_labels(count) if letter == "." else letter)]

    terms = [
        (step[i], term, step[i].rank - len(term) + 1) for i, term in enumerate(given.split(","))
    ]
    most = max((count for _, term, count in terms if "." in term), default=0)
    return _contract(step, [(x, labels(term, n)) for x, term, n in terms], labels(kept, most))


def _normalization(step: Step) -> Fact:
    step.need_whole(step[0], range(step.axis(-1), step[0].rank))
    return step.broadcast(*step.given()).computed(ACTIVATION)


def _along_one_axis(step: Step) -> Fact:
    step.need_whole(step[0], [step.axis(-1)])
    return step[0].computed()


def _arg_extreme(step: Step) -> Fact:
    x = step[0]
    step.need_whole(x, [axis := step.axis(0)])
    result = x.computed(Interval(0, math.inf))
    return result.resized(axis, ONE) if step.attribute("keepdims", 1) else result.without([axis])


def _batch_normalization(step: Step) -> Fact:
    step.need_fixed(1, 2, 3, 4)
    step.need_whole(step[0], range(step[0].rank) if step.attribute("training_mode", 0) else [1])
    return step[0].computed()


def _conv(step: Step) -> Fact:
    """A window may reach into the cut-off part only if that holds the zeros of Conv's own pads."""
    x, weight, attributes = step[0], step[1], step.node.attributes
    step.need_fixed(1, 2)
    step.need_whole(x, [1])
    count, mode = x.rank - 2, attributes.get_string("auto_pad", "NOTSET")
    pads = attributes.get_ints("pads", [0] * 2 * count)
    strides, dilations = (attributes.get_ints(key, [1] * count) for key in ("strides", "dilations"))
    result = x.computed(ACTIVATION).resized(1, weight.shape[0])
    for i, axis in enumerate(range(2, x.rank)):
        reach = (weight.shape[axis] - ONE) * Size(dilations[i])
        same = mode.startswith("SAME")
        if strides[i] != 1 or not (same or reach == Size(pads[i] + pads[i + count])):
            step.need_whole(x, [axis])
            result = result.resized(axis, step.unknown_size(axis))
        elif axis in x.positions and reach.number != 0:
            ahead = (same or pads[i + count]) and x.positions[axis].cut_off != ZEROS
            if ahead or x.shape[axis] != step.length:
                raise UnprovedError("has a window that reaches into the padding")
    return result


def _recurrence(step: Step) -> Fact:
    """Only the outputs at each position are described, since the last state has seen padding."""
    x = step[0]
    step.need_fixed(*range(1, len(step.inputs)))
    step.need_whole(x, [1, 2])
    forward = step.node.attributes.get_string("direction", "forward") == "forward"
    merged = x.positions and x.shape[0] != step.length
    if not forward or merged or step.optional(4) or step.attribute("layout", 0):
        raise UnprovedError("carries its state from padded positions to real ones")
    shape = [x.shape[0], ONE, x.shape[1], step[2].shape[2]]
    return x.computed(ACTIVATION).moved(shape, {0: 0})


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_SUMS, *_OTHER_REDUCTIONS), _reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), _arg_extreme),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrence),
    **dict.fromkeys(("LogSoftmax", "Softmax"), _softmax),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _normalization
    ),
    "BatchNormalization": _batch_normalization,
    "Conv": _conv,
    "CumSum": _cumulative_sum,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LpNormalization": _along_one_axis,
    "MatMul": _matmul,
}
