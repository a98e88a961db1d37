"""Extend the proof of `proof.py` from a batch to each of its samples.

That proof cuts all samples at one length. Each may be cut at its own if the nodes that the cut
concerns also keep the samples apart. A second pass shows this with the same rules, which now
follow the batch axis. They would let a sample see the ones before it, so the few operators that
can look back along an axis are refused here.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import onnx_ir as ir

from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, kind, made_by, operand
from autotune.transforms.graph.proved import declared_sizes
from autotune.transforms.padding.bounds import Bounds
from autotune.transforms.padding.facts import Conditions, Fact, Positions, Step, UnprovedError
from autotune.transforms.padding.proof import Pass, follow_length
from autotune.transforms.padding.size import ONE, Size

_MIXES = "mixes the samples of a batch"
# For each fused operator, the inputs whose first axis is the batch, with their least rank.
_BATCHED = {
    ("", "Attention"): {0: 3, 1: 3, 2: 3, 3: 4},
    (RUNTIME_DOMAIN, "Attention"): {0: 3, 3: 2, 5: 4},
    (RUNTIME_DOMAIN, "EmbedLayerNormalization"): {0: 2, 1: 2, 7: 2, 8: 2},
    (RUNTIME_DOMAIN, "MultiHeadAttention"): {0: 3, 1: 3, 2: 3, 4: 2, 5: 4},
}


@dataclass(frozen=True)
class Samples:
    """Where the positions and the samples lie in each tensor that padding concerns."""

    mask: ir.Value
    by_length: Pass
    by_batch: Pass

    @property
    def batch(self) -> Size:
        """The number of samples."""
        return self.by_batch.length

    @property
    def length(self) -> Size:
        """The padded length."""
        return self.by_length.length

    def facts(self, value: ir.Value) -> tuple[Fact, Fact]:
        """Describe a value along the batch and along the length."""
        return self.by_batch.fact(value) or Fact(()), self.by_length.fact(value) or Fact(())

    def alias(self, new: ir.Value, old: ir.Value) -> None:
        """Let a value that stands for another share its facts."""
        for each in (self.by_batch, self.by_length):
            each.facts[new] = each.fact(old)

    def token_axes(self, value: ir.Value) -> int:
        """Count the axes in front of a tensor's rows, if it has a row of fixed size per token.

        That is 2 for [batch, length, ...], 1 for [batch * length, ...], and 0 for other tensors.
        """
        samples, positions = self.facts(value)
        count = 2 if positions.shape[:2] == (self.batch, self.length) else 1
        if count == 1 and positions.shape[:1] != (self.batch * self.length,):
            return 0
        laid_out = list(samples.positions) == [0] and list(positions.positions) == [count - 1]
        in_order = laid_out and positions.positions[count - 1].inner == ONE
        return count if in_order and all(size.number for size in positions.shape[count:]) else 0

    def row(self, value: ir.Value) -> list[int]:
        """Give the shape of one token's part of a tensor."""
        return [size.factor for size in self.facts(value)[1].shape[self.token_axes(value) :]]

    def is_shared(self, value: ir.Value) -> bool:
        """Tell whether a value is the same whichever samples and positions are left out."""
        if any(fact.positions for fact in self.facts(value)):
            return False
        symbols = {*self.batch.symbols, *self.length.symbols}
        for fact in self.facts(value):
            held = [] if fact.contents is None else list(fact.contents.flat)
            if any(symbols & set(size.symbols) for size in (*held, fact.stride or ONE)):
                return False
        return True


def prove_samples(
    graph: ir.Graph, mask: ir.Value, ignored: Collection[str], bounds: Bounds
) -> Samples:
    """Prove that each sample may be cut at its own length, or raise UnprovedError."""
    shape = declared_sizes(mask) or []
    if len(shape) != 2 or any(isinstance(size, int) for size in shape):
        raise UnprovedError("its batch and its length are not two free axes")
    by_length = follow_length(graph, mask, ignored, bounds)
    # Exporters index the mask by the batch of the ids, which does not force the two to be equal.
    batches = [(x, 0) for x, axis in by_length.proof().cut if axis == 1 and _has_free_batch(x)]
    if len({by_length.conditions.symbols[axis] for axis in batches}) > 1:
        by_length = follow_length(graph, mask, ignored, bounds, batches)
    by_batch = _BatchPass(graph, mask, by_length, bounds)
    if by_batch.length == by_length.length:
        raise UnprovedError("the graph combines its batch with its length")
    relevant = by_length.relevant_nodes()
    for node in graph:
        if node in relevant:
            by_batch.visit(node)
    return Samples(mask, by_length, by_batch)


