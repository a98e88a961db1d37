"""Attention in ordinary operators, which broadcast just as the original's do.

The scale stands on one product, where the runtime folds it. Heads that share their keys and
values get an axis of their own, g, along which the products broadcast, so nothing is copied.
"""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.attention.heads import Heads, rearrange
from autotune.transforms.attention.match import Added, Attention, Term
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.indices import Ints, vector


def plain(emit: Emitter, found: Attention) -> ir.Value:
    """Compute the attention as [batch, position, head * feature]."""
    lead = "bhg" if found.group > 1 else "bh"
    queries, shared = found.queries, found.keys.fixed("h")
    if found.group > 1:
        split = emit.reshape(queries.rows(emit), 0, 0, shared, found.group, queries.fixed("d"))
        queries = Heads(split, "blhgd")
    # The runtime folds a Transpose into a product only if it swaps the last two axes.
    keys = rearrange(emit, found.keys.arranged(emit, f"{lead}ld"), f"{lead}ld", f"{lead}dl")
    scores = emit.op("MatMul", queries.arranged(emit, f"{lead}ld"), keys)
    if found.scale != 1:
        scores = emit.op("Mul", scores, emit.const(found.scale))
    for term in found.terms:
        scores = with_term(emit, scores, term, _aligned(emit, found, term, f"{lead}st"))
    weights = emit.op("Softmax", scores, axis=-1)
    if found.zeroes_nan:
        weights = without_nan(emit, weights, -1.0)
    mixed = emit.op("MatMul", weights, found.values.arranged(emit, f"{lead}ld"))
    mixed = rearrange(emit, mixed, f"{lead}ld", f"bl{lead[1:]}d")
    return emit.reshape(mixed, 0, 0, found.heads * found.values.fixed("d"))


def with_term(emit: Emitter, scores: ir.Value | None, term: Term, value: ir.Value) -> ir.Value:
    """Apply a term, whose tensor is given as `value`. Scores that are None count as 0."""
    if isinstance(term, Added):
        value = value if term.factor == 1 else emit.op("Mul", value, emit.const(term.factor))
        return value if scores is None else emit.op("Add", scores, value)
    choices = [emit.const(term.fill), emit.const(0) if scores is None else scores]
    return emit.op("Where", value, *(choices if term.when else choices[::-1]))


def without_nan(emit: Emitter, x: ir.Value, floor: float) -> ir.Value:
    """Turn NaN into 0 in one pass: all that is not above the floor becomes 0."""
    return emit.op("ThresholdedRelu", x, alpha=floor)


def _aligned(emit: Emitter, found: Attention, term: Term, layout: str) -> ir.Value:
    value, own = term.value, found.term_layout(term)
    if found.group == 1 or found.term_size(term, "h") == 1:
        return value if layout.endswith(own) else rearrange(emit, value, own, layout)
    value = rearrange(emit, value, own, "bhst")
    count, *last = (Ints(emit, emit.op("Shape", value, start=i, end=i + 1)) for i in (1, 2, 3))
    # A free axis of heads may still be 1 and broadcast.
    shared = count.ceil_div(found.group)
    inner = Ints(emit, emit.op("Div", count.value, shared.value))
    batch = Ints(emit, emit.op("Shape", value, end=1))
    return emit.op("Reshape", value, vector(emit, batch, shared, inner, *last), allowzero=1)
