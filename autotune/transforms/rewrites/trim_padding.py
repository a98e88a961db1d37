"""Run a batch only as far as its longest real sequence.

    f(ids, mask)  =  f(ids[:, :n], mask[:, :n])        n = 1 + the last column where mask is set

This holds when the mask keeps every padded position from the outputs, as it does in a
classifier or a pooled encoder. The graph alone cannot prove that, so the rewrite is offered only
where the feeds are padded, and their outputs decide. An output with a row for each position
allows it only if `--mask` says that its padded rows are ignored; they become zeros.
"""

from __future__ import annotations

import json

import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.emit import Emitter
from autotune.transforms.normalize import refresh
from autotune.transforms.proved import declared_sizes as sizes
from autotune.transforms.rewrites.attention import live_columns


def trim_padding(model: ir.Model, settings: Settings, /) -> Outcome:
    """Cut every input that shares the second axis of the input named `mask`.

    `ignored` lists, in JSON, the outputs whose padded rows nobody reads.
    """
    graph = model.graph
    mask = next((x for x in graph.inputs if x.name == settings.get("mask")), None)
    shape = sizes(mask) or []
    length = shape[1] if len(shape) == 2 else None
    if mask is None or not isinstance(length, str) or not mask.uses():
        return Outcome(declined="no mask on a named free axis hides padding from every output")
    padded = [y for y in graph.outputs if y.name in json.loads(str(settings.get("ignored", "[]")))]
    for output in graph.outputs:
        extents = sizes(output)
        if output not in padded and (
            extents is None or not all(isinstance(a, int) for a in extents[1:])
        ):
            return Outcome(declined=f"'{output.name}' may have a row for each padded position")
    if any(sizes(y) is None or y.producer() is None for y in padded):
        return Outcome(declined="a masked output has no known rank")

    readers = {x: list(x.uses()) for x in graph.inputs if length in (sizes(x) or ())}
    emit = Emitter(graph[0], "trimmed")
    end = live_columns(emit, emit.op("Cast", mask, to=ir.DataType.BOOL))
    for value, uses in readers.items():
        axes = [index for index, axis in enumerate(sizes(value) or ()) if axis == length]
        ends = emit.op("Concat", *[end] * len(axes), axis=0)
        cut = emit.op("Slice", value, emit.ints(*[0] * len(axes)), ends, emit.ints(*axes))
        for node, index in uses:
            node.replace_input_with(index, cut)
    missing = emit.op("Sub", emit.op("Shape", mask, start=1), end)
    pads, axis = emit.op("Concat", emit.ints(0), missing, axis=0), emit.ints(1)
    for output in padded:
        whole = ir.Value(name=output.name, type=output.type, shape=output.shape)
        graph.outputs[graph.outputs.index(output)] = whole
        output.name, output.shape = f"{whole.name}/trimmed", None
        graph.append(ir.node("Pad", [output, pads, None, axis], outputs=[whole], name=output.name))
    refresh(model)
    return Outcome((str(readers[mask][0].node.name),))
