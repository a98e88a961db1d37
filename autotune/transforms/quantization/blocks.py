"""Weight-only quantization: 4 or 8 bits a weight, with one scale for each short block.

At accuracy level 0, standard operators expand the weights and the runtime folds them when it
loads the model: the file shrinks and the arithmetic stays as it was. Other levels hand products
to MatMulNBits. The runtime's own quantizer covers neither convolutions nor float16 scales.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from autotune.model.calibration import Ranges
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.nodes import RUNTIME_DOMAIN, is_weight, operand, optional
from autotune.transforms.quantization.grids import Grid, by_block
from autotune.transforms.quantization.scheme import Scheme
from autotune.transforms.quantization.sites import (
    matrix_of,
    plain_product,
    sharing,
    weight_index,
    weight_of,
)
from autotune.transforms.quantization.steering import Moments

_FLOAT = int(ir.DataType.FLOAT)


def weights(nodes: Sequence[ir.Node], scheme: Scheme, ranges: Ranges) -> None:
    """Store the weights of these nodes in blocks. A shared weight is still stored once."""
    for group in sharing(nodes, weight_of):
        node = group[0]
        own = len(group) == 1 and plain_product(node)
        channels = ranges.channels.get(str(operand(node).name)) if own else None
        moments = Moments.of(channels, scheme.steering)
        by_row = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0
        if len(group) == 1 and by_row and array(weight_of(node)).ndim == 2:
            _table(node, scheme)
        elif own and scheme.accuracy_level:
            _n_bits(node, scheme, moments)
        else:
            _expand_at_load(group, weight_index(node), scheme, moments)
            if node.op_type in ("LSTM", "GRU") and is_weight(node.inputs[2]):
                _expand_at_load([node], 2, scheme, None)


def _expand_at_load(
    readers: Sequence[ir.Node], index: int, scheme: Scheme, moments: Moments | None
) -> None:
    node = readers[0]
    emit, source = Emitter(node, "blocks"), node.inputs[index]
    weight = array(source)
    # Blocks run along the inputs of one output, whose weights are alike in size.
    columns = node.op_type in ("MatMul", "Gemm", "Attention") and weight.ndim == 2
    columns = columns and not node.attributes.get_int("transB", 0)
    rows = weight.T if columns else weight.reshape(-1, weight.shape[-1])
    if node.op_type.startswith("Conv"):
        rows = weight.reshape(len(weight), -1)
    grid = _rounded(rows, scheme, moments)
    y = _expand(emit, *_stored(emit, grid, scheme), grid, rows.shape[1], scheme)
    y = emit.transpose(y, 1, 0) if columns else emit.reshape(y, *weight.shape)
    for reader in readers:
        reader.replace_input_with(index if reader is node else weight_index(reader), y)


def _table(node: ir.Node, scheme: Scheme) -> None:
    """Expand only the rows that are looked up, so the table stays small in memory too."""
    emit, table, ids = Emitter(node, "blocks"), array(weight_of(node)), operand(node, 1)
    grid, flat = _rounded(table, scheme, None), emit.reshape(ids, -1)
    values, scales = (emit.op("Gather", part, flat) for part in _stored(emit, grid, scheme))
    rows = _expand(emit, values, scales, grid, table.shape[1], scheme)
    shape = emit.op("Concat", emit.op("Shape", ids), emit.ints(table.shape[1]), axis=0)
    emit.replace(emit.op("Reshape", rows, shape, allowzero=1))


def _n_bits(node: ir.Node, scheme: Scheme, moments: Moments | None) -> None:
    emit, matrix = Emitter(node, "blocks"), matrix_of(node)
    grid = by_block(matrix.T, scheme.bits, scheme.block_size, moments)
    values = _unsigned(grid, scheme.bits)
    if scheme.bits == 4:
        values = values[..., ::2] | values[..., 1::2] << 4
    y = emit.op(
        "MatMulNBits",
        node.inputs[0],
        emit.const(values, np.uint8),
        emit.op("Cast", emit.const(grid.scale[..., 0], grid.scale.dtype), to=_FLOAT),
        domain=RUNTIME_DOMAIN,
        K=matrix.shape[0],
        N=matrix.shape[1],
        bits=scheme.bits,
        block_size=scheme.block_size,
        accuracy_level=scheme.accuracy_level,
    )
    emit.replace(emit.plus(y, optional(node, 2)))


def _rounded(rows: Array, scheme: Scheme, moments: Moments | None) -> Grid:
    """Even out the blocks of a row, so that next to nothing is padding."""
    count = -(-rows.shape[1] // scheme.block_size)
    block = -(-rows.shape[1] // count)
    return by_block(rows, scheme.bits, block + block % 2, moments)


def _unsigned(grid: Grid, bits: int) -> Array:
    return (grid.values.astype(np.int16) + (1 << (bits - 1))).astype(np.uint8)


def _stored(emit: Emitter, grid: Grid, scheme: Scheme) -> tuple[ir.Value, ir.Value]:
    values = grid.values
    if scheme.bits == 4:
        first, second = np.split(_unsigned(grid, 4), 2, axis=2)
        values = first | second << 4
    return emit.const(values, values.dtype), emit.const(grid.scale, grid.scale.dtype)


def _expand(
    emit: Emitter, values: ir.Value, scales: ir.Value, grid: Grid, width: int, scheme: Scheme
) -> ir.Value:
    """Turn stored blocks into rows of `width` floats."""
    y = emit.op("Cast", values, to=_FLOAT)
    if scheme.bits == 4:
        second = emit.op("Floor", emit.op("Mul", y, emit.const(1 / 16)))
        first = emit.op("Sub", y, emit.op("Mul", second, emit.const(16)))
        y = emit.op("Sub", emit.op("Concat", first, second, axis=2), emit.const(8))
    padded = grid.values[0].size
    y = emit.reshape(emit.op("Mul", y, emit.op("Cast", scales, to=_FLOAT)), 0, padded)
    if padded > width:
        y = emit.op("Slice", y, emit.ints(0), emit.ints(width), emit.ints(1))
    return y
