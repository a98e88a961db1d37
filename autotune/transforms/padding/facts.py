"""What is known of each tensor when the inputs are cut, and what a rule may ask for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from autotune.transforms.graph.emit import Array
from autotune.transforms.padding.bounds import Bounds
from autotune.transforms.padding.intervals import ANY, Interval
from autotune.transforms.padding.size import ONE, Size

InputAxis = tuple[ir.Value, int]
_FROM = " from "


class UnprovedError(Exception):
    """A node's result may change when the padding is cut off; the text says how."""


class NewEqualityError(Exception):
    """Two input axes are taken as equal from now on, so the facts so far are out of date."""


@dataclass(frozen=True)
class Positions:
    """An axis that runs over the sequence, with the values at position 0 and in the cut-off part.

    An axis that merges the sequence with others has `inner` elements in a row at each position.
    """

    first: Interval = ANY
    cut_off: Interval = ANY
    inner: Size = ONE


@dataclass(frozen=True)
class Fact:
    """A tensor of the cut run is that of the full run, cut along each axis in `positions`.

    The exceptions hold the length itself, in `contents` or `stride`. `contents` has the elements
    of a small tensor of sizes. An index tensor may be known to hold its own index along the axis
    `counts`, plus some multiple of `stride`.
    """

    shape: tuple[Size, ...]
    values: Interval = ANY
    positions: Mapping[int, Positions] = field(default_factory=dict)
    contents: Array | None = None
    counts: int | None = None
    stride: Size | None = None

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def along(self, axis: int) -> Positions:
        """Describe an axis, which need not run over the sequence, or even exist."""
        return self.positions.get(axis) or Positions(self.values, self.values)

    def moved(self, shape: Sequence[Size], axes: Mapping[int, int]) -> Fact:
        """Describe the same elements in another shape; `axes` says where old axes went."""
        positions = {axes[axis]: each for axis, each in self.positions.items() if axis in axes}
        counts = None if self.counts is None else axes.get(self.counts)
        return Fact(tuple(shape), self.values, positions, None, counts, self.stride)

    def resized(self, axis: int, size: Size) -> Fact:
        """Describe some of the elements along one axis."""
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.moved(shape, {i: i for i in range(self.rank) if i != axis})

    def with_positions(self, axis: int, positions: Positions) -> Fact:
        """Replace what is known along one axis."""
        return replace(self, positions={**self.positions, axis: positions})

    def without(self, dropped: Collection[int]) -> Fact:
        """Describe the tensor with some axes taken out."""
        kept = {old: new for new, old in enumerate(a for a in range(self.rank) if a not in dropped)}
        return self.moved([self.shape[old] for old in kept], kept)

    def computed(self, values: Interval = ANY) -> Fact:
        """Describe a tensor of the same layout with other values."""
        positions = {a: Positions(values, values, p.inner) for a, p in self.positions.items()}
        return Fact(self.shape, values, positions)


class Conditions:
    """What a proof needs of the inputs' sizes. Only nodes in `sources`, if given, may add to it."""

    def __init__(self, inputs: Sequence[ir.Value], sources: Collection[ir.Node] | None) -> None:
        self.axes: dict[str, InputAxis] = {
            f"{i}.{axis}": (x, axis)
            for i, x in enumerate(inputs)
            for axis in range(len(x.shape or ()))
        }
        # The axes that are taken as equal share the symbol of one of them.
        self.symbols = {axis: symbol for symbol, axis in self.axes.items()}
        self.limits: dict[InputAxis, int] = {}
        self.shortest = 1
        self.added_by: set[ir.Node] = set()
        self._sources = sources

    def equate(self, a: Size, b: Size, node: ir.Node) -> None:
        """Take two sizes as equal if they differ by one input axis each, and start again."""
        mine, theirs = Counter(a.symbols), Counter(b.symbols)
        old, new = list((mine - theirs).elements()), list((theirs - mine).elements())
        alike = (a.factor, a.offset) == (b.factor, b.offset) and len(old) == len(new) == 1
        if alike and self._accepts(node, *old, *new):
            self.symbols = {axis: new[0] if s == old[0] else s for axis, s in self.symbols.items()}
            raise NewEqualityError

    def limit(self, size: Size, most: int, node: ir.Node) -> bool:
        """Take an input axis as no longer than `most`, and tell whether `size` is one."""
        if size != Size(1, size.symbols[:1]) or not self._accepts(node, *size.symbols):
            return False
        axis = self.axes[size.symbols[0]]
        self.limits[axis] = min(most, self.limits.get(axis, most))
        return True

    def _accepts(self, node: ir.Node, *symbols: str) -> bool:
        allowed = self._sources is None or node in self._sources
        if accepted := allowed and bool(symbols) and all(s in self.axes for s in symbols):
            self.added_by.add(node)
        return accepted


