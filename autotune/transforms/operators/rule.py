"""What the rewrites of this package share: the pass that applies one, and when one is worth it."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings, Transform
from autotune.transforms.graph.emit import Emitter, names_in
from autotune.transforms.graph.nodes import is_used, is_weight, kind
from autotune.transforms.graph.proved import sizes
from autotune.transforms.graph.sweep import sweep

# Gives what stands for the node's output, or None before it has emitted anything.
Rule = Callable[[ir.Node, Emitter], ir.Value | None]

# The runtime's blocked layout holds this many channels side by side; 8 without AVX-512.
BLOCK = 16
# A node costs about a microsecond, so on fewer elements several nodes do not beat one.
LARGE = 4096
# Free axes are taken to be this long, but for the first, which is taken for a batch of one.
_TYPICAL = 128


def apply(model: ir.Model, tag: str, rules: dict[str, Rule], declined: str) -> Outcome:
    """Offer each float32 node that has one result to the rule for its operator."""
    if not any(kind(node) in rules for node in model.graph.all_nodes()):
        return Outcome(declined=declined)
    taken, folded = all_names(model), _folded(model)

    def step(node: ir.Node, _: Emitter) -> bool:
        rule = rules.get(kind(node))
        if rule is None or node in folded or is_used(*node.outputs[1:]):
            return False
        x = node.inputs[0]
        if x is None or x.dtype != ir.DataType.FLOAT:
            return False
        # New nodes are named after the one they replace, so they stay in float if it does.
        emit = Emitter(node, tag, taken)
        if (result := rule(node, emit)) is not None:
            emit.replace(result)
        return result is not None

    return sweep(model, tag, step, declined)


def all_names(model: ir.Model) -> set[str | None]:
    """Collect the names that the emitters of one pass share."""
    return {name for graph in model.graphs() for name in names_in(graph)}


def _folded(model: ir.Model) -> set[ir.Node]:
    """Find the nodes that depend on no input, which the runtime computes once, as it loads."""
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        fixed = all(x is None or is_weight(x) or x.producer() in found for x in node.inputs)
        if fixed and kind(node) not in ("", "If", "Loop", "Scan"):
            found.add(node)
    return found


def rewriting(tag: str, declined: str, **rules: Rule) -> Transform:
    """Make the transform that applies these rules, each to the operator that it is named for."""

    def transform(model: ir.Model, settings: Settings, /) -> Outcome:
        return apply(model, tag, rules, declined)

    return transform


def likely_shape(value: ir.Value) -> list[int]:
    """Guess a shape, to judge speed by and never correctness. Empty if the rank is unknown."""
    shape = sizes(value) or []
    return [n if isinstance(n, int) else _TYPICAL if i else 1 for i, n in enumerate(shape)]


def is_large(value: ir.Value) -> bool:
    """Tell whether a value is likely to have enough elements for a rewrite to gain."""
    return math.prod(likely_shape(value)) >= LARGE


def fixed_size(value: ir.Value, axis: int) -> int:
    """Give the size of an axis, or 0 if it is not fixed."""
    shape = sizes(value) or []
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else 0
