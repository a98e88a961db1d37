"""Recognize attention by its algebra, whichever exporter spelled it.

    softmax(scale * Q K^T + terms) V

The two products are MatMul or Einsum. Scalar factors may stand on Q, on K and on the scores. Masks
and relative biases are added to the scores in any order, or replace them through a Where. After
the Softmax there may be PyTorch's guard, which turns NaN into 0.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from autotune.transforms.attention.heads import Heads, traced, ungrouped, unscaled
from autotune.transforms.attention.uniform import uniform
from autotune.transforms.graph.equalities import Size
from autotune.transforms.graph.nodes import kind, made_by, only_reader, operand, rank, scalar
from autotune.transforms.graph.proved import sizes

# No exporter puts more operators than this between the scores and the Softmax.
_MAX_STEPS = 8
# A fill above this is an ordinary score, not a mask.
_MILDEST_FILL = -1e3


@dataclass(frozen=True)
class Added:
    """The scores become `scores + value * factor`."""

    value: ir.Value
    factor: float


@dataclass(frozen=True)
class Filled:
    """The scores become `fill` wherever the boolean `value` equals `when`."""

    value: ir.Value
    when: bool
    fill: float


Term = Added | Filled


@dataclass(frozen=True)
class Attention:
    """One attention. `scale` includes those of the queries and the keys.

    `result` is the second product's output, and `scores` the first one's.
    """

    queries: Heads
    keys: Heads
    values: Heads
    scale: float
    terms: tuple[Term, ...]
    zeroes_nan: bool
    scores: ir.Value
    result: Heads

    @property
    def heads(self) -> int:
        return self.queries.fixed("h")

    @property
    def group(self) -> int:
        """The number of query heads that share one head of keys and values."""
        return self.heads // self.keys.fixed("h")

    @property
    def layout(self) -> str:
        """The axes of the scores: s counts queries, and t keys."""
        return "bhst" if "h" in self.result.layout else "bst"

    def term_layout(self, term: Term) -> str:
        """Name the axes that a term has, which are the last ones of the scores."""
        return self.layout[len(self.layout) - rank(term.value) :]

    def term_size(self, term: Term, axis: str) -> Size:
        """Give the size of a term along an axis of the scores."""
        return dict(zip(self.term_layout(term), sizes(term.value) or (), strict=True)).get(axis, 1)


def match(node: ir.Node) -> Attention | None:
    """Recognize the attention that ends in this product of weights and values."""
    for side in (0, 1) if kind(node) == "Einsum" else (0,):
        if (product := _equation(node)) and (found := _match(node, side, product)):
            return _without_zeros(_grouped(found))
    return None


def _match(node: ir.Node, side: int, product: tuple[str, ...]) -> Attention | None:
    softmax, zeroes_nan = _softmax(operand(node, side))
    if softmax is None or operand(softmax).dtype != ir.DataType.FLOAT:
        return None
    if softmax.graph is not node.graph or not (chain := _scores(operand(softmax), 1.0, _MAX_STEPS)):
        return None
    first, scale, terms = chain
    weights, scores = product[side], _equation(first)
    if scores is None or len(scores[2]) != len(weights):
        return None
    asks = int(scores[2][-2] not in scores[0])
    queries = _heads(operand(first, asks), scores[asks], scores[2], -2)
    keys = _heads(operand(first, 1 - asks), scores[1 - asks], scores[2], -1)
    values = _heads(operand(node, 1 - side), product[1 - side], weights, -1)
    result = _heads(node.outputs[0], product[2], weights, -2)
    if not (queries and keys and values and result):
        return None
    queries, keys, values = traced(queries), traced(keys), traced(values, scales=False)
    scale *= queries.scale * keys.scale
    found = Attention(queries, keys, values, scale, terms, zeroes_nan, first.outputs[0], result)
    return found if _is_regular(found) else None


def _equation(node: ir.Node) -> tuple[str, ...] | None:
    """Name the axes of a product's two operands and of its result."""
    count = rank(node.outputs[0]) if kind(node) in ("MatMul", "Einsum") else 0
    if count not in (3, 4) or [rank(x) for x in node.inputs] != [count, count]:
        return None
    if node.op_type == "MatMul":
        return tuple(letters[-count:] for letters in ("abij", "abjk", "abik"))
    text = node.attributes["equation"].as_string().replace(" ", "").replace("->", ",")
    parts = tuple(text.split(","))
    plain = all(part.isalpha() and len(set(part)) == count for part in parts)
    return parts if plain and len(parts) == 3 and len(set("".join(parts))) == count + 1 else None


