"""Keep data channels last between neighbouring kernels.

Each kernel transposes its input and its result. The operators between two kernels mostly work
in either layout, and a value costs a Transpose when its producer and readers disagree. So the
best choice of layouts is a minimum cut, with ties left as they are: there the runtime can still
fuse an operator into the stock Conv before it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter, array, names_in, remove
from autotune.transforms.graph.nodes import is_weight, kind, operand
from autotune.transforms.graph.normalize import prune
from autotune.transforms.graph.proved import sizes
from autotune.transforms.kernels import relayout

FIRST, LAST = "channels first", "channels last"


def optimize_layout(model: ir.Model) -> None:
    """Remove as many Transposes as the operators between them allow, in place."""
    for graph in list(model.graphs()):
        merge_transposes(graph)
        movable = {node: data for node in graph if (data := relayout.data_inputs(node))}
        last = minimum_cut(layout_groups(graph, movable), LAST, FIRST)
        taken = names_in(graph)
        for node in movable:
            if node in last or _precedes_stock_conv(node, movable[node]):
                relayout.move(Emitter(node, "last", taken))
        merge_transposes(graph)
        _flatten_before_pooling(graph)
    prune(model)


def minimum_cut(
    groups: Iterable[Iterable[Hashable]], source: Hashable, sink: Hashable
) -> set[Hashable]:
    """Give the smallest set around `source`, without `sink`, that splits the fewest groups.

    Each group becomes one edge of capacity 1 that all paths between its members cross
    (Lawler's reduction of a hypergraph cut to a maximum flow).
    """
    if not (members := [dict.fromkeys(group) for group in groups]):
        return {source}
    from scipy.sparse import csgraph, csr_array  # Slow to import, and most builds need no cut.

    items = dict.fromkeys([source, sink, *(item for group in members for item in group)])
    index, edges = {item: i for i, item in enumerate(items)}, []
    count, uncut = len(items) + 2 * len(members), len(members) + 1
    for entry, group in zip(range(len(items), count, 2), members, strict=True):
        edges.append((entry, entry + 1, 1))
        for item in group:
            edges += [(index[item], entry, uncut), (entry + 1, index[item], uncut)]
    tails, heads, capacities = np.array(edges, np.int32).T
    network = csr_array((capacities, (tails, heads)), shape=(count, count))
    residual = network - csgraph.maximum_flow(network, 0, 1).flow
    reached = set(csgraph.breadth_first_order(residual > 0, 0, return_predecessors=False))
    return {item for item, i in index.items() if i in reached}


def permutation(node: ir.Node | None) -> tuple[int, ...]:
    return tuple(node.attributes.get_ints("perm", ())) if node and kind(node) == "Transpose" else ()


def layout_groups(
    graph: ir.Graph, movable: dict[ir.Node, list[ir.Value]]
) -> Iterator[list[Hashable]]:
    """For each value at a movable node, list the nodes and fixed layouts that meet there."""
    values = {value: None for node, data in movable.items() for value in (*data, *node.outputs)}
    for value in values:
        rank = relayout.rank_of(value)
        shape = sizes(value) or []
        if shape[1] == 1 or all(size == 1 for size in shape[2:]):
            continue  # The two layouts hold the same bytes.
        producer = value.producer()
        group: list[Hashable] = [FIRST] if value.is_graph_output() else []
        if producer in movable:
            group.append(producer)
        else:
            group.append(LAST if permutation(producer) == relayout.to_first(rank) else FIRST)
        for reader in value.consumers():
            if value in movable.get(reader, ()):
                group.append(reader)
            elif reader.op_type != "Shape" or reader.graph is not graph:
                group.append(LAST if permutation(reader) == relayout.to_last(rank) else FIRST)
        yield group


def _precedes_stock_conv(node: ir.Node, data: list[ir.Value]) -> bool:
    """Tell whether a node is all that lies between a kernel's Transpose and a stock Conv.

    Moving it costs nothing, and the runtime then merges the Transpose into its own reordering.
    """
    x, y = data[0], node.outputs[0]
    return (
        len(data) == len(node.outputs) == len(x.uses()) == 1
        and relayout.rank_of(x) == 4
        and permutation(x.producer()) == relayout.to_first(4)
        and not (x.is_graph_output() or y.is_graph_output())
        and all(reader.op_type == "Conv" for reader in y.consumers())
    )


def merge_transposes(graph: ir.Graph) -> None:
    """Compose Transposes in a row, share equal ones, and drop those that change nothing."""
    seen: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}
    for node in list(graph):
        if not (perm := permutation(node)):
            continue
        x, y = operand(node), node.outputs[0]
        while (before := x.producer()) and (inner := permutation(before)):
            x, perm = operand(before), tuple(inner[axis] for axis in perm)
        node.replace_input_with(0, x)
        node.attributes["perm"] = ir.AttrInt64s("perm", perm)
        same = x if perm == tuple(range(len(perm))) else seen.setdefault((x, perm), y)
        if same is not y and not y.is_graph_output():
            y.replace_all_uses_with(same)
    taken = names_in(graph)
    for node in reversed(list(graph)):
        if permutation(node):
            _drop_if_unread(node, taken)


def _flatten_before_pooling(graph: ir.Graph) -> None:
    """Put a Flatten between a Transpose and a reduction over all spatial axes.

    Otherwise the runtime swaps the two, and the reduction then costs more than both did.
    """
    for node in list(graph):
        if kind(node) not in relayout.REDUCTIONS or len(node.inputs) < 2:
            continue
        x, axes = node.inputs
        rank = relayout.rank_of(x)
        if x is None or rank not in (3, 4) or permutation(x.producer()) != relayout.to_first(rank):
            continue
        reduced = set((array(axes).ravel() % rank).tolist()) if is_weight(axes) else set()
        kept = set(range(2, rank)) - reduced
        if reduced and min(reduced) >= 2 and all((sizes(x) or [])[axis] == 1 for axis in kept):
            emit = Emitter(node, "last")
            y = emit.op(node.op_type, emit.op("Flatten", x, axis=2), emit.ints(1))
            ones = [1] * (rank - 2 if node.attributes.get_int("keepdims", 1) else len(kept))
            shape = emit.op("Concat", emit.op("Shape", x, end=2), emit.ints(*ones), axis=0)
            emit.replace(emit.op("Reshape", y, shape))


def _drop_if_unread(transpose: ir.Node, taken: set[str | None]) -> None:
    """Remove a Transpose of which at most the shape is read."""
    y = transpose.outputs[0]
    readers = y.consumers()
    if y.is_graph_output() or any(kind(n) != "Shape" for n in readers):
        return
    for reader in readers:
        emit = Emitter(reader, "last", taken if reader.graph is transpose.graph else None)
        span = slice(reader.attributes.get_int("start"), reader.attributes.get_int("end"))
        shape = emit.op("Shape", transpose.inputs[0])
        emit.replace(emit.op("Gather", shape, emit.ints(*permutation(transpose)[span])))
    remove(transpose)
