"""Replace each attention by the form that the setting `form` names.

    standard     the Attention operator of opset 23
    multi_head   the runtime's MultiHeadAttention
    plain        MatMul and Softmax, less empty masks, needless NaN guards and repeated heads
    auto         for each attention, the one of these that is usually the fastest on a CPU

The projections stay MatMuls, so kernels and quantization still find them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import onnx_ir as ir

from autotune.transforms.attention import fused, guard, opset
from autotune.transforms.attention.biases import drop_biases
from autotune.transforms.attention.heads import rearrange, transposed
from autotune.transforms.attention.match import Added, Attention, Filled, match
from autotune.transforms.attention.plain import plain
from autotune.transforms.attention.sizes import separate_repeats, settle_sizes
from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import (
    RUNTIME_DOMAIN,
    is_weight,
    kind,
    made_by,
    operand,
)
from autotune.transforms.graph.proved import copy_type, sizes
from autotune.transforms.graph.sweep import substitute, sweep
from autotune.transforms.padding.bounds import GAP, LARGEST, Bounds

FORMS = ("auto", "standard", "multi_head", "plain")
_DECLINED = "no Softmax of float32 scores lies between two products with fixed heads"


def fuse_attention(model: ir.Model, settings: Settings, /) -> Outcome:
    """Rewrite every attention."""
    form = settings.get("form", "auto")
    if form not in FORMS:
        raise ValueError(f"fuse_attention has no form {form!r}; use one of {', '.join(FORMS)}")
    if not any(map(match, model.graph.all_nodes())):
        return Outcome(declined=_DECLINED)
    settle_sizes(model)
    separate_repeats(model)
    fuser = _Fuser(model, form)
    outcome = sweep(model, "attention", fuser.step, _DECLINED, reorders=True)
    for choice in fuser.choices:
        guard.defer_to_general(choice)
    return outcome


class _Fuser:
    def __init__(self, model: ir.Model, form: str) -> None:
        self._model, self._form = model, form
        self._has_standard = opset.can_raise(model)
        self._bounds = Bounds()
        # Masks and tests, which the layers of one graph share.
        self._shared: dict[tuple[object, ...], ir.Value] = {}
        self.choices: list[ir.Node] = []

    def step(self, node: ir.Node, emit: Emitter) -> bool:
        if (found := match(node)) is None:
            return False
        if found.zeroes_nan and self._guard_is_idle(found):
            found = replace(found, zeroes_nan=False)
        form = self._form_of(found)
        drop_biases(emit, found)
        q, k, v = (each.unsplit() for each in (found.queries, found.keys, found.values))
        found = replace(found, queries=q, keys=k, values=v)
        rows = plain(emit, found) if form == "plain" else self._fused(emit, found, form)
        _deliver(emit, found, rows)
        return True

    def _form_of(self, found: Attention) -> str:
        fills = [term.fill for term in found.terms if isinstance(term, Filled)]
        if len(found.terms) > 1 and any(fill > fused.ABSORBING for fill in fills):
            # Other terms could lift a filled score, or sink the rest below it.
            return "plain"
        form = self._form
        if form == "auto":
            form = "standard" if found.terms or found.group > 1 else "multi_head"
        if form == "standard" and not self._has_standard:
            form = "multi_head"
        return "plain" if form == "multi_head" and found.group > 1 else form

    def _fused(self, emit: Emitter, found: Attention, form: str) -> ir.Value:
        if form == "standard":
            opset.raise_opset(self._model)
        else:
            self._model.opset_imports.setdefault(RUNTIME_DOMAIN, 1)
        kernel = fused.standard if form == "standard" else fused.multi_head
        direct, needed = guard.unstretched(found)
        mask, tests = self._mask(emit, direct), []
        if needed := needed + guard.limits(direct, nonempty=form == "standard"):
            key = tuple(map(guard.limit_key, needed))
            tests.append(self._once(emit, key, lambda: guard.sizes_fit(emit, needed)))
        # A sum stands for a Where only while the scores are far smaller than the fill.
        room = [-term.fill - GAP for term in found.terms if isinstance(term, Filled)]
        if room and self._largest_score(found) >= (limit := min(*room, LARGEST)):
            tests.append(guard.scores_within(emit, direct, limit))
        if not tests:
            return kernel(emit, direct, mask)
        if made_by(direct.values.value, "MatMul"):
            # The runtime's quantizer loses a product's result that only branches read.
            copy = emit.op("Identity", direct.values.value)
            copy_type(direct.values.value, copy)
            values = replace(direct.values, value=copy)
            direct, found = replace(direct, values=values), replace(found, values=values)
        test = emit.op("And", *tests) if len(tests) > 1 else tests[0]
        fast, general = partial(kernel, found=direct, mask=mask), partial(plain, found=found)
        self.choices.append(choice := guard.choose(emit, test, fast, general))
        return choice.outputs[0]

    def _mask(self, emit: Emitter, found: Attention) -> ir.Value | None:
        if not found.terms:
            return None
        mask = self._once(
            emit, (found.layout, found.terms), lambda: fused.joined_terms(emit, found)
        )
        along = [
            heads
            if heads.size("l") != 1 and {found.term_size(t, axis) for t in found.terms} == {1}
            else None
            for axis, heads in (("s", found.queries), ("t", found.keys))
        ]
        if not any(along):
            return mask
        key = (mask, *(heads and (heads.size("l") or heads) for heads in along))
        return self._once(emit, key, lambda: fused.spread(emit, mask, along))

    def _once(self, emit: Emitter, key: object, make: Callable[[], ir.Value]) -> ir.Value:
        if (emit.graph, key) not in self._shared:
            self._shared[emit.graph, key] = make()
        return self._shared[emit.graph, key]

    def _largest_score(self, found: Attention) -> float:
        """Bound the scores wherever the original's result is not NaN.

        Bounds hold for finite rows. In self-attention any other row is also among the values, and
        then spoils the original's result whatever weight it gets.
        """
        each = (found.queries, found.keys, found.values)
        if len({_projected_from(heads.value) for heads in each}) > 1:
            return float("inf")
        factor = found.scale / (found.queries.scale * found.keys.scale)
        return self._bounds.magnitude(found.scores) * factor

    def _guard_is_idle(self, found: Attention) -> bool:
        """Tell whether the Softmax is proved to see finite numbers only."""
        terms = sum(
            self._bounds.magnitude(term.value) * abs(term.factor)
            if isinstance(term, Added)
            else -term.fill
            for term in found.terms
        )
        return terms <= -float(fused.LOWEST) and self._largest_score(found) < LARGEST


def _projected_from(value: ir.Value) -> ir.Value:
    """Go back through Reshapes and biases to the input of the nearest product with weights."""
    while node := made_by(value, "Reshape", "Add", "MatMul"):
        computed = [x for x in node.inputs if x is not None and not is_weight(x)]
        if node.op_type != "Reshape" and len(computed) != 1:
            break
        if node.op_type == "MatMul":
            return operand(node) if is_weight(node.inputs[1]) else value
        value = operand(node) if node.op_type == "Reshape" else computed[0]
    return value


def _deliver(emit: Emitter, found: Attention, rows: ir.Value) -> None:
    """Let [batch, position, head * feature] stand for the result, and for its rearrangements."""
    result, features = found.result, found.values.fixed("d")
    merged = [result.size("b"), result.size("l"), found.heads * features]
    split = emit.reshape(rows, 0, 0, found.heads, features)
    standing = {result.value: rearrange(emit, split, "blhd", result.layout)}
    for transpose in result.value.consumers():
        if kind(transpose) == "Transpose" and transposed(result.layout, transpose) == "blhd":
            standing[transpose.outputs[0]] = split
            for merge in transpose.outputs[0].consumers():
                same = None not in merged and sizes(merge.outputs[0]) == merged
                if kind(merge) == "Reshape" and same:
                    standing[merge.outputs[0]] = rows
    for old, new in standing.items():
        if not old.is_graph_output():
            copy_type(old, new)
        substitute(old, new)