def _heads(value: ir.Value, letters: str, scores: str, position: int) -> Heads | None:
    """Name a tensor's axes by the letters that it shares with the scores."""
    names = dict(zip(scores[:-2], "bh", strict=False)) | {scores[position]: "l"}
    layout = "".join(names.get(letter, "?" if letter in scores else "d") for letter in letters)
    return Heads(value, layout) if set(layout) == {*names.values(), "d"} else None


def _softmax(weights: ir.Value) -> tuple[ir.Node | None, bool]:
    """Find the Softmax behind the weights, and tell whether its NaNs are turned into 0."""
    while only_reader(weights) and (same := unscaled(weights)) and same[1] == 1:
        weights = same[0]
    if not only_reader(weights):
        return None, False
    if guard := made_by(weights, "Where"):
        test, weights = made_by(operand(guard), "IsNaN"), operand(guard, 2)
        if not test or operand(test) is not weights or _number(operand(guard, 1), weights) != 0:
            return None, False
        if len(weights.uses()) != 2 or weights.is_graph_output():
            return None, False
    node = made_by(weights, "Softmax")
    last = node is not None and node.attributes.get_int("axis", -1) in (-1, rank(weights) - 1)
    return node if last else None, guard is not None


def _number(value: ir.Value, beside: ir.Value) -> float | None:
    """Read a constant that adds no axis to the tensor beside it."""
    return scalar(value) if rank(value) <= rank(beside) else None


def _scores(
    value: ir.Value, factor: float, steps: int
) -> tuple[ir.Node, float, tuple[Term, ...]] | None:
    """Write `value * factor` as a product, its scale, and the terms in the order of their use."""
    node = value.producer()
    if node is None or not steps or not only_reader(value):
        return None
    if kind(node) in ("MatMul", "Einsum"):
        return node, factor, ()
    if found := unscaled(value):
        return _scores(found[0], factor * found[1], steps - 1)
    options: list[tuple[ir.Value, Term]] = []
    if kind(node) == "Add":
        options = [(operand(node, i), Added(operand(node, 1 - i), factor)) for i in (0, 1)]
    elif kind(node) == "Sub":
        options = [(operand(node), Added(operand(node, 1), -factor))]
    elif kind(node) == "Where":
        for i in (1, 2):
            fill = _number(operand(node, 3 - i), value)
            if fill is not None and fill * factor <= _MILDEST_FILL and factor <= 1:
                options.append((operand(node, i), Filled(operand(node), i == 2, fill * factor)))
    for inner, term in options:
        fits = rank(inner) == rank(value) and rank(term.value) >= 0
        if fits and (chain := _scores(inner, factor, steps - 1)):
            return chain[0], chain[1], (*chain[2], term)
    return None


def _is_regular(found: Attention) -> bool:
    """Tell whether heads and features have fixed sizes, which agree."""
    q, k, v = found.queries, found.keys, found.values
    if not all(each.fixed(axis) for each in (q, k, v) for axis in "hd"):
        return False
    if (
        k.size("d") != q.size("d")
        or k.size("h") != v.size("h")
        or k.size("h") not in (1, q.size("h"))
    ):
        return False
    # A term with several heads would multiply a single head of scores.
    return found.heads > 1 or all(found.term_size(term, "h") == 1 for term in found.terms)


def _grouped(found: Attention) -> Attention:
    keys, values = ungrouped(found.keys), ungrouped(found.values)
    if keys.size("h") != values.size("h"):
        return found
    return replace(found, keys=keys, values=values)


def _without_zeros(found: Attention) -> Attention:
    """Drop the terms that change neither the scores nor their shape."""
    shape = dict(zip(found.layout, sizes(found.scores) or (), strict=True))

    def acts(term: Term) -> bool:
        idle = 0.0 if isinstance(term, Added) else float(not term.when)
        own = [(found.term_size(term, axis), size) for axis, size in shape.items()]
        fits = all(mine is not None and mine in (1, size) for mine, size in own)
        return not fits or uniform(term.value) != idle

    return replace(found, terms=tuple(filter(acts, found.terms)))
