"""One pass of a rewrite over all graphs of a model."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from autotune.transforms.base import Outcome, Transform
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import is_used
from autotune.transforms.graph.normalize import refresh
from autotune.transforms.graph.proved import copy_type

Step = Callable[[ir.Node, Emitter], bool]


def sweep(
    model: ir.Model, tag: str, step: Step, declined: str, *, reorders: bool = False
) -> Outcome:
    """Offer each node to `step`, which says whether it rewrote there.

    The emitter inserts before the offered node. A step may leave dead nodes behind; they are
    removed, and the shapes of new values inferred, once the pass is over. One that `reorders`
    lets earlier nodes read what it inserts.
    """
    sites = []
    for graph in list(model.graphs()):
        emit = None
        for node in list(graph):
            if node.graph is None or not is_used(*node.outputs):
                continue
            # One emitter serves a whole graph, because making one costs a pass over it.
            emit = emit or Emitter(node, tag)
            emit.anchor = node
            if step(node, emit):
                sites.append(str(node.name))
    if not sites:
        return Outcome(declined=declined)
    if reorders:
        model.graph.sort()
    refresh(model)
    return Outcome(tuple(sites))


def sweeping(tag: str, declined: str) -> Callable[[Step], Transform]:
    """Turn a step that needs no settings into the transform that sweeps a model with it."""
    return lambda step: lambda model, settings: sweep(model, tag, step, declined)


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Let everything that reads `old` read `new`, which must be made before `old` is."""
    node = old.producer()
    assert node is not None and node.graph is not None
    if new.type is None:
        copy_type(old, new)
    if old.is_graph_output():
        # The old value is dead from here on, and is pruned before its name could clash.
        new_output = ir.Value(name=old.name)
        copy_type(old, new_output)
        copy = ir.node("Identity", [new], outputs=[new_output], name=f"{node.name}/{old.name}")
        node.graph.insert_after(node, copy)
        old.replace_all_uses_with(new_output, replace_graph_outputs=True)
    else:
        old.replace_all_uses_with(new)