def _has_free_batch(value: ir.Value) -> bool:
    return not isinstance((declared_sizes(value) or [0])[0], int)


class _BatchPass(Pass):
    """Follows the batch axis, with the sizes and under the conditions of the first pass."""

    def __init__(self, graph: ir.Graph, mask: ir.Value, first: Pass, bounds: Bounds) -> None:
        conditions = Conditions(graph.inputs, sources=())
        conditions.symbols = first.conditions.symbols
        super().__init__(graph, (mask, 0), conditions, bounds)
        self._first = first

    def fact(self, value: ir.Value) -> Fact | None:
        if value not in self.facts:
            known = self._first.fact(value)
            self.facts[value] = known and replace(known, positions={})
        return self.facts[value]

    def _apply(self, step: Step) -> list[Fact]:
        node = step.node
        batched = any(fact.positions for fact in step.given())
        if batched and (node.domain, node.op_type) in _BATCHED:
            return [self._fused(step)]
        if batched and kind(node) == "Gather" and self._reads_own_sample(step):
            return [self._result(step, step.axis(0) + next(iter(step[1].positions)))]
        results = super()._apply(step)
        axes = [len(result.positions) for result in results]
        lost = batched and kind(node) != "Shape" and 0 in axes
        if lost or max(axes) > 1 or (batched and _looks_across(step)):
            raise UnprovedError(_MIXES)
        return [self._with_sizes(y, fact) for y, fact in zip(node.outputs, results, strict=False)]

    def _with_sizes(self, value: ir.Value, fact: Fact) -> Fact:
        """Take the other axes from the first pass, which knows more of them."""
        if (known := self._first.fact(value)) is None or known.rank != fact.rank:
            return fact
        shape = [(fact if i in fact.positions else known).shape[i] for i in range(fact.rank)]
        return replace(fact, shape=tuple(shape))

    def _result(self, step: Step, axis: int) -> Fact:
        """Describe a result that has the samples along this axis."""
        known = self._first.fact(step.node.outputs[0])
        if known is None or known.shape[axis] != self.length:
            raise UnprovedError(_MIXES)
        return Fact(known.shape, positions={axis: Positions()})

    def _fused(self, step: Step) -> Fact:
        ranks = _BATCHED[step.node.domain, step.node.op_type]
        for index, fact in enumerate(step.inputs):
            if fact and fact.positions:
                in_front = list(fact.positions) == [0] and fact.shape[0] == self.length
                if not (in_front and index in ranks and fact.rank >= ranks[index]):
                    raise UnprovedError(_MIXES)
        return self._result(step, 0)

    def _reads_own_sample(self, step: Step) -> bool:
        """Recognize `flat[sample * length + column]`, with which exporters index a mask."""
        if len(step.given()) < 2 or (axis := step.axis(0)) not in step[0].positions:
            return False
        inner, add = step[0].positions[axis].inner, made_by(operand(step.node, 1), "Add")
        if add is None or step[0].shape[axis] != self.length * inner:
            return False
        for side in (0, 1):
            product, columns = made_by(operand(add, side), "Mul"), self._step(add)[1 - side]
            if product and _counted(columns) == inner:
                factors = self._step(product).given()
                held = [list(f.contents.flat) for f in factors if f.contents is not None]
                return held == [[inner]] and self.length in map(_counted, factors)
        return False


def _counted(fact: Fact) -> Size | None:
    """Give the size of the axis whose index a tensor holds."""
    return None if fact.counts is None or fact.stride else fact.shape[fact.counts]


def _looks_across(step: Step) -> bool:
    """Tell whether a node that keeps the batch axis works along it."""
    x = step[0]
    match kind(step.node):
        case "CumSum":
            return step.numbers(1)[0] % x.rank in x.positions
        case "LogSoftmax" | "Softmax":
            return step.axis(-1) in x.positions
        case "Trilu":
            return any(axis >= x.rank - 2 for axis in x.positions)
        case "Conv":
            return list(x.positions) != [0]
        case other:
            return other in ("GRU", "LSTM", "RNN")
