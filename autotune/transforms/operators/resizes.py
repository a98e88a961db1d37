"""Resize, in the forms that the runtime computes one element at a time.

- Nearest by whole factors repeats each element, and then each row.
- Linear in one or two axes runs channels last, where the kernel is vectorized. An image that grows
  much is first stretched along its rows, whose pixels then stand in for the channels.
- Cubic, antialiased and 3-D linear are a matrix product along each axis. The matrix is the same
  Resize of an identity matrix, so it holds the runtime's own coefficients at any size. Its zeros
  would spread a NaN, so the original node runs instead whenever the input is not finite.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from autotune.transforms.base import Outcome, Settings
from autotune.transforms.graph import shapes
from autotune.transforms.graph.emit import Array, Emitter, array
from autotune.transforms.graph.indices import Ints, vector
from autotune.transforms.graph.nodes import (
    ELEMENTWISE,
    attributes_of,
    constant,
    fixed_shape,
    kind,
    operand,
    optional,
    rank,
)
from autotune.transforms.graph.proved import sizes
from autotune.transforms.operators.rule import BLOCK, apply, fixed_size, is_large
from autotune.transforms.operators.views import around, extent, extents, swapped, view

# With these ways to map and to round coordinates, output i reads input i // factor.
REPEATING = (
    ("asymmetric", "floor"),
    *(
        (mapping, rounding)
        for mapping in ("half_pixel", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
)
_MOST_COPIES = 8
_LEAST_GROWTH = 4
_KEEP_LAYOUT = ELEMENTWISE | {"AveragePool", "BatchNormalization", "Concat", "MaxPool", "Resize"}
_LOOK_BACK = 8


def fast_resizes(model: ir.Model, settings: Settings, /) -> Outcome:
    """Rewrite each large Resize that has a faster form."""
    present = any(kind(node) == "Resize" for node in model.graph.all_nodes())
    rule = partial(_resize, contents=shapes.infer(model) if present else {})
    return apply(model, "resize", {"Resize": rule}, "no large Resize has a faster form")


def _resize(node: ir.Node, emit: Emitter, contents: Mapping[ir.Value, Array]) -> ir.Value | None:
    x, text = operand(node), node.attributes.get_string
    mode, mapping = text("mode", "nearest"), text("coordinate_transformation_mode", "half_pixel")
    stretches = text("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not stretches or "axes" in node.attributes or mapping == "tf_crop_and_resize":
        return None
    if not 3 <= rank(x) <= 5 or not is_large(node.outputs[0]) or _runs_blocked(node):
        return None
    if mode == "nearest":
        repeats = (mapping, text("nearest_mode", "round_prefer_floor")) in REPEATING
        return _repeated(node, emit) if repeats else None
    if mode == "cubic" or node.attributes.get_int("antialias") or rank(x) == 5:
        return _guarded_products(node, emit) if rank(x) > 3 else None
    if not _is_spatial(node, contents):
        return None
    if _grows_much(node):
        return _by_rows(node, emit)
    return _channels_last(node, emit) if (fixed_size(x, 1) or 1) % BLOCK == 0 else None


def _target(node: ir.Node) -> tuple[ir.Value, bool]:
    """Give the input that sets the result's shape, and whether it holds sizes and not scales."""
    given = optional(node, 3)
    return (operand(node, 2), False) if given is None else (given, True)


def _resized(emit: Emitter, x: ir.Value, target: ir.Value) -> ir.Value:
    """Resize as the anchor does, to another target."""
    node = emit.anchor
    skipped = [None] * (1 + _target(node)[1])
    return emit.op("Resize", x, *skipped, target, **attributes_of(node))


def _factors(node: ir.Node) -> list[int] | None:
    """Give the factor of each axis, if all are whole and known."""
    (target, is_sizes), shape = _target(node), fixed_shape(operand(node))
    scales = constant(target)
    if scales is not None and is_sizes:
        scales = scales / shape if shape and 0 not in shape else None
    if scales is None or (scales % 1).any() or not scales.all():
        return None
    return [int(scale) for scale in scales]


def _runs_blocked(node: ir.Node) -> bool:
    """Tell whether the runtime is likely to resize in the blocked layout of a Conv before."""
    smooth = node.attributes.get_string("mode") == "cubic" or node.attributes.get_int("antialias")
    source = operand(node).producer()
    if smooth or rank(operand(node)) != 4 or _factors(node) is None:
        return False
    for _ in range(_LOOK_BACK):
        if source is not None and kind(source) in _KEEP_LAYOUT:
            source = next(filter(None, (x.producer() for x in source.inputs if x)), None)
    return kind(source) == "Conv"


def _is_spatial(node: ir.Node, contents: Mapping[ir.Value, Array]) -> bool:
    """Tell whether the batch and the channels are proved to stay as they are."""
    target, is_sizes = _target(node)
    known = contents.get(target, constant(target))
    same = (sizes(operand(node)) or [])[:2] if is_sizes else [1, 1]
    return known is not None and None not in same and known[:2].tolist() == same


