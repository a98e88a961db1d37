"""Which nodes a native kernel can compute, and the description that it needs of each."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from autotune.native.expressions import number
from autotune.native.layer import MAX_RANK, Kind, Layer, Padding, Window
from autotune.transforms.graph.nodes import (
    RUNTIME_DOMAIN,
    attributes_of,
    constant,
    is_used,
    is_weight,
    made_by,
    operand,
    optional,
    rank,
    reduced_axes,
)
from autotune.transforms.graph.proved import sizes
from autotune.transforms.kernels.layout import permutation
from autotune.transforms.operators.resizes import REPEATING

_PADDINGS: dict[str, Padding] = {"SAME_UPPER": "same_upper", "SAME_LOWER": "same_lower"}
_REDUCTIONS: dict[str, Kind] = {
    "ReduceSum": "reduce_sum",
    "ReduceMean": "reduce_mean",
    "ReduceMax": "reduce_max",
    "ReduceMin": "reduce_min",
    "GlobalAveragePool": "reduce_mean",
    "GlobalMaxPool": "reduce_max",
}
# Kernels hold a window's sizes in 32 bits.
_LARGEST_STEP = 1 << 20
# The runtime is faster at transposing so few rows or columns, but for the channels of an image.
_NARROW = 8
_INTERLEAVED = (2, 3, 4)
# A sample of filters is pruned from this share of zeros, or with a channel so far below most.
_SAMPLED, _FEW_ZEROS, _UNUSED = 16, 0.01, 2.0**-10


@dataclass(frozen=True)
class Described:
    """A node as a layer. `inputs` are the places of the kernel's own among the node's inputs.

    The kernel leaves the rest of the operator, such as a bias, to the first `step` of the formula,
    in which `{i}` stands for the input at place i. Those are the `operands`.
    """

    layer: Layer
    inputs: tuple[int, ...] = (0,)
    step: str = ""
    operands: tuple[int, ...] = ()


def is_float(value: ir.Value | None) -> bool:
    """Tell whether a value is a float tensor of a rank that is known, and that kernels take."""
    return value is not None and value.dtype == ir.DataType.FLOAT and 0 <= rank(value) <= MAX_RANK


def describe(node: ir.Node) -> Described | None:
    """Describe a node, if a kernel can compute it at every size."""
    recognize = _RECOGNIZERS.get((node.domain, node.op_type))
    if not (recognize and is_float(node.inputs[0])) or is_used(*node.outputs[1:]):
        return None
    return recognize(node)


def stored_weights(node: ir.Node) -> ir.Value:
    """Give a node's weights. A MatMul may read them through a Transpose, as tied weights are."""
    weights = operand(node, 1)
    transpose = made_by(weights, "Transpose") if node.op_type == "MatMul" else None
    swaps = transpose and rank(weights) == 2 and permutation(transpose) in ((), (1, 0))
    return operand(transpose) if transpose and swaps else weights


def _weights(node: ir.Node) -> list[int]:
    """Give the shape of a node's weights, or no axes if they are not constant."""
    weights = stored_weights(node)
    shape = [int(size or 0) for size in sizes(weights) or ()] if is_weight(weights) else []
    return shape if is_float(weights) and all(shape) else []


def _is_bfloat16(weights: ir.Value, *, transposed: bool) -> bool:
    """Pruned weights and unused channels do not count, since the format for these has no zero."""
    if weights.const_value is None:
        return False
    values = weights.const_value.numpy()
    sample = np.abs(values[:_SAMPLED].T if transposed else values[:, :_SAMPLED])
    if any(np.bitwise_or.reduce(each.view(np.uint32), None) & 0xFFFF for each in (sample, values)):
        return False
    peaks = sample.max(axis=1)
    return bool(np.mean(sample == 0) < _FEW_ZEROS and peaks.min() > _UNUSED * np.median(peaks))


def _windowed(node: ir.Node, layer: Layer, kernel: list[int]) -> Layer | None:
    given, count = attributes_of(node), len(kernel)
    mode = given.get("auto_pad", "NOTSET")
    pads = given.get("pads", [0] * 2 * count) if mode == "NOTSET" else [0] * 2 * count
    steps = (given.get(name, [1] * count) for name in ("strides", "dilations"))
    columns = [kernel, *steps, pads[:count], pads[count:], given.get("output_padding", [0] * count)]
    if rank(node.inputs[0]) != count + 2 or not 1 <= count <= 3:
        return None
    if any(len(column) != count or max(column) > _LARGEST_STEP for column in columns):
        return None
    windows = tuple(Window(*map(int, each)) for each in zip(*columns, strict=True))
    if min(pads) < 0 or any(min(w.kernel, w.stride, w.dilation) < 1 for w in windows):
        return None
    # The runtime has rules of its own for these.
    if mode in _PADDINGS and any(w.dilation > 1 or w.stride > w.kernel for w in windows):
        return None
    return replace(layer, windows=windows, padding=_PADDINGS.get(mode, "given_pads"))


