"""Operators that a provider lacks are written out in more primitive ones.

The setting `operators` lists their types; "*" stands for all of
`SPLITTABLE`. A listed type that appears inside another's formula is split there too.
"""

from __future__ import annotations

import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, kind, operand
from autotune.transforms.graph.sweep import substitute, sweep
from autotune.transforms.lowering.bodies import WITH_BODY, inline_body
from autotune.transforms.lowering.formulas import FORMULAS, Results
from autotune.transforms.operators.rule import all_names

SPLITTABLE: frozenset[str] = WITH_BODY | {op_type for _, op_type in FORMULAS}
# Bodies use these where Cast and Add would do, and providers often lack them.
_INCIDENTAL = ("CastLike", "Sum")


def split_operators(model: ir.Model, settings: Settings, /) -> Outcome:
    """Split every node of the listed types."""
    listed = {name.strip() for name in settings.get("operators", ())} - {""}
    wanted = SPLITTABLE if "*" in listed else SPLITTABLE & listed
    if not wanted:
        unknown = f"there is no way to split {', '.join(sorted(listed))}"
        return Outcome(declined=unknown if listed else "no operator was named")
    original = set(model.graph.all_nodes())
    taken = all_names(model)
    sites = []

    def step(node: ir.Node, _: Emitter) -> bool:
        results: Results = None
        if node not in original and _copies(node):
            results = [operand(node)]
        elif node.op_type in wanted or (node not in original and kind(node) in _INCIDENTAL):
            # New nodes are named after the one they replace, so they stay in float if it does.
            results = _split(node, Emitter(node, "split", taken), model.opset_imports[""])
        if results is None:
            return False
        for old, new in zip(node.outputs, results, strict=False):
            if new is not None:
                substitute(old, new)
        if node in original:
            sites.append(str(node.name))
        return True

    while sweep(model, "split", step, "").sites:
        pass
    if not sites:
        which = "node" if "*" in listed else f"{' or '.join(sorted(wanted))} node"
        return Outcome(declined=f"the model has no {which} that can be split")
    if all(node.domain != RUNTIME_DOMAIN for node in model.graph.all_nodes()):
        model.opset_imports.pop(RUNTIME_DOMAIN, None)
    return Outcome(tuple(sites))


def _split(node: ir.Node, emit: Emitter, opset: int) -> Results:
    if operand(node).dtype is None:
        return None
    formula = FORMULAS.get((node.domain, node.op_type))
    results = formula(node, emit) if formula else None
    if results is None and not node.domain and node.op_type in WITH_BODY:
        return inline_body(node, emit, opset)
    return results


def _copies(node: ir.Node) -> bool:
    """Bodies serve every type, so they hold casts that do nothing for this one."""
    if kind(node) == "Cast":
        return operand(node).dtype == node.attributes.get_int("to")
    return kind(node) == "Identity" and not node.outputs[0].is_graph_output()
