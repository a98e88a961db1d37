"""The last stage of a build: native kernels for all layers that are still in float."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from autotune.native.layer import DOMAIN, Layer
from autotune.native.machine import Machine
from autotune.native.schedule import STOCK, Schedule, usual_schedule
from autotune.native.settings import WHOLE_MARGIN, NativeSettings
from autotune.native.source import Layers, alone, model_source
from autotune.native.steps import SCHEDULE, Step
from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph.nodes import kind
from autotune.transforms.graph.normalize import prune
from autotune.transforms.native.channels_last import move_images
from autotune.transforms.native.functions import call_function
from autotune.transforms.native.guard import share_of_bounds
from autotune.transforms.native.layers import (
    Described,
    describe,
    describe_transpose,
    stored_weights,
)
from autotune.transforms.native.regions import Region, find_regions
from autotune.transforms.native.sequences import guard_single_layers, join_sequences
from autotune.transforms.native.unit_axes import shorten_moves

_STEPS = ("Ceil", "Floor", "Round")
_GRAPH = ir.AttributeType.GRAPH


@dataclass(frozen=True)
class Native(Outcome):
    """The layer at each site, in order; the sites that should not round; and what to compile.

    `functions` has the layers by their functions' names. `left` names the nodes that have to stay
    with the runtime.
    """

    layers: Mapping[str, Layer] = field(default_factory=dict)
    unrounded: tuple[str, ...] = ()
    source: str = ""
    machine: Machine | None = None
    functions: Layers = field(default_factory=dict)
    left: frozenset[str] = frozenset()


def native(model: ir.Model, given: Settings, kept: Collection[ir.Node] = (), /) -> Outcome:
    """Replace every layer that has a kernel, except the `kept` nodes and those chosen as stock."""
    settings = NativeSettings(**given)
    machine, unrounded = settings.machine, _before_steps(model)
    kept = set(ir.traversal.RecursiveGraphIterator(list(kept)))  # type: ignore[arg-type]
    functions: Layers = {}
    layers: dict[str, Layer] = {}
    left = {*kept, *filter(_is_quantized, model.graph.all_nodes())}
    for graph in list(model.graphs()):
        for region in _regions(graph, settings, kept):
            if _chosen(settings, region.site, region.layer) == STOCK:
                left.update(region.nodes)
                continue
            layers[str(region.site.name)] = region.layer
            functions[call_function(model, region, machine).op_type] = region.layer, region.formula
    if not layers:
        return Outcome(declined="no float layer has a native kernel")
    for graph in list(model.graphs()):
        shorten_moves(graph, kept)
    prune(model)
    stock = (site for site, text in settings.sites.items() if text == STOCK)
    outcome = Native(
        tuple(layers),
        layers=dict(reversed(layers.items())),
        unrounded=tuple(site for site in layers if site in unrounded),
        source=_source(model, functions, {}),
        machine=machine,
        functions=functions,
        left=frozenset([*stock, *(str(node.name) for node in left)]),
    )
    set_schedules(model, outcome, given)
    return outcome


def set_schedules(model: ir.Model, found: Native, given: Settings) -> None:
    """Give each native node its schedule. Settings with equal `structure` share all else."""
    settings, unrounded = NativeSettings(**given), set(found.unrounded)
    for node in model.graph.all_nodes():
        if node.domain != DOMAIN:
            continue
        layer = found.layers[str(node.name)]
        rounds = settings.margin < WHOLE_MARGIN and node.name not in unrounded
        if text := _chosen(settings, node, layer):
            schedule = Schedule.parse(text).fitted(layer)
        else:
            schedule = usual_schedule(
                layer,
                settings.machine.isa,
                settings.threads,
                rounds=rounds,
                decodes=settings.decodes,
            )
        node.attributes[SCHEDULE] = _attribute(schedule, settings)


def join(model: ir.Model, found: Native, given: Settings) -> Native:
    """Join and guard the layers as the settings say. They must have schedules and centering."""
    settings, functions = NativeSettings(**given), dict(found.functions)
    guard, joined = share_of_bounds(model.graph, settings.bounds), dict[str, tuple[Step, ...]]()
    if settings.join:
        usual = _attribute(Schedule(), settings)
        joined = join_sequences(model, functions, found.left, settings.machine, usual, guard)
    if guard is not None:
        joined |= guard_single_layers(model, functions, settings.machine, guard)
    elif not settings.join:
        return found
    prune(model)
    return replace(found, source=_source(model, functions, joined), functions=functions)


def schedules_of(model: ir.Model) -> set[Schedule]:
    """Collect the schedules of all native nodes, joined ones too."""
    nodes = (node for node in model.graph.all_nodes() if node.domain == DOMAIN)
    own = (a for node in nodes for name, a in node.attributes.items() if name.startswith(SCHEDULE))
    return {Schedule.of_numbers(attribute.as_ints()) for attribute in own}


def structure(given: Settings) -> str:
    """Describe the part of the settings that decides which nodes are native."""
    settings = NativeSettings(**given)
    stock = STOCK in (*settings.layers.values(), *settings.sites.values())
    own = [
        {name: text == STOCK for name, text in each.items()}
        for each in (settings.layers, settings.sites)
    ]
    return repr([settings.machine, own if stock else None])


def _attribute(schedule: Schedule, settings: NativeSettings) -> ir.Attr:
    numbers = (schedule if settings.prefetch else replace(schedule, prefetch=0)).numbers()
    return ir.AttrInt64s(SCHEDULE, [*numbers, settings.minimum_elements, settings.minimum_tasks])


def _source(model: ir.Model, functions: Layers, joined: Mapping[str, tuple[Step, ...]]) -> str:
    called = {node.op_type for node in model.graph.all_nodes() if node.domain == DOMAIN}
    operators = {name: joined.get(name) or alone(name, *functions[name]) for name in called}
    return model_source(functions, operators)


def _regions(graph: ir.Graph, settings: NativeSettings, kept: Collection[ir.Node]) -> list[Region]:
    """Prepare a graph for its kernels, and list their regions from the last to the first."""
    skipped = {node for node in graph if node in kept or _is_quantized(node)}
    found = {node: each for node in graph if node not in skipped and (each := describe(node))}
    described = {n: each for n, each in found.items() if _chosen(settings, n, each.layer) != STOCK}
    for node in (node for node, each in described.items() if each.layer.transposed):
        node.replace_input_with(1, stored_weights(node))
    move_images(graph, described, skipped)
    described |= _transposes(graph, described, skipped, settings)
    return list(find_regions(graph, described, skipped))


def _before_steps(model: ir.Model) -> set[str]:
    """Name the nodes whose values are later rounded to whole numbers, as durations are.

    There a small error changes the result by a whole step, on too few inputs for feeds to show it.
    """
    pending = [node for node in model.graph.all_nodes() if kind(node) in _STEPS]
    found: set[ir.Node] = set()
    while pending:
        if (node := pending.pop()) not in found and kind(node) not in ("Shape", "Size"):
            found.add(node)
            pending += node.predecessors()
            bodies = (a.as_graph() for a in node.attributes.values() if a.type == _GRAPH)
            pending += (inner for body in bodies for inner in body)
    return {str(node.name) for node in found}


def _chosen(settings: NativeSettings, node: ir.Node, layer: Layer) -> str:
    """Other transforms may rename a node, which then runs as most layers of its size do."""
    return settings.sites.get(str(node.name)) or settings.layers.get(layer.label, "")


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