def _with_bias(node: ir.Node, layer: Layer | None) -> Described | None:
    bias = optional(node, 2)
    if layer is None or bias is None:
        return Described(layer, (0, 1)) if layer else None
    return Described(layer, (0, 1), "x + {2}", (2,)) if sizes(bias) == [layer.filters] else None


def _conv(node: ir.Node) -> Described | None:
    shape, groups = _weights(node), node.attributes.get_int("group", 1)
    if len(shape) < 3 or groups < 1 or shape[0] % groups:
        return None
    kind: Kind = "depthwise" if 1 < groups == shape[0] and shape[1] == 1 else "conv"
    layer = Layer(kind, 2, channels=shape[1] * groups, filters=shape[0], groups=groups)
    return _with_bias(node, _windowed(node, layer, shape[2:]))


def _conv_transpose(node: ir.Node) -> Described | None:
    shape, groups = _weights(node), node.attributes.get_int("group", 1)
    if len(shape) < 3 or groups < 1 or shape[0] % groups or "output_shape" in node.attributes:
        return None
    given = Layer("conv_transpose", 2, channels=shape[0], filters=shape[1] * groups, groups=groups)
    layer = _windowed(node, given, shape[2:])
    if layer is None or layer.padding != "given_pads":
        return None
    regular = all(w.dilation == 1 and w.stride <= w.kernel for w in layer.windows)
    return _with_bias(node, layer) if regular else None


def _matmul(node: ir.Node) -> Described | None:
    shape, given = _weights(node), attributes_of(node)
    if len(shape) != 2 or given.get("transA") or rank(node.inputs[0]) < 1:
        return None
    transposed = bool(given.get("transB")) or stored_weights(node) is not node.inputs[1]
    channels, filters = shape[::-1] if transposed else shape
    layer = Layer("matmul", 2, channels=channels, filters=filters, transposed=transposed)
    layer = replace(layer, bfloat16=_is_bfloat16(stored_weights(node), transposed=transposed))
    alpha, beta, term = given.get("alpha", 1), given.get("beta", 1), optional(node, 2)
    step = "" if alpha == 1 else f"x * {number(alpha)}"
    if term is None or beta == 0:
        return Described(layer, (0, 1), step)
    step = f"{step or 'x'} + {{2}}" + ("" if beta == 1 else f" * {number(beta)}")
    return Described(layer, (0, 1), step, (2,)) if is_float(term) else None


def _channels(node: ir.Node) -> int:
    size = (sizes(node.inputs[0]) or [])[1:2]
    return size[0] if size and isinstance(size[0], int) else 0


def _pool(node: ir.Node) -> Described | None:
    given, channels = attributes_of(node), _channels(node)
    kind: Kind = "max_pool" if node.op_type == "MaxPool" else "average_pool"
    ceil, counts = bool(given.get("ceil_mode")), bool(given.get("count_include_pad"))
    pool = Layer(kind, channels=channels, filters=channels, ceil_mode=ceil, counts_padding=counts)
    layer = _windowed(node, pool, list(given["kernel_shape"]))
    if not (layer and channels) or any(w.dilation > 1 for w in layer.windows):
        return None
    automatic = given.get("auto_pad", "NOTSET") != "NOTSET"
    return None if ceil and (counts or automatic) else Described(layer)


def _upsample(node: ir.Node) -> Described | None:
    given, scales, channels = attributes_of(node), constant(optional(node, 2)), _channels(node)
    modes = (
        given.get("coordinate_transformation_mode", "half_pixel"),
        given.get("nearest_mode", "round_prefer_floor"),
    )
    if given.get("mode", "nearest") != "nearest" or modes not in REPEATING or "axes" in given:
        return None
    factors = [] if scales is None else scales.tolist()
    whole = all(1 <= factor <= _LARGEST_STEP and factor == int(factor) for factor in factors)
    if not (channels and whole and factors[:2] == [1, 1] and 3 <= len(factors) <= 5):
        return None
    windows = tuple(Window(stride=int(factor)) for factor in factors[2:])
    return Described(Layer("upsample", 1, windows, channels, channels))


