"""Show that cutting off the columns in which a mask is all zero changes no output.

One pass over the graph compares two runs: on the inputs as they are, and on the inputs cut to a
shorter length. For each tensor it finds the axes that run over the sequence, and an interval for
the values at the first position and for those in the part that is cut off. The mask is 1 in the
one and 0 in the other; between them it may hold anything. A node that mixes positions needs the
cut-off part to be neutral: zero for a sum, far below the first position for a softmax.

Every free axis of every input starts as a size of its own. Where a node combines two of them they
are taken as equal, which becomes a condition for the run, and the pass starts again.

Activations are taken to be numbers no larger than `bounds.LARGEST`, so that zero times one of them
is zero, and none makes up for a mask of -3.4e38.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.nodes import (
    RUNTIME_DOMAIN,
    constant,
    is_used,
    kind,
    made_by,
    operand,
    reads,
)
from autotune.transforms.graph.proved import declared_sizes, sizes
from autotune.transforms.graph.shapes import SMALL
from autotune.transforms.padding import elementwise, fused, indexing, layout, mixing
from autotune.transforms.padding.bounds import Bounds
from autotune.transforms.padding.facts import (
    Conditions,
    Fact,
    InputAxis,
    NewEqualityError,
    Positions,
    Step,
    UnprovedError,
    label,
    opaque_size,
)
from autotune.transforms.padding.intervals import ANY, TRUE, UNIT, ZEROS, Interval
from autotune.transforms.padding.size import Size

_RULES = {
    "": elementwise.RULES | layout.RULES | indexing.RULES | mixing.RULES | fused.RULES,
    RUNTIME_DOMAIN: fused.RUNTIME_RULES
    | {name: elementwise.RULES[name] for name in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")},
}
# The inputs that may hold the length; the operator's rule checks how it is used.
_TAKES_LENGTH = {
    "Add": (0, 1), "Cast": (0,), "ConstantOfShape": (0,), "Expand": (1,), "Gather": (1,),
    "Mul": (0, 1), "Range": (1,), "Reshape": (1,), "Shape": (0,), "Slice": (2,),
}  # fmt: skip
# Larger constants are weights, whose range is of no use here.
_MAX_RANGED = 1 << 16


@dataclass(frozen=True)
class Proof:
    """Cutting the axes in `cut` is right where the mask's first column is all ones, and:

    each pair in `equal` has one size, no axis in `limits` is larger than its limit, and at least
    `shortest` positions stay. `shortened` has the axes of all values that become shorter.
    """

    cut: tuple[InputAxis, ...]
    equal: tuple[tuple[InputAxis, InputAxis], ...]
    limits: dict[InputAxis, int]
    shortest: int
    shortened: dict[ir.Value, tuple[int, ...]]


def prove(graph: ir.Graph, mask: ir.Value, ignored: Collection[str], bounds: Bounds) -> Proof:
    """Prove the cut for one mask, or raise UnprovedError with the node that stands in the way.

    The outputs named in `ignored` may keep a row for each position, along their second axis.
    """
    return follow_length(graph, mask, ignored, bounds).proof()


def follow_length(
    graph: ir.Graph,
    mask: ir.Value,
    ignored: Collection[str],
    bounds: Bounds,
    same: Sequence[InputAxis] = (),
) -> Pass:
    """Do the work of `prove`, and return the pass. The axes in `same` are taken as equal."""
    found = _run_pass(graph, mask, bounds, None, same)
    relevant = found.relevant_nodes()
    # What only other parts of the graph combine, such as two towers' batches, needs no guard.
    if not found.conditions.added_by <= relevant:
        found = _run_pass(graph, mask, bounds, relevant, same)
    for output in graph.outputs:
        found.check_output(output, output.name in ignored)
    return found


def _run_pass(
    graph: ir.Graph,
    mask: ir.Value,
    bounds: Bounds,
    sources: Collection[ir.Node] | None,
    same: Sequence[InputAxis],
) -> Pass:
    conditions = Conditions(graph.inputs, sources)
    for axis in same:
        conditions.symbols[axis] = conditions.symbols[same[0]]
    while True:
        with suppress(NewEqualityError):
            attempt = Pass(graph, (mask, 1), conditions, bounds)
            fact = attempt.facts[mask]
            assert fact is not None
            attempt.facts[mask] = fact.with_positions(1, Positions(TRUE, ZEROS))
            for node in graph:
                attempt.visit(node)
            return attempt


class Pass:
    """The facts of a graph's values when one input axis, of size `length`, is cut.

    None stands for an unchanged value of unknown rank.
    """

    def __init__(
        self, graph: ir.Graph, cut: InputAxis, conditions: Conditions, bounds: Bounds
    ) -> None:
        self.conditions, self._bounds, self._cut = conditions, bounds, cut
        self.length = Size(1, (conditions.symbols[cut],))
        self._affected: list[ir.Node] = []
        self.facts = {x: self._input(x) for x in graph.inputs}

    def proof(self) -> Proof:
        """Sum up a finished pass."""
        conditions = self.conditions
        firsts = {axis: conditions.axes[symbol] for axis, symbol in conditions.symbols.items()}
        return Proof(
            cut=tuple(axis for axis, first in firsts.items() if first == firsts[self._cut]),
            equal=tuple((axis, first) for axis, first in firsts.items() if axis != first),
            limits=conditions.limits,
            shortest=conditions.shortest,
            shortened={v: tuple(f.positions) for v, f in self.facts.items() if f and f.positions},
        )

    def _input(self, x: ir.Value) -> Fact | None:
        if (declared := declared_sizes(x)) is None:
            return None
        shape = tuple(
            Size(size) if isinstance(size, int) else Size(1, (self.conditions.symbols[x, axis],))
            for axis, size in enumerate(declared)
        )
        values = UNIT if x.dtype == ir.DataType.BOOL else ANY
        cut = [axis for axis, size in enumerate(shape) if size == self.length]
        return Fact(shape, values, dict.fromkeys(cut, Positions(values, values)))

    def fact(self, value: ir.Value) -> Fact | None:
        """Describe a value that is constant, or whose node has been visited."""
        if value not in self.facts:
            self.facts[value] = _unchanged(value)
        return self.facts[value]

    def _step(self, node: ir.Node) -> Step:
        inputs = [None if x is None else self.fact(x) for x in node.inputs]
        return Step(node, inputs, self.length, self.conditions, self._bounds)

    def visit(self, node: ir.Node) -> None:
        """Find the facts of a node's outputs. Any node may read values that do not change."""
        step = self._step(node)
        read = filter(None, map(self.fact, reads(node)))
        affected = any(fact.positions or step.holds_length(fact) for fact in read)
        try:
            results = self._apply(step)
            if is_used(*node.outputs[len(results) :]):
                raise UnprovedError("has an output that may depend on the padding")
        except (UnprovedError, ArithmeticError) as error:
            if not affected:
                return
            known = isinstance(error, UnprovedError)
            reason = error if known else "has sizes that do not follow the length"
            raise UnprovedError(f"{label(node)} {reason}") from error
        self.facts.update(zip(node.outputs, results, strict=False))
        if affected:
            self._affected.append(node)

    def _apply(self, step: Step) -> list[Fact]:
        node = step.node
        for x, fact in zip(node.inputs, step.inputs, strict=True):
            if x is not None and fact is None:
                raise UnprovedError(f"reads '{x.name}', whose rank is unknown")
        if result := elementwise.size_arithmetic(step):
            return [result]
        for index, fact in enumerate(step.inputs):
            allowed = not node.domain and index in _TAKES_LENGTH.get(node.op_type, ())
            if fact and step.holds_length(fact) and not allowed:
                raise UnprovedError(elementwise.AS_VALUE)
        if kind(node) == "GatherND":
            joined = made_by(operand(node, 1), "Concat")
            last = joined and joined.attributes.get_int("axis") in (-1, step[1].rank - 1)
            parts = self._step(joined).given() if joined and last else []
            return [indexing.gather_nd(step, parts)]
        if (rule := _RULES.get(node.domain, {}).get(node.op_type)) is None:
            raise UnprovedError("is not known to keep padding apart from real positions")
        results = rule(step)
        return [results] if isinstance(results, Fact) else list(results)

    def check_output(self, output: ir.Value, ignored: bool) -> None:
        """Refuse an output that changes, other than by losing rows that are ignored."""
        node, fact = output.producer(), self.facts.get(output)
        if node is None or fact is None:
            return
        if self._step(node).holds_length(fact):
            raise UnprovedError(f"the output '{output.name}' holds the padded length")
        rows = list(fact.positions) == [1] and fact.shape[1] == self.length
        if fact.positions and not (ignored and rows):
            raise UnprovedError(f"the output '{output.name}' has a row for each padded position")

    def relevant_nodes(self) -> set[ir.Node]:
        """Collect the nodes that the cut affects, and all that they depend on."""
        found, waiting = set(), list(self._affected)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += [source for source in node.predecessors() if source is not None]
        return found


def _unchanged(value: ir.Value) -> Fact | None:
    """Describe a constant, or a result that is the same in both runs."""
    if (known := sizes(value)) is None:
        return None
    shape = tuple(
        Size(size) if isinstance(size, int) else opaque_size(value, axis)
        for axis, size in enumerate(known)
    )
    tensor = value.const_value
    array = constant(value) if tensor is not None and 0 <= tensor.size <= _MAX_RANGED else None
    if array is None or array.dtype.kind not in "biuf":
        return Fact(shape)
    if array.dtype.kind != "f" and array.size <= SMALL:
        contents = np.array([Size(int(x)) for x in array.flat], object)
        return elementwise.of_sizes(contents.reshape(array.shape))
    if not array.size or np.isnan(array).any():
        return Fact(shape)
    return Fact(shape, Interval(float(array.min()), float(array.max())))
