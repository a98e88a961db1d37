"""Attention in one of the runtime's kernels, which take all terms as one additive mask.

The standard Attention operator reads the heads where the projections left them, so it saves every
Transpose. MultiHeadAttention copies them, but without a mask it works in blocks that stay in the
cache (flash attention). Neither broadcasts as MatMul and Add do; `guard` deals with that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from autotune.transforms.attention.heads import Heads, rearrange
from autotune.transforms.attention.match import Attention, Filled
from autotune.transforms.attention.plain import with_term, without_nan
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN

LOWEST = np.finfo(np.float32).min
# The standard kernel returns zeros for a row that is all `LOWEST`, where Softmax is uniform.
_NEAR_LOWEST = np.nextafter(LOWEST, np.float32(0))
# Adding a score to a number below this leaves the number as it is.
ABSORBING = -1e30


def standard(emit: Emitter, found: Attention, mask: ir.Value | None) -> ir.Value:
    """Compute the attention as [batch, position, head * feature], in the operator of opset 23."""
    operands, masks = (found.queries, found.keys, found.values), [] if mask is None else [mask]
    if found.keys.layout != "bhld":
        heads = {"q_num_heads": found.heads, "kv_num_heads": found.keys.fixed("h")}
        rows = (each.rows(emit) for each in operands)
        result = emit.op("Attention", *rows, *masks, scale=found.scale, **heads)
        return _guarded(emit, found, result)
    # A cache is stored head by head, and is too long to be worth rearranging.
    split = (each.arranged(emit, "bhld") for each in operands)
    result = rearrange(
        emit, emit.op("Attention", *split, *masks, scale=found.scale), "bhld", "blhd"
    )
    return _guarded(emit, found, emit.reshape(result, 0, 0, found.heads * found.values.fixed("d")))


def multi_head(emit: Emitter, found: Attention, mask: ir.Value | None) -> ir.Value:
    """Compute the same in the runtime's own operator, which knows no groups of heads."""
    rows = (each.rows(emit) for each in (found.queries, found.keys, found.values))
    result = emit.op(
        "MultiHeadAttention",
        *rows,
        *([] if mask is None else [None, None, mask]),
        domain=RUNTIME_DOMAIN,
        num_heads=found.heads,
        scale=found.scale,
    )
    result.dtype = ir.DataType.FLOAT
    return _guarded(emit, found, result)


def _guarded(emit: Emitter, found: Attention, result: ir.Value) -> ir.Value:
    """A row of weights is NaN as a whole, so zeroing it is zeroing that row of the result."""
    return without_nan(emit, result, float(LOWEST)) if found.zeroes_nan else result


def joined_terms(emit: Emitter, found: Attention) -> ir.Value:
    """Join the terms into one tensor of four axes, to be added to the scores."""
    mask = None
    for term in found.terms:
        value = rearrange(emit, term.value, found.term_layout(term), "bhst")
        # A row that is filled entirely is uniform, which a sum is only if the fill absorbs it.
        absorbing = (
            replace(term, fill=min(term.fill, ABSORBING)) if isinstance(term, Filled) else term
        )
        mask = with_term(emit, mask, absorbing, value)
    lowest = emit.op("Equal", mask, emit.const(LOWEST))
    return emit.op("Where", lowest, emit.const(_NEAR_LOWEST), mask)


def spread(emit: Emitter, mask: ir.Value, along: Sequence[Heads | None]) -> ir.Value:
    """Repeat the mask's last two axes, each for every position of the heads that are given."""
    lengths = []
    for heads in along:
        axis = heads.layout.index("l") if heads else 0
        lengths.append(
            emit.op("Shape", heads.value, start=axis, end=axis + 1) if heads else emit.ints(1)
        )
    return emit.op("Expand", mask, emit.op("Concat", *lengths, axis=0))