def _reduction(node: ir.Node) -> Described | None:
    shape = sizes(node.inputs[0]) or []
    spatial = list(range(2, len(shape)))
    axes = spatial if node.op_type.startswith("Global") else reduced_axes(node)
    if not axes or not 1 <= len(spatial) <= 3 or not node.attributes.get_int("keepdims", 1):
        return None
    if min(axes) < 2 or any(shape[axis] != 1 for axis in spatial if axis not in axes):
        return None
    return Described(Layer(_REDUCTIONS[node.op_type], 1, (Window(),) * len(spatial)))


def _on_last_axis(node: ir.Node) -> bool:
    count = rank(node.inputs[0])
    return count > 0 and node.attributes.get_int("axis", -1) in (-1, count - 1)


def _norm(node: ir.Node) -> Described | None:
    operands = tuple(place for place in (1, 2) if optional(node, place))
    if not _on_last_axis(node) or not all(is_float(node.inputs[place]) for place in operands):
        return None
    kind: Kind = "layer_norm" if node.op_type == "LayerNormalization" else "rms_norm"
    layer = Layer(kind, constant=node.attributes.get_float("epsilon", 1e-5))
    return Described(layer, (0,), "x * {1}" + " + {2}" * (2 in operands), operands)


def _softmax(node: ir.Node) -> Described | None:
    return Described(Layer("softmax")) if _on_last_axis(node) else None


def describe_transpose(node: ir.Node) -> Described | None:
    """Describe a Transpose that moves a range of axes to the end, and so changes the rows."""
    perm, shape = permutation(node), sizes(node.inputs[0]) or []
    if not (perm and is_float(node.inputs[0])) or shape[perm[-1]] == 1:
        return None
    moved = [axis for axis in perm if shape[axis] != 1]
    while moved and moved[0] == min(moved):
        del moved[0]
    if not moved or moved != sorted(moved, key=lambda axis: (axis < moved[0], axis)):
        return None
    first, split = min(moved), moved[0]
    rows, columns = (
        math.prod(n if isinstance(n, int) else _NARROW for n in side)
        for side in (shape[first:split], shape[split:])
    )
    # A formula after so few channels would run on a pixel at a time.
    image = rows in _INTERLEAVED and all(n.op_type == "Conv" for n in node.successors())
    if columns < _NARROW or (rows < _NARROW and not image):
        return None
    return Described(Layer("transpose", order=perm, first_axis=first, split_axis=split))


def _attention(node: ir.Node) -> Described | None:
    """The standard operator and the runtime's own, with at most an additive mask."""
    given, standard = attributes_of(node), not node.domain
    inputs = tuple(place for place, value in enumerate(node.inputs) if value is not None)
    if inputs not in ((0, 1, 2), (0, 1, 2, 3 if standard else 5)):
        return None
    if any(given.get(name) for name in ("is_causal", "softcap", "unidirectional")):
        return None
    if any(name.endswith("window_size") and size >= 0 for name, size in given.items()):
        return None
    q, k, v = (sizes(value) or [] for value in node.inputs[:3])
    if not all(is_float(node.inputs[place]) for place in inputs) or not len(q) == len(k) == len(v):
        return None
    heads = given.get("q_num_heads" if standard else "num_heads")
    heads, shared = (q[1], k[1]) if len(q) == 4 else (heads, given.get("kv_num_heads", heads))
    if len(q) not in (3, 3 + standard) or not (isinstance(heads, int) and isinstance(shared, int)):
        return None
    if min(heads, shared) < 1 or heads % shared:
        return None
    scale, features = given.get("scale"), q[-1]
    if not scale and isinstance(features, int) and features > 0:
        scale = 1 / math.sqrt(features / (heads if len(q) == 3 else 1))
    if not scale:
        return None
    layer = Layer("attention", len(inputs), heads=heads, shared_heads=shared, constant=scale)
    layer = replace(layer, zeroes_masked_rows=standard)
    return Described(layer, inputs)


_RECOGNIZERS: dict[tuple[str, str], Callable[[ir.Node], Described | None]] = {
    ("", "Conv"): _conv,
    ("", "ConvTranspose"): _conv_transpose,
    ("", "MatMul"): _matmul,
    ("", "Gemm"): _matmul,
    ("", "MaxPool"): _pool,
    ("", "AveragePool"): _pool,
    ("", "Resize"): _upsample,
    **{("", name): _reduction for name in _REDUCTIONS},
    ("", "LayerNormalization"): _norm,
    ("", "SimplifiedLayerNormalization"): _norm,
    ("", "RMSNormalization"): _norm,
    ("", "Softmax"): _softmax,
    ("", "Attention"): _attention,
    (RUNTIME_DOMAIN, "MultiHeadAttention"): _attention,
}
