"""Run a batch only as far as its longest real sequence.

    f(ids, mask)  =  f(ids[:, :n], mask[:, :n])        n = 1 + the last column where mask is set

`transforms.padding.proof` shows this from the graph, for each mask alone, and finds the inputs
that are cut with it. What it needs of a run is tested in the graph; where that fails, nothing is
cut. An output with a row for each position is allowed only if `--mask` says that its padded rows
are ignored; they become zeros.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.normalize import refresh
from autotune.transforms.graph.proved import copy_type, declared_sizes
from autotune.transforms.graph.shapes import OPEN_END
from autotune.transforms.padding.bounds import Bounds
from autotune.transforms.padding.facts import UnprovedError
from autotune.transforms.padding.guards import is_one, sizes_hold
from autotune.transforms.padding.proof import Proof, prove

# For each input, what the graph reads in its place so far.
_Current = dict[ir.Value, ir.Value]


def trim_padding(model: ir.Model, settings: Settings, /) -> Outcome:
    """Cut the inputs of each mask for which the graph shows that this changes no output.

    `masks` maps each mask to the outputs whose padded rows nobody reads. One mask may
    be given as `mask` instead, with those outputs as the list `ignored`.
    """
    masks: dict[str, list[str]] = dict(settings.get("masks", {}))
    if "mask" in settings:
        masks[str(settings["mask"])] = settings.get("ignored", [])
    proofs, reasons = prove_masks(model.graph, masks, Bounds())
    if not proofs:
        return Outcome(declined="; ".join(reasons) or "the model reads no padding mask")
    sites = tuple(str(mask.consumers()[0].name) for mask in proofs)
    cut_inputs(model, proofs)
    return Outcome(sites)


def prove_masks(
    graph: ir.Graph, masks: dict[str, list[str]], bounds: Bounds
) -> tuple[dict[ir.Value, Proof], list[str]]:
    """Give a proof for each mask that has one, and the reasons for the others."""
    proofs, reasons = {}, []
    for mask in (x for x in graph.inputs if x.name in masks and x.uses()):
        shape = declared_sizes(mask) or []
        if len(shape) != 2 or isinstance(shape[1], int):
            reasons.append(f"the length of '{mask.name}' is not a free axis")
            continue
        try:
            proofs[mask] = prove(graph, mask, masks[str(mask.name)], bounds)
        except UnprovedError as error:
            reasons.append(f"'{mask.name}' is not shown to hide padding: {error}")
    return proofs, reasons


def cut_inputs(model: ir.Model, proofs: dict[ir.Value, Proof]) -> None:
    """Let the graph read its inputs only as far as each mask's longest row."""
    graph = model.graph
    readers = {x: list(x.uses()) for x in graph.inputs}
    current = {x: x for x in graph.inputs}
    emit = Emitter(graph[0], "trimmed")
    for mask, proof in proofs.items():
        _cut(emit, mask, proof, current)
    for mask, proof in proofs.items():
        _restore(emit, mask, current[mask], proof)
    for value, uses in readers.items():
        for node, index in uses:
            node.replace_input_with(index, current[value])
    refresh(model)


def _cut(emit: Emitter, mask: ir.Value, proof: Proof, current: _Current) -> None:
    end = _end(emit, mask, proof, current)
    for value in dict.fromkeys(value for value, _ in proof.cut):
        axes = [axis for each, axis in proof.cut if each is value]
        ends = end if len(axes) == 1 else emit.op("Concat", *[end] * len(axes), axis=0)
        starts = emit.ints(*[0] * len(axes))
        current[value] = emit.op("Slice", current[value], starts, ends, emit.ints(*axes))


def _restore(emit: Emitter, mask: ir.Value, short: ir.Value, proof: Proof) -> None:
    """Give outputs their length back, and take it from the declarations of inner values."""
    for value, cut in proof.shortened.items():
        if value.producer() is None:
            continue
        if value in emit.graph.outputs:
            lengths = (emit.op("Shape", each, start=1) for each in (mask, short))
            pads = emit.op("Concat", emit.ints(0), emit.op("Sub", *lengths), axis=0)
            _pad_output(emit, value, pads)
        # Inference leaves the declared shapes of operators that it does not know as they were.
        if (shape := declared_sizes(value)) is not None:
            value.shape = ir.Shape([None if i in cut else size for i, size in enumerate(shape)])


def _end(emit: Emitter, mask: ir.Value, proof: Proof, current: _Current) -> ir.Value:
    """Count the positions to keep, as a vector of one: all of them unless the proof applies."""
    shapes: dict[ir.Value, ir.Value] = {}

    def shape(value: ir.Value) -> ir.Value:
        if value not in shapes:
            shapes[value] = emit.op("Shape", current[value])
        return shapes[value]

    zero, one = emit.ints(0), emit.ints(1)
    first = is_one(emit, emit.op("Slice", current[mask], zero, one, one), mask.dtype)
    holds = [emit.reshape(first, -1), *sizes_hold(emit, proof, shape)]
    least = emit.op(
        "Where",
        emit.op("Concat", *holds, axis=0),
        emit.ints(proof.shortest - 1),
        emit.ints(OPEN_END),
    )
    start, stride = emit.const(0, np.int64), emit.const(1, np.int64)
    columns = emit.op("Range", start, emit.op("Gather", shape(mask), stride), stride)
    live = emit.op("Where", emit.op("Cast", current[mask], to=ir.DataType.BOOL), columns, zero)
    last = emit.op("ReduceMax", emit.op("Concat", emit.reshape(live, -1), least, zero, axis=0))
    return emit.op("Add", last, one)


def _pad_output(emit: Emitter, output: ir.Value, pads: ir.Value) -> None:
    whole = ir.Value(name=output.name)
    copy_type(output, whole)
    emit.graph.outputs[emit.graph.outputs.index(output)] = whole
    output.name = f"{whole.name}/trimmed"
    inputs = [output, pads, None, emit.ints(1)]
    emit.graph.append(ir.node("Pad", inputs, outputs=[whole], name=output.name))
