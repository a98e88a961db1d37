"""Divide a graph into the nodes that can run on packed tokens, and the parts between them.

A node is row-wise if each token's row of its result comes from that token's rows alone, so that
it does not matter how the rows are arranged. What lies between row-wise nodes, such as attention,
is a mixer: it needs to know which tokens belong to one sample.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from autotune.transforms.graph.nodes import is_used, kind, operand, reads
from autotune.transforms.padding import elementwise
from autotune.transforms.padding.samples import Samples
from autotune.transforms.padding.size import Size

PRODUCTS = ("Gemm", "MatMul", "MatMulNBits")
_MOVES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# The proof lets these work along the tokens only in ways that leave no row for each token.
_ROW_WISE = {
    *elementwise.RULES, *_MOVES, *PRODUCTS, "Concat", "FastGelu", "LayerNormalization",
    "LpNormalization", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "ReduceSumSquare",
    "RMSNormalization", "SimplifiedLayerNormalization", "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization", "Slice", "Split",
}  # fmt: skip
_WITH_WEIGHTS = (*PRODUCTS, "Attention", "Conv", "Einsum")


def row_wise_nodes(graph: ir.Graph, samples: Samples) -> list[ir.Node]:
    """List the row-wise nodes that are connected, through others, to a product with weights."""
    nodes = {node for node in graph if _is_row_wise(node, samples)}
    # Splitting and joining heads is left to the attention, where fusions look for it.
    while ends := {node for node in nodes if _is_loose_move(node, nodes, samples)}:
        nodes -= ends
    groups = _connected([node for node in graph if node in nodes])
    heavy = {n for group in groups if any(n.op_type in PRODUCTS for n in group) for n in group}
    return [node for node in graph if node in heavy]


def _is_row_wise(node: ir.Node, samples: Samples) -> bool:
    results = [y for y in node.outputs if is_used(y)]
    if node.op_type not in _ROW_WISE or not all(map(samples.token_axes, results)):
        return False
    for y in results:
        # Unpacking fills the padding with real rows, so the proof must not count on other values.
        fact = samples.facts(y)[1]
        if any(each.cut_off != fact.values for each in fact.positions.values()):
            return False
    given = [x for x in node.inputs[: 1 if kind(node) == "Reshape" else None] if x is not None]
    tokens = [x for x in given if not samples.is_shared(x)]
    if node.op_type in PRODUCTS:
        by_rows = given[0] in tokens and not node.attributes.get_int("transA", 0)
        if not (by_rows and samples.row(given[0]) and samples.is_shared(given[1])):
            return False
    return bool(tokens) and all(map(samples.token_axes, tokens))


def _is_loose_move(node: ir.Node, nodes: Collection[ir.Node], samples: Samples) -> bool:
    if kind(node) not in _MOVES:
        return False
    x, y = operand(node), node.outputs[0]
    inside = x.producer() in nodes and any(reader in nodes for reader in y.consumers())
    return not inside and samples.token_axes(x) == samples.token_axes(y)


def _connected(nodes: Sequence[ir.Node]) -> Iterator[list[ir.Node]]:
    """Group nodes that are joined by values, each group in the given order."""
    left = set(nodes)
    for first in nodes:
        group, waiting = set(), [first]
        while waiting:
            if (node := waiting.pop()) in left:
                left.remove(node)
                group.add(node)
                waiting += [*node.predecessors(), *node.successors()]
        if group:
            yield [node for node in nodes if node in group]


def separable_mixers(
    graph: ir.Graph, packed: Collection[ir.Node], samples: Samples
) -> list[list[ir.Node]]:
    """Find the mixers that can run one sample at a time, from packed rows to packed rows."""
    mixing: dict[ir.Node, None] = {}
    # How many mixers lie before a node. Nodes of one depth can be joined without making a cycle.
    depth: dict[ir.Node, int] = {}
    for node in graph:
        sources = [source for x in reads(node) if (source := x.producer()) is not None]
        follows = any(source in mixing or source in packed for source in sources)
        if follows and node not in packed and not _measures_rows(node, packed, samples):
            mixing[node] = None
        ends = node not in mixing
        depth[node] = max((depth[s] + (ends and s in mixing) for s in sources), default=0)
    levels = ([n for n in mixing if depth[n] == d] for d in sorted(set(depth.values())))
    mixers = (mixer for level in levels for mixer in _connected(level))
    return [mixer for mixer in mixers if _is_separable(mixer, packed, samples)]


def _measures_rows(node: ir.Node, packed: Collection[ir.Node], samples: Samples) -> bool:
    """Recognize the Shape of a tensor that a packed node reads or writes."""
    if kind(node) != "Shape" or not samples.token_axes(x := operand(node)):
        return False
    return any(each in packed for each in (x.producer(), *x.consumers()))


def inputs_of(mixer: Sequence[ir.Node]) -> list[ir.Value]:
    """List the values that a mixer reads from outside."""
    given = (x for node in mixer for x in node.inputs if x is not None)
    return [x for x in dict.fromkeys(given) if x.producer() not in mixer]


def results_of(mixer: Sequence[ir.Node]) -> list[ir.Value]:
    """List the values of a mixer that are read outside it."""
    made = (y for node in mixer for y in node.outputs)
    return [y for y in made if y.is_graph_output() or not set(y.consumers()) <= set(mixer)]


def _is_separable(mixer: list[ir.Node], packed: Collection[ir.Node], samples: Samples) -> bool:
    for y in results_of(mixer):
        if y.is_graph_output() or y.dtype is None:
            return False
        # Later layers often take their sizes from the first attention.
        if (sizes := samples.facts(y)[1].contents) is not None and is_spelled(sizes.flat, samples):
            continue
        readers = (node for node in y.consumers() if node not in mixer)
        repacked = all(n in packed or _measures_rows(n, packed, samples) for n in readers)
        if not (repacked and samples.token_axes(y)):
            return False
    given = (x for x in inputs_of(mixer) if x.producer() not in packed)
    return all(_can_cut(x, samples) for x in given) and all(_can_repeat(n, samples) for n in mixer)


def _can_cut(value: ir.Value, samples: Samples) -> bool:
    """Tell whether one sample's part of a value is a slice of it, or follows from its length."""
    by_batch, by_length = samples.facts(value)
    if by_length.contents is not None:
        return samples.is_shared(value) or is_spelled(by_length.contents.flat, samples)
    batch = (
        each.inner.number and by_batch.shape[axis] == samples.batch * each.inner
        for axis, each in by_batch.positions.items()
    )
    length = (by_length.shape[axis] == samples.length for axis in by_length.positions)
    return all(batch) and all(length) and not (by_batch.stride or by_length.stride)


def is_spelled(sizes: Iterable[Size], samples: Samples) -> bool:
    """Tell whether these sizes depend on no free axis but the batch and the length."""
    symbols = {*samples.batch.symbols, *samples.length.symbols}
    return all(symbols.issuperset(size.symbols) for size in sizes)


def _can_repeat(node: ir.Node, samples: Samples) -> bool:
    """Refuse a node whose weights a loop would copy, or that needs a sample's index."""
    if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
        return False
    given = [x for x in node.inputs if x is not None]
    if node.op_type in _WITH_WEIGHTS:
        return not any(samples.is_shared(x) and samples.facts(x)[1].rank > 1 for x in given)
    if kind(node) == "Range":
        return not samples.facts(node.outputs[0])[0].positions
    if kind(node) == "Gather":
        fact = samples.facts(given[0])[0]
        return node.attributes.get_int("axis", 0) % fact.rank not in fact.positions
    return kind(node) != "GatherND"
