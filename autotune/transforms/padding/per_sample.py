"""Run a mixer, such as attention, on one sample at a time and at that sample's own length.

    If(active, Loop(sample: mixer(its rows)), mixer(padded rows))

The loop's body is a copy of the mixer's nodes. It reads the sample's rows of packed tensors and
its slice of others, such as the mask, and the results of all samples are joined.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from autotune.transforms.graph.emit import Emitter
from autotune.transforms.padding.packing import Packing, add_subgraph, held_sizes, spell, take_rows
from autotune.transforms.padding.regions import inputs_of, is_spelled, results_of
from autotune.transforms.padding.samples import Samples


@dataclass(frozen=True)
class _Sample:
    """One iteration: the sample's place in the batch and its length, as vectors of one."""

    index: ir.Value
    length: ir.Value


def separate(
    emit: Emitter, packing: Packing, mixer: list[ir.Node], packed: Collection[ir.Value]
) -> list[ir.Value]:
    """Put an If in a mixer's place, and return those of its results that are packed."""
    results, samples = results_of(mixer), packing.samples
    tokens = [y for y in results if samples.token_axes(y)]
    sizes = [y for y in results if y not in tokens]
    readers = {y: [use for use in y.uses() if use.node not in mixer] for y in tokens + sizes}

    def looped(inner: Emitter) -> list[ir.Value]:
        joined = _loop(inner, packing, mixer, tokens, packed) if tokens else []
        return joined + [packing.padded_sizes(inner, y) for y in sizes]

    def padded(inner: Emitter) -> list[ir.Value]:
        emit.graph.remove(mixer)
        inner.graph.extend(mixer)
        return tokens + sizes

    chosen = packing.choose(emit, tokens + sizes, looped, padded)
    for (old, uses), new in zip(readers.items(), chosen, strict=True):
        samples.alias(new, old)
        for node, index in uses:
            node.replace_input_with(index, new)
    return list(chosen[: len(tokens)])


def _loop(
    emit: Emitter,
    packing: Packing,
    mixer: list[ir.Node],
    results: list[ir.Value],
    packed: Collection[ir.Value],
) -> list[ir.Value]:
    samples = packing.samples
    rows = {x: packing.flat(emit, x) for x in inputs_of(mixer) if x in packed}
    bounds = [emit.reshape(each, -1) for each in (packing.starts, packing.ends)]
    empty = [emit.op("SequenceEmpty", dtype=y.dtype) for y in results]
    lists = emit.multi("Loop", len(results), emit.op("Squeeze", packing.batch), None, *empty)
    name = lists[0].name
    iteration = ir.val(f"{name}/sample", ir.DataType.INT64, [])
    going = ir.val(f"{name}/going", ir.DataType.BOOL, [])
    done = [ir.val(f"{name}/done{i}") for i in range(len(results))]
    for value, y in zip((*done, *lists), results * 2, strict=True):
        assert y.type is not None
        value.type = ir.SequenceType(y.type)

    def body(inner: Emitter) -> list[ir.Value]:
        start, end = (inner.op("Gather", each, iteration) for each in bounds)
        own = inner.op("Range", start, end, inner.const(1, np.int64))
        sample = _Sample(inner.reshape(iteration, 1), inner.op("Shape", own))
        indices = inner.op("Unsqueeze", own, inner.ints(0))
        values = {
            x: take_rows(inner, rows[x], indices, samples.token_axes(x))
            if x in rows
            else _part(inner, x, sample, samples)
            for x in inputs_of(mixer)
        }
        _copy(inner, mixer, values)
        parts = (values[y] for y in results)
        return [
            inner.op("Identity", going),
            *(inner.op("SequenceInsert", *pair) for pair in zip(done, parts, strict=True)),
        ]

    add_subgraph(lists[0], "body", body, [iteration, going, *done])
    joined = (
        emit.op("ConcatFromSequence", parts, axis=samples.token_axes(y) - 1)
        for parts, y in zip(lists, results, strict=True)
    )
    # The shape is this already, but inference does not follow sequences.
    return [emit.reshape(x, *packing.packed_shape(y)) for x, y in zip(joined, results, strict=True)]


def _part(emit: Emitter, x: ir.Value, sample: _Sample, samples: Samples) -> ir.Value:
    """Give what a value that is not packed would be for one sample without padding."""
    if samples.is_shared(x):
        return x
    by_batch, by_length = samples.facts(x)
    axes = {samples.batch: None, samples.length: sample.length}
    if by_length.contents is not None:
        return held_sizes(emit, x, samples, axes)
    spans = dict.fromkeys(by_length.positions, (emit.ints(0), sample.length))
    for axis, each in by_batch.positions.items():
        count = emit.ints(each.inner.factor)
        start = sample.index if each.inner.factor == 1 else emit.op("Mul", sample.index, count)
        spans[axis] = start, emit.op("Add", start, count)
    starts, ends = (emit.op("Concat", *side, axis=0) for side in zip(*spans.values(), strict=True))
    part = emit.op("Slice", x, starts, ends, emit.ints(*spans))
    if not is_spelled(by_length.shape, samples):
        return part
    # This tells later transforms that the slice is as long as the sample's rows.
    return emit.op("Reshape", part, spell(emit, np.array(by_length.shape, object), axes))


def _copy(emit: Emitter, nodes: Sequence[ir.Node], values: dict[ir.Value, ir.Value]) -> None:
    """Emit copies of nodes that read `values` in place of their keys, and add their results."""
    for node in nodes:
        inputs = [x and values[x] for x in node.inputs]
        made = emit.multi(node.op_type, len(node.outputs), *inputs, domain=node.domain)
        copy = made[0].producer()
        assert copy is not None
        copy.attributes.update(node.attributes)
        for old, new in zip(node.outputs, made, strict=True):
            # An optional output without a name is not computed.
            new.type, new.name = old.type, new.name if old.name else ""
            values[old] = new
