"""Rules for fused attention, embedding and normalization: ONNX's and the runtime's own."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from autotune.transforms.graph.nodes import constant, operand, optional
from autotune.transforms.padding.bounds import LARGEST
from autotune.transforms.padding.elementwise import combine, mask_depth
from autotune.transforms.padding.facts import Fact, Rule, Step, UnprovedError
from autotune.transforms.padding.intervals import ACTIVATION, ZEROS, Interval
from autotune.transforms.padding.mixing import need_masked
from autotune.transforms.padding.size import ONE, Size

_FLOAT = ir.DataType.FLOAT
_LOWEST = -3.4e38
_FORM = "has a form of attention that is not analysed"


def _filled(step: Step, keep: Fact, fill: float) -> Fact:
    """Turn a mask of flags into one that is added to the scores."""
    flags = combine(step, "Greater", [keep, Fact((), ZEROS)], ir.DataType.BOOL)
    return combine(step, "Where", [flags, Fact((), ZEROS), Fact((), Interval(fill, fill))], _FLOAT)


def _key_mask(step: Step, index: int) -> list[Fact]:
    if (mask := step.optional(index)) is None:
        return []
    if mask.rank != 2:
        raise UnprovedError(_FORM)
    keep = mask.moved([mask.shape[0], ONE, ONE, mask.shape[1]], {0: 0, 1: 3})
    return [_filled(step, keep, step.node.attributes.get_float("mask_filter_value", -10000.0))]


def _attend(
    step: Step, scores: list[Size], masks: list[Fact], magnitude: Callable[[], float]
) -> None:
    """Refuse attention that may weigh padding. `scores` is [batch, head, query, key]."""
    layout = step.uniform(scores)
    if any(axis < 2 or scores[axis] != step.length for axis in layout.positions):
        raise UnprovedError(_FORM)
    if step.broadcast(layout, *masks).positions != layout.positions:
        raise UnprovedError("has a mask that cannot be cut with its keys")
    if 3 in layout.positions:
        depth = max(map(mask_depth, masks), default=0)
        most = LARGEST if depth > 4 * LARGEST else min(magnitude(), LARGEST)
        parts = [step.uniform(scores, Interval(-most, most)), *masks]
        need_masked(combine(step, "Sum", parts, _FLOAT).positions[3])


def _scale(step: Step, size: int) -> float:
    return abs(step.node.attributes.get_float("scale", 0.0)) or size**-0.5


def _packed_attention(step: Step) -> Fact:
    x, node = step[0], step.node
    step.need_fixed(1, 2)
    step.need_whole(x, [2])
    if step.given(4, 6) or step.attribute("do_rotary", 0):
        raise UnprovedError(_FORM)
    widths = node.attributes.get_ints("qkv_hidden_sizes")
    widths = widths or [(step[1].shape[1].number or 0) // 3] * 3
    size = widths[0] // step.attribute("num_heads", 1)
    if not size:
        raise UnprovedError(_FORM)

    def magnitude() -> float:
        weight, bias = constant(node.inputs[1]), constant(optional(node, 2))
        if weight is None or bias is None:
            return math.inf
        q, k = (
            step.bounds.projected(operand(node), weight[:, part], bias[part], size)
            for part in (slice(widths[0]), slice(widths[0], widths[0] + widths[1]))
        )
        return q * k * _scale(step, size)

    masks = [*_key_mask(step, 3), *step.given(5)]
    _attend(step, [x.shape[0], ONE, x.shape[1], x.shape[1]], masks, magnitude)
    return x.computed(ACTIVATION).resized(2, Size(widths[2]))


def _separate_attention(step: Step, masks: list[Fact], heads: int, biased: bool) -> Fact:
    """Queries, keys and values are [batch, position, width] or [batch, head, position, size]."""
    q, k, v = step[0], step[1], step[2]
    if not q.rank == k.rank == v.rank or q.rank not in (3, 4):
        raise UnprovedError(_FORM)
    for each in (q, k, v):
        step.need_whole(each, [axis for axis in range(each.rank) if axis != each.rank - 2])
    if not step.equal(k.shape[-2], v.shape[-2]):
        raise UnprovedError("has keys and values that cannot be cut together")
    split = q.rank == 4

    def magnitude() -> float:
        size = (q.shape[-1].number or 0) // (1 if split else heads)
        if biased or not size:
            return math.inf
        a, b = (step.bounds.norm(operand(step.node, i), -1, size) for i in (0, 1))
        return a * b * _scale(step, size)

    _attend(step, [q.shape[0], ONE, q.shape[-2], k.shape[-2]], masks, magnitude)
    width = v.shape[-1] if split else v.shape[-1] * q.shape[-1] / k.shape[-1]
    return q.computed(ACTIVATION).resized(q.rank - 1, width)


def _multi_head_attention(step: Step) -> Fact:
    separate = len(step.given(1, 2)) == 2 and step[0].rank == 3
    if not separate or any(step.inputs[6:]) or step.attribute("unidirectional", 0):
        raise UnprovedError(_FORM)
    step.need_fixed(3)
    masks = [*_key_mask(step, 4), *step.given(5)]
    return _separate_attention(step, masks, step.attribute("num_heads", 1), bool(step.optional(3)))


def _standard_attention(step: Step) -> Fact:
    known = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale"}
    others = (a.value for name, a in step.node.attributes.items() if name not in known)
    if any(step.inputs[4:]) or any(others):
        raise UnprovedError(_FORM)
    masks = step.given(3)
    # A mask with fewer columns than there are keys is not broadcast, but hides the rest.
    if masks and not (masks[0].rank and step.equal(masks[0].shape[-1], step[1].shape[-2])):
        raise UnprovedError(_FORM)
    if masks and operand(step.node, 3).dtype == ir.DataType.BOOL:
        masks = [_filled(step, masks[0], _LOWEST)]
    return _separate_attention(step, masks, step.attribute("q_num_heads", 1), biased=False)


def _embedding(step: Step) -> Fact:
    step.need_fixed(2, 3, 4, 5, 6)
    layout = step.broadcast(*step.given(0, 1, 7, 8))
    if any(axis != 1 or layout.shape[1] != step.length for axis in layout.positions):
        raise UnprovedError("numbers other positions than those of the sequence")
    if any(ids.shape[1:] != layout.shape[1:] for ids in step.given(0, 1)):
        raise UnprovedError("has ids that cannot be cut together")
    return replace(layout.computed(ACTIVATION), shape=(*layout.shape, step[2].shape[1]))


def _skip_normalization(step: Step) -> list[Fact]:
    result = step.broadcast(*step.given()).computed(ACTIVATION)
    step.need_whole(result, [result.rank - 1])
    statistic = result.resized(result.rank - 1, ONE)
    return [result, statistic, statistic, result.computed()]


def _quantized_product(step: Step) -> Fact:
    x = step[0]
    step.need_fixed(*range(1, len(step.inputs)))
    step.need_whole(x, [x.rank - 1])
    return x.computed(ACTIVATION).resized(x.rank - 1, Size(step.attribute("N", 0)))


RULES: dict[str, Rule] = {"Attention": _standard_attention}
RUNTIME_RULES: dict[str, Rule] = {
    "Attention": _packed_attention,
    "EmbedLayerNormalization": _embedding,
    "MatMulNBits": _quantized_product,
    "MultiHeadAttention": _multi_head_attention,
    "SkipLayerNormalization": _skip_normalization,
    "SkipSimplifiedLayerNormalization": _skip_normalization,
}