def _repeated(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, factors = operand(node), _factors(node)
    # The runtime has a kernel for doubling an image.
    if factors is None or factors == [1, 1, 2, 2] or not 1 < factors[-1] <= _MOST_COPIES:
        return None
    shape = extents(emit, x)
    for axis, factor in reversed(list(enumerate(factors))):
        if factor > 1:
            before, size, after = around(emit, shape, axis, axis)
            x = emit.op("Concat", *[view(emit, x, before * size, after)] * factor, axis=1)
            shape[axis] *= factor
    return view(emit, x, *shape)


def _channels_last(node: ir.Node, emit: Emitter) -> ir.Value:
    x, (target, is_sizes) = operand(node), _target(node)
    batch, channels, *image = shape = extents(emit, x)
    flat = len(image) == 1
    if flat:
        target = emit.op("Concat", target, emit.ints(1) if is_sizes else emit.const([1]), axis=0)
    x = swapped(emit, x, around(emit, shape, 1, 1), batch, *image, *[1] * flat, channels)
    y = _resized(emit, x, emit.op("Gather", target, emit.ints(0, 2, 3, 1)))
    known = (sizes(node.outputs[0]) or [None] * 4)[2:]
    image = [extent(emit, y, 1 + axis, known[axis]) for axis in range(len(image))]
    parts = around(emit, [batch, *image, channels], 1, len(image))
    return swapped(emit, y, parts, batch, channels, *image)


def _grows_much(node: ir.Node) -> bool:
    """Tell whether an image is known to grow enough for the pass along its rows to cost little."""
    (target, is_sizes), x = _target(node), operand(node)
    if rank(x) != 4 or (known := constant(target)) is None:
        return False
    if is_sizes:
        return bool(0 < _LEAST_GROWTH * fixed_size(x, 2) <= known[2])
    return bool(known[2:].min() >= _LEAST_GROWTH)


def _by_rows(node: ir.Node, emit: Emitter) -> ir.Value:
    x, (target, is_sizes) = operand(node), _target(node)
    batch, channels, height, _ = extents(emit, x)
    down, across = array(target)[2:].tolist()
    if is_sizes:
        y = _resized(emit, x, vector(emit, batch, channels, height, across))
    else:
        y = _resized(emit, x, emit.const([1, 1, 1, across]))
    planes, width = batch * channels, extent(emit, y, 3, fixed_size(node.outputs[0], 3) or None)
    second = vector(emit, planes, down, 1, width) if is_sizes else emit.const([1, down, 1, 1])
    y = _resized(emit, view(emit, y, planes, height, 1, width), second)
    height = extent(emit, y, 1, fixed_size(node.outputs[0], 2) or None)
    return view(emit, y, batch, channels, height, width)


def _guarded_products(node: ir.Node, emit: Emitter) -> ir.Value | None:
    x, (target, is_sizes) = operand(node), _target(node)
    known = constant(target)
    if known is not None and known[1] != (fixed_size(x, 1) or known[1] if is_sizes else 1):
        return None
    shape = emit.op("Shape", x)
    if is_sizes:
        same = emit.op("Equal", target, shape)
        fits = emit.op("Greater", emit.op("Min", target, shape), emit.ints(0))
    else:
        same, shape = emit.op("Equal", target, emit.const(1)), emit.op("Cast", shape, to=1)
        # The runtime copies a tensor that keeps its shape, as one axis alone then would.
        stays = emit.op("Equal", emit.op("Floor", emit.op("Mul", shape, target)), shape)
        fits = emit.op("Or", same, emit.op("Not", stays))
    spatial = emit.op("Or", same, emit.const(np.arange(rank(x)) > 1, bool))
    total = emit.op("Abs", emit.op("ReduceSum", x, keepdims=0))
    checks = emit.op(
        "And", emit.op("And", spatial, fits), emit.op("Less", total, emit.const(np.inf))
    )
    passed = emit.op("ReduceMin", emit.op("Cast", checks, to=ir.DataType.INT32), keepdims=0)
    safe = emit.op("Cast", passed, to=ir.DataType.BOOL)
    fast = _branch(emit, safe, _products(node, emit))
    stock = _branch(emit, safe, _resized(emit, x, target))
    return emit.op("If", safe, then_branch=fast, else_branch=stock)


def _products(node: ir.Node, emit: Emitter) -> ir.Value:
    x, (target, is_sizes) = operand(node), _target(node)
    shape = extents(emit, x)
    for axis in range(len(shape) - 1, 1, -1):
        before, size, after = around(emit, shape, axis, axis)
        identity = emit.op("EyeLike", emit.op("ConstantOfShape", vector(emit, size, size)))
        own = emit.op("Gather", target, emit.ints(axis))
        unchanged = size.value if is_sizes else emit.const([1])
        matrix = _resized(emit, identity, emit.op("Concat", unchanged, own, axis=0))
        if axis == len(shape) - 1:
            x = emit.op("MatMul", x, matrix)
        else:
            x = emit.op("MatMul", emit.transpose(matrix, 1, 0), view(emit, x, before, size, after))
        shape[axis] = Ints(emit, emit.op("Shape", matrix, start=1))
        if fixed := fixed_size(node.outputs[0], axis):
            shape[axis] = Ints(emit, fixed)
    return view(emit, x, *shape)


def _branch(emit: Emitter, after: ir.Value, result: ir.Value) -> ir.Graph:
    """Move the nodes that were emitted since `after` into a graph of their own."""
    order = list(emit.graph)
    start = next(i for i, node in enumerate(order) if node is after.producer())
    nodes = order[start + 1 : order.index(emit.anchor)]
    emit.graph.remove(nodes)
    result.dtype = ir.DataType.FLOAT
    return ir.Graph([], [result], nodes=nodes, name=f"{result.name}/branch")
