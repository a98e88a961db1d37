"""The last stage of a build: native kernels for all layers that are still in float."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from autotune.native.layer import Formula, Layer
from autotune.native.machine import Machine
from autotune.native.schedule import STOCK, Schedule, usual_schedule
from autotune.native.settings import NativeSettings
from autotune.native.source import model_source
from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.nodes import kind
from autotune.transforms.graph.normalize import prune
from autotune.transforms.native.channels_last import move_images
from autotune.transforms.native.functions import call_function
from autotune.transforms.native.layers import Described, describe, describe_transpose, stored_weights
from autotune.transforms.native.regions import find_regions


@dataclass(frozen=True)
class Native(Outcome):
    """Beside the sites: the layer at each, and what to compile for them."""

    layers: Mapping[str, Layer] = field(default_factory=dict)
    source: str = ""
    machine: Machine | None = None


def native(model: ir.Model, given: Settings, kept: Collection[ir.Node] = (), /) -> Outcome:
    """Replace every layer that has a kernel, except the `kept` nodes and those chosen as stock."""
    settings = NativeSettings(**given)
    machine = settings.machine
    kept = set(ir.traversal.RecursiveGraphIterator(list(kept)))  # type: ignore[arg-type]
    functions: dict[str, tuple[Layer, Formula]] = {}
    layers: dict[str, Layer] = {}
    for graph in list(model.graphs()):
        skipped = {node for node in graph if node in kept or _is_quantized(node)}
        found = {n: d for n in graph if n not in skipped and (d := describe(n))}
        described = {n: d for n, d in found.items() if _chosen(settings, n, d.layer) != STOCK}
        for node in (node for node, each in described.items() if each.layer.transposed):
            node.replace_input_with(1, stored_weights(node))
        move_images(graph, described, skipped)
        described |= _transposes(graph, described, skipped, settings)
        for region in list(find_regions(graph, described, skipped)):
            layer, text = region.layer, _chosen(settings, region.site, region.layer)
            if text == STOCK:
                continue
            usual = usual_schedule(layer, machine.isa, settings.threads, rounds=settings.rounding > 0)
            schedule = Schedule.parse(text) if text else usual
            numbers = [*schedule.numbers(), settings.minimum_elements, settings.minimum_tasks]
            layers[str(region.site.name)] = layer
            functions[call_function(model, region, machine, numbers)] = layer, region.formula
    if not layers:
        return Outcome(declined="no float layer has a native kernel")
    prune(model)
    return Native(tuple(layers), layers=layers, source=model_source(functions), machine=machine)


def _chosen(settings: NativeSettings, node: ir.Node, layer: Layer) -> str:
    """Other transforms may rename a node, which then runs as most layers of its size do."""
    own = settings.sites.get(str(node.name), "") if layer.multiplies else ""
    return own or settings.layers.get(layer.label, "")


def _transposes(
    graph: ir.Graph,
    described: Collection[ir.Node],
    skipped: Collection[ir.Node],
    settings: NativeSettings,
) -> dict[ir.Node, Described]:
    """Find those beside native layers. The runtime may fold any other into its neighbour."""
    beside = (n for node in described for n in (*node.predecessors(), *node.successors()))
    found = {n: describe_transpose(n) for n in beside if n.graph is graph and n not in skipped}
    return {n: d for n, d in found.items() if d and _chosen(settings, n, d.layer) != STOCK}


def _is_quantized(node: ir.Node) -> bool:
    """The runtime fuses such a node with its neighbours into an integer operator."""
    reads = [kind(x.producer()) == "DequantizeLinear" for x in node.inputs if x is not None]
    return any(reads) and any(kind(reader) == "QuantizeLinear" for reader in node.successors())
