"""Prove as many free axes equal as the graph allows, so that less has to be tested on each run."""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.graph import shapes
from autotune.transforms.graph.nodes import constant, kind, made_by, operand
from autotune.transforms.graph.normalize import prune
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


def _guarded_target(node: ir.Node) -> ir.Value | None:
    """Find t in Expand(x, Where(t == -1, ones, t)), as TorchScript writes every `expand`."""
    choice = made_by(operand(node, 1), "Where") if kind(node) == "Expand" else None
    test = choice and made_by(operand(choice), "Equal")
    if not (choice and test) or operand(test) is not operand(choice, 2):
        return None
    marks = constant(test.inputs[1])
    same_length = operand(test).shape == choice.outputs[0].shape
    return operand(test) if marks is not None and (marks == -1).all() and same_length else None