@dataclass(frozen=True)
class Step:
    """One node with the facts of its inputs, as a rule sees it. `length` is the size being cut."""

    node: ir.Node
    inputs: Sequence[Fact | None]
    length: Size
    conditions: Conditions
    bounds: Bounds

    def __getitem__(self, index: int) -> Fact:
        fact = self.inputs[index]
        assert fact is not None
        return fact

    def optional(self, index: int) -> Fact | None:
        """Get an input that may be left out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def given(self, *indices: int) -> list[Fact]:
        """List those of these inputs that are not left out, or else all that are not."""
        return list(filter(None, map(self.optional, indices or range(len(self.inputs)))))

    def axis(self, default: int) -> int:
        """Read the attribute `axis`, counted from the front of the first input."""
        return self.attribute("axis", default) % self[0].rank

    def attribute(self, name: str, default: int) -> int:
        """Read an integer attribute."""
        return self.node.attributes.get_int(name, default)

    def sizes(self, index: int) -> list[Size]:
        """Read an input that holds sizes."""
        if (contents := self[index].contents) is None:
            raise UnprovedError("takes sizes or indices that depend on values")
        return list(contents.flat)

    def numbers(self, index: int) -> list[int]:
        """Read an input that holds constant integers."""
        sizes = self.sizes(index)
        if any(size.symbols for size in sizes):
            raise UnprovedError("takes indices that depend on a free axis")
        return [size.factor for size in sizes]

    def is_cut(self, size: Size) -> bool:
        """Tell whether a size changes with the length."""
        return self.length.symbols[0] in size.symbols

    def holds_length(self, fact: Fact) -> bool:
        """Tell whether a tensor's values change with the length."""
        held = [] if fact.contents is None else list(fact.contents.flat)
        return any(map(self.is_cut, [*held, fact.stride or ONE]))

    def unknown_size(self, axis: int) -> Size:
        """Name an axis of the result that is the same in both runs, and otherwise unknown."""
        return opaque_size(self.node.outputs[0], axis)

    def equal(self, a: Size, b: Size) -> bool:
        """Tell whether two sizes that the node combines are equal, if need be by a condition."""
        self.conditions.equate(a, b, self.node)
        return a == b

    def need_whole(self, fact: Fact, axes: Collection[int]) -> None:
        """Refuse a tensor whose positions lie along axes that the node mixes."""
        if any(axis in fact.positions for axis in axes):
            raise UnprovedError("mixes padded positions with real ones")

    def need_fixed(self, *indices: int) -> None:
        """Refuse positions in inputs that are the node's parameters."""
        for fact in filter(None, map(self.optional, indices)):
            self.need_whole(fact, range(fact.rank))

    def broadcast(self, *facts: Fact) -> Fact:
        """Give the layout to which tensors broadcast."""
        rank = max(fact.rank for fact in facts)
        shape, positions = [ONE] * rank, dict[int, Positions]()
        for fact in facts:
            for axis, size in enumerate(fact.shape, rank - fact.rank):
                shape[axis] = self._broadcast(shape[axis], size, axis)
            for axis, each in fact.positions.items():
                layout = Positions(inner=each.inner)
                if positions.setdefault(axis + rank - fact.rank, layout) != layout:
                    raise UnprovedError("combines positions that are laid out differently")
        return Fact(tuple(shape), ANY, positions)

    def _broadcast(self, a: Size, b: Size, axis: int) -> Size:
        if ONE in (a, b) or self.equal(a, b):
            return b if a == ONE else a
        if self.is_cut(a) or self.is_cut(b):
            origins = [s.partition(_FROM)[2] for s in a.symbols + b.symbols if _FROM in s]
            source = f" from {origins[0]}" if origins else ""
            raise UnprovedError(f"combines positions with an axis{source} that cannot be cut")
        return a if not a.symbols else b if not b.symbols else self.unknown_size(axis)

    def uniform(self, shape: Sequence[Size], values: Interval = ANY) -> Fact:
        """Describe a tensor of this shape, of which all positions are known alike."""
        cut = [axis for axis, size in enumerate(shape) if self.is_cut(size)]
        if any(shape[a].offset or self.is_cut(shape[a] / self.length) for a in cut):
            raise UnprovedError("makes an axis that is computed from the padded length")
        return Fact(tuple(shape), values, dict.fromkeys(cut, Positions(values, values)))


def label(node: ir.Node) -> str:
    """Name a node in a message."""
    return f"{node.op_type} '{node.name}'"


def opaque_size(value: ir.Value, axis: int) -> Size:
    """Give an axis a symbol of its own, which says where it comes from."""
    node = value.producer()
    return Size(1, (f"{value.name}[{axis}]{_FROM}{label(node) if node else value.name}",))


# A rule gives the facts of a node's first outputs, or raises UnprovedError.
Rule = Callable[[Step], Fact | Sequence[Fact]]
