"""Prove as many free axes equal as the graph allows, so that less has to be tested on each run."""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.attention.heads import Heads
from autotune.transforms.attention.match import match
from autotune.transforms.graph import shapes
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import constant, kind, made_by, operand, rank
from autotune.transforms.graph.normalize import prune
from autotune.transforms.graph.proved import sizes
from autotune.transforms.rewrites.simplify import simplify


def settle_sizes(model: ir.Model) -> None:
    """Remove the arithmetic that hides sizes, and name those that are forced to be equal."""
    contents = shapes.infer(model, solving=True)
    for node in model.graph.all_nodes():
        target = _guarded_target(node)
        held = contents.get(target) if target else None
        if held is not None and not {None, -1} & set(held.flat):
            node.replace_input_with(1, target)
    simplify(model, {})
    shapes.infer(model, solving=True)
    prune(model)


def separate_repeats(model: ir.Model) -> None:
    """Let the Expand that repeats heads do nothing else, so that it can be left out.

    Its target may also stretch the batch or the length, for all that the graph proves. That
    part then goes into an Expand of its own, before the heads are repeated.
    """
    changed = False
    for found in filter(None, map(match, list(model.graph.all_nodes()))):
        for heads in (found.keys, found.values):
            changed |= _separate(heads)
    if changed:
        shapes.infer(model, solving=True)
        prune(model)


def _separate(heads: Heads) -> bool:
    merge = made_by(heads.value, "Reshape")
    copy = merge and made_by(operand(merge), "Expand")
    insert = copy and made_by(operand(copy), "Unsqueeze")
    if not (copy and insert) or "h" not in heads.layout or sizes(copy.inputs[1]) != [5]:
        return False
    at, axes = heads.layout.index("h") + 1, constant(insert.inputs[1])
    group = (sizes(copy.outputs[0]) or [None] * 5)[at]
    if rank(operand(insert)) != 4 or axes is None or axes.ravel().tolist() != [at]:
        return False
    if not isinstance(group, int):
        return False
    emit, others = Emitter(copy, "repeat"), [i for i in range(5) if i != at]
    target = emit.op("Gather", copy.inputs[1], emit.ints(*others))
    stretched = emit.op("Expand", operand(insert), target)
    copy.replace_input_with(0, emit.op("Unsqueeze", stretched, emit.ints(at)))
    copy.replace_input_with(1, emit.ints(*(group if i == at else 1 for i in range(5))))
    return True


def _guarded_target(node: ir.Node) -> ir.Value | None:
    """Find t in Expand(x, Where(t == -1, ones, t)), as TorchScript writes every `expand`."""
    choice = made_by(operand(node, 1), "Where") if kind(node) == "Expand" else None
    test = choice and made_by(operand(choice), "Equal")
    if not (choice and test) or operand(test) is not operand(choice, 2):
        return None
    marks = constant(test.inputs[1])
    same_length = operand(test).shape == choice.outputs[0].shape
    return operand(test) if marks is not None and (marks == -1).all() and same_length else None
