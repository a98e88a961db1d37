"""ONNX Script's optimizer: constant folding, common subexpressions and its default rules."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.passes import common

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import constant, kind, scalar
from autotune.transforms.graph.noise import random_nodes
from autotune.transforms.graph.normalize import adopt, prune, quiet
from autotune.transforms.graph.proved import proved_copy, sizes
from autotune.transforms.kernels.cases import OPERATORS

_SITE = "autotune.site"
_HIDDEN = "autotune.hidden"
_NEUTRAL = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}
# Some of the rules take quadratic time, so a larger graph goes without them.
_MAX_RULE_NODES = 1500


def onnxscript_optimizer(model: ir.Model, settings: Settings, /) -> Outcome:
    """Optimize a copy, and keep it if any node was replaced; those nodes are the sites."""
    from onnxscript import optimizer

    if any(value.is_graph_input() for value in model.graph.outputs):
        return Outcome(declined="ONNX Script's optimizer would rename an input that is an output")
    before = list(model.graph.all_nodes())
    result = proved_copy(model)
    # Rules that rebuild a node merge the metadata of the nodes it replaces, but not their names.
    for node in result.graph.all_nodes():
        if node.op_type in OPERATORS:
            node.metadata_props[_SITE] = str(node.name)
    with quiet(), _epsilons_hidden(result):
        try:
            if len(before) <= _MAX_RULE_NODES:
                optimizer.optimize(result)
            else:
                optimizer.fold_constants(result)
                prune(result)
                common.CommonSubexpressionEliminationPass()(result)
        except ir.passes.PassError as error:
            return Outcome(declined=f"ONNX Script's optimizer failed: {error.__cause__ or error}")
    if len(random_nodes(result)) != len(random_nodes(model)):
        return Outcome(declined="ONNX Script's optimizer would turn noise into a constant")
    kept = {(node.name, node.op_type) for node in result.graph.all_nodes()}
    sites = tuple(str(node.name) for node in before if (node.name, node.op_type) not in kept)
    if not sites:
        return Outcome(declined="ONNX Script's optimizer replaces no node")
    names = {node.name for node in before}
    if not all(map(_solve_target, [n for n in result.graph.all_nodes() if n.name not in names])):
        return Outcome(declined="ONNX Script's optimizer would fail on an empty batch")
    _restore_names(before, result)
    adopt(model, result)
    return Outcome(sites)


@contextmanager
def _epsilons_hidden(model: ir.Model) -> Iterator[None]:
    """The rules take x + 1e-9 for x + 0, and would drop what guards a Log or a Div against 0."""
    for node in model.graph.all_nodes():
        if (neutral := _NEUTRAL.get(kind(node))) is not None:
            numbers = [n for n in map(scalar, node.inputs) if n is not None and n != neutral]
            if any(math.isclose(n, neutral, rel_tol=1e-5, abs_tol=1e-8) for n in numbers):
                node.domain = _HIDDEN
                model.opset_imports[_HIDDEN] = 1
    yield
    model.opset_imports.pop(_HIDDEN, None)
    for node in model.graph.all_nodes():
        if node.domain == _HIDDEN:
            node.domain = ""


def _solve_target(node: ir.Node) -> bool:
    """Give a new Reshape the size that its -1 stands for, if another of its axes can be empty.

    A Flatten takes an empty batch, but the rules write it as a Reshape to [0, -1], which does not.
    """
    target = constant(node.inputs[1]) if kind(node) == "Reshape" else None
    if target is None or -1 not in target or 0 not in target:
        return True
    shape = sizes(node.outputs[0]) or [None] * len(target)
    if all(isinstance(size, int) for size, given in zip(shape, target, strict=True) if given == 0):
        return True
    size = shape[target.tolist().index(-1)]
    if isinstance(size, int):
        solved = [size if given == -1 else given for given in target]
        node.replace_input_with(1, Emitter(node, "target").ints(*solved))
    return isinstance(size, int)


def _restore_names(before: list[ir.Node], result: ir.Model) -> None:
    """Give each rebuilt Conv or MatMul the name of the one whose place it took."""
    names = {node.name for node in result.graph.all_nodes()}
    lost = [node for node in before if node.op_type in OPERATORS and node.name not in names]
    by_output = {node.outputs[0].name: node.name for node in lost}
    for node in result.graph.all_nodes():
        site = node.metadata_props.pop(_SITE, None) or by_output.get(node.outputs[0].name)
        if node.op_type in OPERATORS and site and site not in names:
            node.name = site
            names.add(site)
