"""Emit the moves between padded tensors and packed ones.

Packing turns [batch, length, ...] into [1, tokens, ...], and [batch * length, ...] into
[tokens, ...]. The rank stays, so the same row-wise nodes also take a tensor that was not packed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from autotune.model.padding import LEAST_PADDING
from autotune.transforms.graph.emit import Array, Emitter
from autotune.transforms.padding.guards import begins_with_one, sizes_hold
from autotune.transforms.padding.samples import Samples
from autotune.transforms.padding.size import Size

Body = Callable[[Emitter], Sequence[ir.Value]]
# The size of each free axis as a vector of one, or None for 1.
Axes = Mapping[Size, ir.Value | None]


@dataclass(frozen=True)
class Packing:
    """What a run works out from its mask.

    Unless it is `active`, nothing is packed. Sample b has the packed rows from `starts[b]` up to
    `ends[b]`. `kept` has each packed row's index among the padded rows, and `sources` has each
    padded row's index among the packed ones, as [batch, length].
    """

    samples: Samples
    active: ir.Value
    batch: ir.Value
    length: ir.Value
    starts: ir.Value
    ends: ir.Value
    kept: ir.Value
    sources: ir.Value

    def pack(self, emit: Emitter, x: ir.Value) -> ir.Value:
        """Leave the padding out of a tensor."""
        return self._move(emit, x, self.kept)

    def unpack(self, emit: Emitter, x: ir.Value) -> ir.Value:
        """Give a tensor its padding back, as copies of each sample's last row."""
        return self._move(emit, x, self.sources)

    def _move(self, emit: Emitter, x: ir.Value, indices: ir.Value) -> ir.Value:
        def moved(inner: Emitter) -> list[ir.Value]:
            return [take_rows(inner, self.flat(inner, x), indices, self.samples.token_axes(x))]

        return self.choose(emit, [x], moved, lambda inner: [inner.op("Identity", x)])[0]

    def flat(self, emit: Emitter, x: ir.Value) -> ir.Value:
        """View a tensor as a list of rows."""
        return emit.reshape(x, -1, *self.samples.row(x))

    def packed_shape(self, x: ir.Value) -> list[int]:
        """Give the shape of a packed tensor, for a Reshape."""
        return [*[1, -1][-self.samples.token_axes(x) :], *self.samples.row(x)]

    def padded_sizes(self, emit: Emitter, x: ir.Value) -> ir.Value:
        """Compute what a tensor of sizes holds where nothing is packed."""
        samples = self.samples
        return held_sizes(
            emit, x, samples, {samples.batch: self.batch, samples.length: self.length}
        )

    def choose(
        self, emit: Emitter, like: Sequence[ir.Value], packed: Body, padded: Body
    ) -> Sequence[ir.Value]:
        """Add an If on `active`, whose results have the types of `like`."""
        results = emit.multi("If", len(like), self.active)
        then = add_subgraph(results[0], "then_branch", packed)
        otherwise = add_subgraph(results[0], "else_branch", padded)
        for model, *values in zip(like, results, then, otherwise, strict=True):
            for value in values:
                value.type = model.type
        return results


def plan_packing(emit: Emitter, samples: Samples) -> Packing:
    """Find each sample's length: all of its positions, unless the proof applies to it."""
    mask, proof = samples.mask, samples.by_length.proof()
    zero, one = emit.const(0, np.int64), emit.const(1, np.int64)
    batch, length = emit.op("Shape", mask, end=1), emit.op("Shape", mask, start=1)
    columns = emit.op("Range", zero, emit.op("Squeeze", length), one)
    least = emit.op("Where", begins_with_one(emit, mask), emit.ints(proof.shortest), length)
    live = emit.op("Cast", mask, to=ir.DataType.BOOL)
    needed = emit.op("Where", live, emit.op("Add", columns, one), zero)
    longest = emit.op("ReduceMax", emit.op("Concat", needed, least, axis=1), emit.ints(1))
    lengths = emit.op("Min", longest, length)
    ends = emit.op("CumSum", lengths, zero)
    starts = emit.op("Sub", ends, lengths)
    kept = emit.op("NonZero", emit.reshape(emit.op("Less", columns, lengths), -1))
    sources = emit.op("Min", emit.op("Add", starts, columns), emit.op("Sub", ends, one))

    real, padded = (
        emit.op("Cast", count, to=ir.DataType.FLOAT)
        for count in (emit.op("Shape", kept, start=1), emit.op("Mul", batch, length))
    )
    pays = emit.op("Less", real, emit.op("Mul", padded, emit.const(1 - LEAST_PADDING)))
    tests = emit.op("Concat", pays, *sizes_hold(emit, proof, partial(emit.op, "Shape")), axis=0)
    passed = emit.op("ReduceMin", emit.op("Cast", tests, to=ir.DataType.INT32), keepdims=0)
    active = emit.op("Cast", passed, to=ir.DataType.BOOL)
    return Packing(samples, active, batch, length, starts, ends, kept, sources)


def take_rows(emit: Emitter, rows: ir.Value, indices: ir.Value, token_axes: int) -> ir.Value:
    """Pick rows by a matrix of indices, and put this many axes in front of them."""
    return emit.op("Gather", rows, indices if token_axes == 2 else emit.reshape(indices, -1))


def held_sizes(emit: Emitter, x: ir.Value, samples: Samples, axes: Axes) -> ir.Value:
    """Compute a tensor of sizes anew, for other sizes of the free axes."""
    contents = samples.facts(x)[1].contents
    assert contents is not None
    sizes = spell(emit, contents, axes)
    return sizes if x.dtype == ir.DataType.INT64 else emit.op("Cast", sizes, to=x.dtype)


def spell(emit: Emitter, sizes: Array, axes: Axes) -> ir.Value:
    """Compute an array of sizes as a tensor."""

    def element(size: Size) -> ir.Value:
        factors = [x for symbol in size.symbols if (x := axes[Size(1, (symbol,))]) is not None]
        if not factors:
            return emit.ints(size.factor + size.offset)
        factors += [emit.ints(size.factor)] if size.factor != 1 else []
        product = reduce(partial(emit.op, "Mul"), factors)
        return emit.op("Add", product, emit.ints(size.offset)) if size.offset else product

    vector = emit.op("Concat", *map(element, sizes.flat), axis=0)
    return vector if sizes.ndim == 1 else emit.reshape(vector, *sizes.shape)


def add_subgraph(
    result: ir.Value, attribute: str, body: Body, inputs: Sequence[ir.Value] = ()
) -> Sequence[ir.Value]:
    """Give the node that makes `result` a subgraph, and return that subgraph's outputs."""
    node = result.producer()
    assert node is not None
    name = f"{node.name}/{attribute}"
    # An emitter inserts before a node, and names what it adds after it.
    anchor = ir.node("Identity", [None], outputs=[ir.val(name)])
    graph = ir.Graph(inputs, [], nodes=[anchor], name=name)
    node.attributes.add(ir.AttrGraph(attribute, graph))
    graph.outputs.extend(body(Emitter(anchor, "")))
    graph.remove(anchor)
    return list(graph.outputs)
