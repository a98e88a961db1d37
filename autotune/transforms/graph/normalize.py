"""The first stage of every build: one form of the graph for all transforms to match.

Afterwards the opset is 18 or later, there are no local functions, constants are initializers,
every node has a unique name (its site id) and values carry the shapes that can be inferred.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.passes import common

from autotune.transforms.graph import proved, shapes
from autotune.transforms.graph.nodes import is_used
from autotune.transforms.graph.upgrade import SOFTMAXES, upgraded

OPSET = 18


class NormalizeError(Exception):
    """The model cannot be brought to the normal form, so no transform can run on it."""


def normalize(model: ir.Model, *, infers: bool = True) -> None:
    """Normalize the model in place; after a `NormalizeError` the model is unusable.

    Unless it `infers`, no constant is folded and the declared shapes stay as they are.
    """
    with quiet():
        try:
            _normalize(model, infers=infers)
        except (ir.passes.PassError, RuntimeError, ValueError) as error:
            raise NormalizeError(f"the graph cannot be prepared for rewriting: {error}") from error


def _normalize(model: ir.Model, *, infers: bool) -> None:
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    if model.functions:
        common.InlinePass()(model)
        common.RemoveUnusedOpsetsPass()(model)
    if model.ir_version < 4:
        # IR 3 had to list weights as inputs; the runtime never let them be fed.
        common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 8)
    model.graph.sort()
    _tidy(model)
    if model.opset_imports.setdefault("", OPSET) < OPSET:
        softmaxes = (node.op_type in SOFTMAXES for node in model.graph.all_nodes())
        if model.opset_imports[""] < 13 and any(softmaxes):
            # Without ranks the converter wraps every Softmax in Flatten and Reshape.
            shapes.infer(model)
        elif infers:
            proved.forget_declarations(model)
        _take_graph(model, upgraded(model, OPSET))
        _tidy(model)
    if infers:
        refresh(model)


def refresh(model: ir.Model) -> None:
    """Restore the normal form after an edit: nothing dead, and all shapes filled in."""
    prune(model)
    shapes.infer(model)
    prune(model)


def adopt(model: ir.Model, result: ir.Model) -> None:
    """Give the model the graph that another tool made from it, keeping its own interface."""
    kept = {
        y.name: y
        for node in model.graph.all_nodes()
        if node.domain == shapes.KEPT_DOMAIN
        for y in node.outputs
    }
    _take_graph(model, result)
    for value in (y for node in model.graph.all_nodes() for y in node.outputs if y.name in kept):
        # Inference takes a hidden node's shapes as they stand, and the tool may have guessed them.
        proved.copy_type(kept[value.name], value)
    model.graph.sort()
    _tidy(model)
    refresh(model)


def prune(model: ir.Model) -> None:
    """Remove the nodes and constants that nothing reads."""
    # onnx-ir's RemoveUnusedNodesPass also edits live nodes, by dropping their optional outputs.
    for graph in reversed(list(model.graphs())):
        for node in reversed(graph):
            if not is_used(*node.outputs):
                for inner in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
                    for index in range(len(inner.inputs)):
                        inner.replace_input_with(index, None)
                graph.remove(node)
        for name, value in list(graph.initializers.items()):
            if not (is_used(value) or value.is_graph_input()):
                del graph.initializers[name]


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the advice that graph tools log; what matters comes back as a result."""
    root = logging.getLogger()
    before, handlers = root.manager.disable, list(root.handlers)
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)
        root.handlers[:] = handlers


def _tidy(model: ir.Model) -> None:
    _name_values(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    # onnx-ir's IdentityEliminationPass also removes those before outputs, and renames values.
    for node in model.graph.all_nodes():
        if node.op_type == "Identity" and not node.domain and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(node.inputs[0])  # type: ignore[arg-type]
    prune(model)
    nodes = list(model.graph.all_nodes())
    # Renaming in this order leaves a shared name with the site that kernels can replace.
    nodes.sort(key=lambda node: node.op_type not in ("Conv", "ConvTranspose", "MatMul", "Gemm"))
    _make_unique((node, node.op_type) for node in nodes)


def _name_values(model: ir.Model) -> None:
    values = [*model.graph.inputs, *model.graph.outputs]
    for graph in model.graphs():
        values += [*graph.inputs, *graph.initializers.values()]
        values += [v for node in graph for v in node.outputs if v.name or v.uses()]
    _make_unique((value, "value") for value in dict.fromkeys(values))


def _make_unique(items: Iterable[tuple[ir.Node | ir.Value, str]]) -> None:
    """Recipes store these names, and onnx-ir's NameFixPass would give others."""
    taken: set[str] = set()
    clashes = []
    for item, fallback in items:
        if not item.name or item.name in taken:
            clashes.append((item, item.name or fallback))
        else:
            taken.add(item.name)
    count = 0
    for item, stem in clashes:
        while (name := f"{stem}_{count}") in taken:
            count += 1
        item.name = name
        taken.add(name)


def _take_graph(model: ir.Model, result: ir.Model) -> None:
    old, new = model.graph, result.graph
    for own, other in ((old.inputs, new.inputs), (old.outputs, new.outputs)):
        by_name = {value.name: value for value in other}
        other.clear()
        for value in own:
            counterpart = by_name.get(value.name) or ir.Value(name=value.name)
            proved.copy_type(value, counterpart)
            other.append(counterpart)
    for value, counterpart in zip(old.inputs, new.inputs, strict=True):
        if value.is_initializer() and not counterpart.is_initializer():
            # Tools drop the default of an input that nothing reads, which would make it required.
            counterpart.const_value = value.const_value
            new.register_initializer(counterpart)
    model.graph = new
