"""Leave out the padding inside a batch, whose rows a tokenizer has padded to the longest.

    layer(x)[b, :n_b]  =  layer(x[b, :n_b])        n_b = 1 + the last column where mask[b] is set

`transforms.padding.samples` shows this from the graph. The real tokens of all samples are packed
into one row, on which the products with weights, the normalizations and the activations run as
they are, in the main graph. Attention runs on each sample alone, at its own length; with the
setting `attention` off, or where it holds weights, it gets its padding back instead.

A sample whose mask does not begin with 1 keeps all its positions. A run that has too little
padding, or inputs of sizes that the proof does not cover, packs nothing and computes what the
original does. Padded rows of an output, which `--mask` has to allow, repeat the last real row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.emit import Emitter
from autotune.transforms.graph.nodes import kind, operand
from autotune.transforms.graph.normalize import refresh
from autotune.transforms.graph.proved import copy_type, declared_sizes
from autotune.transforms.padding.bounds import Bounds
from autotune.transforms.padding.facts import UnprovedError
from autotune.transforms.padding.packing import Packing, plan_packing
from autotune.transforms.padding.per_sample import separate
from autotune.transforms.padding.regions import PRODUCTS, row_wise_nodes, separable_mixers
from autotune.transforms.padding.samples import Samples, prove_samples
from autotune.transforms.rewrites.trim_padding import cut_inputs, prove_masks


def pack_tokens(model: ir.Model, settings: Settings, /) -> Outcome:
    """Pack the tokens of each mask for which the graph shows that this changes no output.

    `masks` maps each mask to the outputs whose padded rows nobody reads. The masks in `trimmed`,
    given in the same way, are first cut as `trim_padding` cuts them, which spares the nodes that
    are not packed. The sites are the products that run on packed tokens.
    """
    graph, bounds, masks = model.graph, Bounds(), settings.get("masks", {})
    # No proof can follow packed tokens, so these are made first.
    cuts, _ = prove_masks(graph, settings.get("trimmed", {}), bounds)
    outputs = list(graph.outputs)
    sites, reasons, separated = [], [], 0
    for mask in [x for x in graph.inputs if x.name in masks and x.uses()]:
        try:
            samples = prove_samples(graph, mask, masks[mask.name], bounds)
        except UnprovedError as error:
            reasons.append(f"'{mask.name}' is not shown to hide each sample's padding: {error}")
            continue
        if not (nodes := row_wise_nodes(graph, samples)):
            reasons.append(f"no product with weights has a row for each token of '{mask.name}'")
            continue
        alone = settings.get("attention", True)
        mixers = separable_mixers(graph, set(nodes), samples) if alone else []
        _pack(graph, samples, nodes, mixers)
        refresh(model)
        sites += [str(node.name) for node in nodes if node.op_type in PRODUCTS]
        separated += len(mixers)
    if not sites:
        return Outcome(declined="; ".join(reasons) or "the model reads no mask of ragged rows")
    if cuts:
        now = dict(zip(outputs, graph.outputs, strict=True))
        for mask, proof in cuts.items():
            shortened = {now.get(value, value): axes for value, axes in proof.shortened.items()}
            cuts[mask] = replace(proof, shortened=shortened)
        cut_inputs(model, cuts)
    return Outcome(tuple(sites), by_setting={"attention": separated})


def _pack(
    graph: ir.Graph, samples: Samples, nodes: list[ir.Node], mixers: list[list[ir.Node]]
) -> None:
    emit = Emitter(graph[0], "packed")
    packing = plan_packing(emit, samples)
    packed = dict.fromkeys(y for node in nodes for y in node.outputs if samples.token_axes(y))
    take_packed = {*nodes, *(node for mixer in mixers for node in mixer)}
    for value in packed:
        _unpack_for_others(emit, packing, value, take_packed)
        # Inference leaves the declared shapes of operators that it does not know as they were.
        if (shape := declared_sizes(value)) is not None:
            count = samples.token_axes(value)
            value.shape = ir.Shape([None] * count + shape[count:])
    joined = set()
    for mixer in mixers:
        for result in separate(emit, packing, mixer, packed):
            joined.add(result)
            _unpack_for_others(emit, packing, result, take_packed)
    entered: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for index, x in enumerate(node.inputs):
            if x is not None and x not in packed and x not in joined and samples.token_axes(x):
                if x not in entered:
                    entered[x] = packing.pack(emit, x)
                node.replace_input_with(index, entered[x])
        if kind(node) == "Reshape":
            target = emit.ints(*packing.packed_shape(node.outputs[0]))
            node.replace_input_with(1, emit.op("Where", packing.active, target, operand(node, 1)))
    graph.sort()


def _unpack_for_others(
    emit: Emitter, packing: Packing, value: ir.Value, take_packed: set[ir.Node]
) -> None:
    """Let the nodes that expect padding, and the model's outputs, still get it."""
    uses = [use for use in value.uses() if use.node not in take_packed]
    for node in (node for node, _ in uses if kind(node) == "Shape"):
        _report_padded_shape(emit, packing, node)
    uses = [use for use in uses if kind(use.node) != "Shape"]
    if uses or value.is_graph_output():
        _redirect(emit.graph, value, packing.unpack(emit, value), uses)


def _report_padded_shape(emit: Emitter, packing: Packing, node: ir.Node) -> None:
    samples, measured = packing.samples, node.outputs[0]
    if samples.is_shared(measured):
        return
    uses = list(measured.uses())
    shape = emit.op("Where", packing.active, packing.padded_sizes(emit, measured), measured)
    shape.type = measured.type
    samples.alias(shape, measured)
    _redirect(emit.graph, measured, shape, uses)


def _redirect(
    graph: ir.Graph, old: ir.Value, new: ir.Value, uses: Sequence[tuple[ir.Node, int]]
) -> None:
    """Let these uses and the outputs take `new` in place of `old`."""
    for node, index in uses:
        node.replace_input_with(index, new)
    if old.is_graph_output():
        old.name, new.name = new.name, old.name
        copy_type(old, new)
        for index in [i for i, output in enumerate(graph.outputs) if output is old]:
            graph.outputs[index] = new
