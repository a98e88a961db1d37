"""The operators that `operators.py` times, at sizes that vision, speech and text models have."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MICROSOFT = "com.microsoft"
# Floating-point operations in a vectorized exp, log, erf or sine.
TRANSCENDENTAL = 24
MAP, TOKENS, SCORES = (1, 64, 56, 56), (1, 256, 768), (1, 12, 256, 256)

_rng = np.random.default_rng(0)


@dataclass(frozen=True)
class Fed:
    """An input that is given on each run. A plain array is a constant."""

    values: Array


Operand = Fed | Array | None


@dataclass(frozen=True)
class Case:
    """One node. `work` is its arithmetic for each element of its first output.

    One that `selects` reads no more of its inputs than it writes.
    """

    op_type: str
    note: str
    inputs: Sequence[Operand]
    attributes: dict[str, Any]
    work: float
    outputs: int
    selects: bool


def case(op_type: str, note: str, *inputs: Operand, work: float = 1, **attributes: Any) -> Case:
    outputs, selects = attributes.pop("outputs", 1), attributes.pop("selects", False)
    return Case(op_type, note, inputs, attributes, work, outputs, selects)


def weight(*shape: int) -> Array:
    return _rng.random(shape, np.float32) - np.float32(0.5)


def x(*shape: int) -> Fed:
    return Fed(weight(*shape))


def positive(*shape: int) -> Fed:
    return Fed(weight(*shape) + np.float32(1))


def indices(limit: int, *shape: int) -> Fed:
    return Fed(_rng.integers(0, limit, shape))


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def floats(values: float | Sequence[float]) -> Array:
    return np.array(values, np.float32)


def conv(note: str, shape: Sequence[int], filters: int, *taps: int, **attributes: Any) -> Case:
    depth = shape[1] // attributes.get("group", 1)
    dilations = attributes.get("dilations", [1] * len(taps))
    attributes.setdefault("pads", [n // 2 * d for n, d in zip(taps, dilations, strict=True)] * 2)
    inputs = x(*shape), weight(filters, depth, *taps), weight(filters)
    return case("Conv", note, *inputs, work=2 * depth * math.prod(taps), **attributes)


def deconv(note: str, shape: Sequence[int], filters: int, taps: int, step: int, group: int) -> Case:
    rank = len(shape) - 2
    kernel = weight(shape[1], filters // group, *[taps] * rank)
    moves: dict[str, Any] = {"strides": [step] * rank, "pads": [(taps - step) // 2] * 2 * rank}
    work = 2 * shape[1] // group * (taps / step) ** rank
    return case("ConvTranspose", note, x(*shape), kernel, work=work, group=group, **moves)


def convolutions() -> Iterator[Case]:
    yield conv("3x3, 64 filters", MAP, 64, 3, 3)
    yield conv("1x1, 256 filters", MAP, 256, 1, 1)
    yield conv("7x7 stem, stride 2", (1, 3, 224, 224), 64, 7, 7, strides=[2, 2])
    yield conv("16x16 patches", (1, 3, 224, 224), 384, 16, 16, strides=[16, 16], pads=[0] * 4)
    yield conv("3x3, dilation 6", (1, 128, 33, 33), 128, 3, 3, dilations=[6, 6])
    yield conv("3x3, 3 filters", (1, 64, 128, 128), 3, 3, 3)
    yield conv("3x3, 58 filters", (1, 58, 28, 28), 58, 3, 3)
    yield conv("3x3, 32 groups of 4", (1, 128, 56, 56), 128, 3, 3, group=32)
    yield conv("3x3, 32 groups of 8", (1, 256, 28, 28), 256, 3, 3, group=32)
    yield conv("3x3, 8 groups of 24", (1, 192, 28, 28), 192, 3, 3, group=8)
    yield conv("3x3 depthwise", (1, 144, 56, 56), 144, 3, 3, group=144)
    yield conv("3x3 depthwise", (1, 58, 28, 28), 58, 3, 3, group=58)
    yield conv("5x5 depthwise", (1, 122, 28, 28), 122, 5, 5, group=122)
    yield conv("7x7 depthwise", (1, 96, 56, 56), 96, 7, 7, group=96)
    yield conv("11x11 depthwise", (1, 3, 128, 128), 3, 11, 11, group=3)
    yield conv("3x3, 2 filters a channel", (1, 32, 56, 56), 64, 3, 3, group=32)
    yield conv("1-D, 7 taps", (1, 64, 2048), 64, 7)
    yield conv("1-D depthwise, 31 taps", (1, 256, 250), 256, 31, group=256)
    yield conv("1-D depthwise, 4 taps", (1, 1536, 128), 1536, 4, group=1536)
    yield conv("1-D depthwise, dilation 8", (1, 512, 800), 512, 3, group=512, dilations=[8])
    yield conv("1-D, 16 groups, 128 taps", (1, 768, 50), 768, 128, group=16)
    yield conv("3x3x3, 32 filters", (1, 32, 8, 28, 28), 32, 3, 3, 3)
    yield conv("1x3x3, 64 filters", (1, 64, 8, 28, 28), 64, 1, 3, 3)
    yield conv("3x1x1, 64 filters", (1, 64, 8, 28, 28), 64, 3, 1, 1)
    yield conv("3x3x3 depthwise", (1, 48, 8, 28, 28), 48, 3, 3, 3, group=48)
    yield deconv("2x2, stride 2", (1, 128, 32, 32), 64, 2, 2, 1)
    yield deconv("4x4, stride 2", (1, 64, 32, 32), 32, 4, 2, 1)
    yield deconv("4x4 depthwise, stride 2", (1, 64, 32, 32), 64, 4, 2, 64)
    yield deconv("1-D, 16 taps, stride 8", (1, 128, 256), 64, 16, 8, 1)
    yield deconv("1-D depthwise, 12 taps, stride 2", (1, 64, 2048), 64, 12, 2, 64)
    yield deconv("2x2x2, stride 2", (1, 64, 8, 16, 16), 32, 2, 2, 1)


def products() -> Iterator[Case]:
    yield case("MatMul", "weights [768, 768]", x(*TOKENS), weight(768, 768), work=1536)
    yield case("MatMul", "weights [768, 3072]", x(1, 768), weight(768, 3072), work=1536)
    yield case("MatMul", "weights [768, 1]", x(*TOKENS), weight(768, 1), work=1536)
    yield case("MatMul", "by [1, 12, 64, 256]", x(1, 12, 256, 64), x(1, 12, 64, 256), work=128)
    yield case("MatMul", "by [4096, 4, 4]", x(4096, 4, 4), x(4096, 4, 4), work=8)
    yield case("Gemm", "transB", x(64, 1024), weight(1000, 1024), work=2048, transB=1)
    for equation, a, b, depth in (
        ("bld,dhe->blhe", x(1, 64, 384), weight(384, 6, 64), 384),
        ("blhe,dhe->bld", x(1, 64, 6, 64), weight(384, 6, 64), 384),
        ("blhe,bmhe->bhlm", x(1, 256, 6, 64), x(1, 256, 6, 64), 64),
        ("bqc,bchw->bqhw", x(1, 100, 256), x(1, 256, 32, 32), 256),
        ("bhwc,hkc->bhwk", x(48, 14, 14, 64), weight(14, 14, 64), 64),
        ("i,j->ij", x(2048), weight(64), 0.5),
    ):
        yield case("Einsum", equation, a, b, work=2 * depth, equation=equation)
    for name, gates in (("LSTM", 4), ("GRU", 3)):
        cells = x(64, 1, 256), weight(1, gates * 256, 256) / 8, weight(1, gates * 256, 256) / 8
        yield case(name, "256 units", *cells, work=1024 * gates, hidden_size=256)
    for size, hop in ((400, 160), (512, 128), (2048, 512)):
        frames = x(1, 16000, 1), np.array(hop), floats(np.hanning(size).tolist()), np.array(size)
        yield case("STFT", f"frames of {size}", *frames, work=2.5 * math.log2(size))
    for size in (400, 512):
        work = 2.5 * math.log2(size)
        yield case("DFT", "one-sided", x(50, size, 1), work=work, axis=1, onesided=1)
        yield case("DFT", "inverse", x(50, size, 2), work=work, axis=1, inverse=1)


def normalizations() -> Iterator[Case]:
    shape: Sequence[int]
    for name in ("Softmax", "LogSoftmax"):
        for shape, axis in ((SCORES, 3), ((1, 21, 128, 128), 1), ((1, 16, 4, 8400), 1)):
            yield case(name, f"axis {axis}", x(*shape), work=TRANSCENDENTAL, axis=axis)
        yield case(name, "axis 2", x(1, 16384, 2), work=TRANSCENDENTAL, axis=2)
    for size in (768, 32):
        affine = x(1, 196608 // size, size), weight(size), weight(size)
        yield case("LayerNormalization", "", *affine, work=8)
    yield case("SimplifiedLayerNormalization", "", x(*TOKENS), weight(768), work=4)
    skip = x(*TOKENS), x(*TOKENS), weight(768)
    yield case("SkipLayerNormalization", "", *skip, weight(768), work=9, domain=MICROSOFT)
    yield case("SkipSimplifiedLayerNormalization", "", *skip, work=5, domain=MICROSOFT)
    yield case("InstanceNormalization", "", x(*MAP), weight(64), weight(64), work=8)
    yield case("InstanceNormalization", "", x(1, 32, 10240), weight(32), weight(32), work=8)
    yield case("GroupNormalization", "", x(*MAP), weight(64), weight(64), work=8, num_groups=8)
    for shape in (MAP, (2048, 64)):
        statistics = weight(64), weight(64), weight(64), weight(64) + 1
        yield case("BatchNormalization", "", x(*shape), *statistics, work=2)
    yield case("LpNormalization", "axis 1", x(*MAP), work=3, axis=1)
    yield case("LpNormalization", "axis 2", x(*TOKENS), work=3, axis=2)
    yield case("LRN", "size 5", x(*MAP), work=2 * TRANSCENDENTAL, size=5)


def reductions() -> Iterator[Case]:
    shape: Sequence[int]
    places = ((TOKENS, (2,)), (TOKENS, (1,)), (MAP, (1,)), (MAP, (2, 3)), ((1, 65536, 3), (2,)))
    for name in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"):
        for shape, axes in places:
            yield case(name, f"axes {list(axes)}", x(*shape), ints(*axes))
    for name in ("ReduceSumSquare", "ReduceL1", "ReduceProd", "ReduceLogSumExp"):
        for shape, axes in places[::2]:
            work = shape[axes[0]] * (TRANSCENDENTAL if name == "ReduceLogSumExp" else 1)
            yield case(name, f"axes {list(axes)}", positive(*shape), ints(*axes), work=work)
    yield case("ReduceMean", "axes [1, 3]", x(1, 64, 64, 64), ints(1, 3))
    yield case("ArgMax", "axis 1", x(1, 21, 128, 128), axis=1)
    yield case("ArgMax", "axis 2", x(1, 40, 6625), axis=2)
    for k, size in ((1, 50000), (50, 50000), (300, 8400)):
        yield case("TopK", f"k = {k}", x(1, size), ints(k), outputs=2)
    yield case("TopK", "k = 2", x(4096, 8), ints(2), outputs=2)
    for shape, axis in (((1, 24000, 9), 1), ((256, 256), 1), (MAP, 2), (MAP, 3)):
        yield case("CumSum", f"axis {axis}", x(*shape), np.array(axis))


def pools() -> Iterator[Case]:
    for name in ("MaxPool", "AveragePool"):
        for shape, taps, step in (
            (MAP, 3, 2),
            (MAP, 2, 2),
            (MAP, 3, 1),
            ((1, 256, 20, 20), 5, 1),
            ((1, 256, 20, 20), 13, 1),
            ((1, 1, 240, 320), 9, 1),
            ((1, 24, 112, 112), 3, 2),
            ((1, 128, 2048), 3, 2),
            ((1, 64, 336), 25, 1),
            ((1, 32, 8, 28, 28), 2, 2),
        ):
            rank = len(shape) - 2
            moves: dict[str, Any] = {"strides": [step] * rank, "pads": [(taps - 1) // 2] * 2 * rank}
            note, window = f"window {taps}, stride {step}", [taps] * rank
            yield case(name, note, x(*shape), work=2 * taps * rank, kernel_shape=window, **moves)
    yield case("LpPool", "window 2", x(*MAP), kernel_shape=[2, 2], strides=[2, 2])
    for name in ("GlobalAveragePool", "GlobalMaxPool"):
        yield case(name, "", x(*MAP))
        yield case(name, "", x(1, 2048, 7, 7))


def resizes() -> Iterator[Case]:
    for mode, coordinates, shape, scales in (
        ("nearest", "asymmetric", MAP, (1, 1, 2, 2)),
        ("nearest", "asymmetric", (1, 24, 40, 40), (1, 1, 4, 4)),
        ("nearest", "asymmetric", (1, 128, 512), (1, 1, 2)),
        ("nearest", "asymmetric", (1, 16, 8, 28, 28), (1, 1, 2, 2, 2)),
        ("linear", "half_pixel", MAP, (1, 1, 2, 2)),
        ("linear", "align_corners", MAP, (1, 1, 2, 2)),
        ("linear", "half_pixel", (1, 21, 32, 32), (1, 1, 8, 8)),
        ("linear", "half_pixel", (1, 3, 480, 640), (1, 1, 0.5, 0.5)),
        ("linear", "half_pixel", (1, 56, 56, 64), (1, 2, 2, 1)),
        ("linear", "half_pixel", (1, 16, 8, 28, 28), (1, 1, 2, 2, 2)),
        ("cubic", "half_pixel", (1, 3, 128, 128), (1, 1, 2, 2)),
    ):
        how: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": coordinates}
        how |= {"nearest_mode": "floor"} if mode == "nearest" else {}
        note = f"{mode}, {coordinates}, by {scales[2]}"
        yield case("Resize", note, x(*shape), None, floats(scales), work=8, **how)
    yield case("GridSample", "", x(*MAP), x(1, 56, 56, 2), work=8)


def elementwise() -> Iterator[Case]:
    for name in ("Relu", "LeakyRelu", "HardSigmoid", "HardSwish", "Abs", "Floor", "Round", "Sign"):
        yield case(name, "", x(*MAP))
    for name in ("Sigmoid", "Tanh", "Erf", "Exp", "Sin", "Elu", "Selu", "Celu", "Softplus", "Mish"):
        yield case(name, "", x(*MAP), work=TRANSCENDENTAL)
    for name in ("Log", "Sqrt", "Reciprocal", "Atan", "Softsign"):
        yield case(name, "", positive(*MAP), work=TRANSCENDENTAL)
    for name in ("Gelu", "FastGelu", "QuickGelu"):
        yield case(name, "", x(*TOKENS), work=TRANSCENDENTAL, domain=MICROSOFT)
    yield case("BiasGelu", "", x(*TOKENS), weight(768), work=TRANSCENDENTAL, domain=MICROSOFT)
    yield case("Clip", "", x(*MAP), floats(0), floats(6))
    for power in (2, 3, 4, 0.5, -0.5, -1, 1.5, 0.3):
        yield case("Pow", f"exponent {power}", positive(*MAP), floats(power), work=TRANSCENDENTAL)
    yield case("PRelu", "a slope for each channel", x(*MAP), weight(64, 1, 1))
    yield case("PRelu", "one slope", x(*MAP), weight(1))
    yield case("PRelu", "channels last", x(1, 56, 56, 64), weight(64))
    for name in ("Add", "Div", "Max"):
        yield case(name, "equal shapes", x(*MAP), positive(*MAP))
    yield case("Mul", "by [64, 1, 1]", x(*MAP), weight(64, 1, 1))
    yield case("Mul", "by [3]", x(1, 224, 224, 3), weight(3))
    yield case("Add", "by [16]", x(1, 112, 112, 16), weight(16))
    yield case("Mul", "by [1, 25200, 1]", x(1, 25200, 4), x(1, 25200, 1))
    yield case("Sub", "by [1, 512, 3]", x(128, 1, 3), x(1, 512, 3))
    mask = Fed(np.tril(np.ones((1, 1, 256, 256), bool)))
    yield case("Where", "a causal mask", mask, x(*SCORES), floats(-1e9))
    yield case("Where", "a random mask", Fed(weight(*MAP) > 0), x(*MAP), x(*MAP))
    yield case("Greater", "", x(*MAP), floats(0))
    yield case("Cast", "uint8 to float", Fed(np.ones((1, 224, 224, 3), np.uint8)), to=1)


def moves() -> Iterator[Case]:
    for shape, order in (
        (MAP, (0, 2, 3, 1)),
        ((1, 224, 224, 3), (0, 3, 1, 2)),
        (TOKENS, (0, 2, 1)),
        ((1, 256, 12, 64), (0, 2, 1, 3)),
        ((1, 256, 12, 64), (0, 2, 3, 1)),
        ((1, 256, 3, 12, 64), (2, 0, 3, 1, 4)),
        ((1, 8, 7, 8, 7, 96), (0, 1, 3, 2, 4, 5)),
        ((1, 16, 2, 2, 56, 56), (0, 1, 4, 2, 5, 3)),
        ((1, 16, 56, 2, 56, 2), (0, 1, 3, 5, 2, 4)),
        ((1, 3, 14, 16, 14, 16), (0, 2, 4, 3, 5, 1)),
        ((1, 3, 85, 40, 40), (0, 1, 3, 4, 2)),
        (MAP, (0, 3, 2, 1)),
    ):
        yield case("Transpose", f"to {list(order)}", x(*shape), perm=order)
    for mode in ("DCR", "CRD"):
        yield case("DepthToSpace", f"{mode}, block 2", x(*MAP), blocksize=2, mode=mode)
    yield case("DepthToSpace", "CRD, block 4", x(1, 48, 64, 64), blocksize=4, mode="CRD")
    yield case("SpaceToDepth", "block 2", x(*MAP), blocksize=2)
    for mode in ("constant", "reflect", "edge"):
        yield case("Pad", mode, x(*MAP), ints(0, 0, 1, 1, 0, 0, 1, 1), mode=mode)
    yield case("Pad", "last axis", x(1, 224, 224, 3), ints(0, 0, 0, 0, 0, 0, 0, 1))
    yield case("Concat", "axis 1", x(*MAP), x(*MAP), axis=1)
    yield case("Concat", "axis 3", x(1, 256, 384, 1), x(1, 256, 384, 1), axis=3)
    yield case("Split", "axis 2", x(*TOKENS), outputs=3, axis=2, num_outputs=3)
    yield case("Split", "axis 2", x(1, 25200, 4), outputs=4, axis=2, num_outputs=4)
    for note, end, step in (("half", 384, 1), ("every other", 768, 2)):
        cut = ints(0), ints(end), ints(2), ints(step)
        yield case("Slice", f"{note} of the last axis", x(*TOKENS), *cut, selects=True)
    yield case("Tile", "by [1, 4, 1]", x(*TOKENS), ints(1, 4, 1))
    yield case("Tile", "by [1, 1, 2]", x(256, 384, 1), ints(1, 1, 2))
    yield case("Expand", "4 along axis 2", x(1, 3, 1, 256, 64), ints(1, 3, 4, 256, 64))
    yield case("Expand", "2 along axis 2", x(256, 384, 1), ints(256, 384, 2))
    yield case("Trilu", "", x(*SCORES))
    yield case("Gather", "256 rows", weight(8000, 768), indices(8000, 1, 256), selects=True)
    yield case("Gather", "axis 2", x(*TOKENS), indices(768, 384), axis=2, selects=True)
    yield case("Gather", "one of axis 2", x(1, 65536, 2), np.array(0), axis=2)
    yield case("GatherElements", "axis 2", x(*TOKENS), indices(768, *TOKENS), axis=2)
    yield case("GatherND", "rows", x(4096, 64), indices(4096, 4096, 1))
    yield case("ScatterND", "rows", x(4096, 64), indices(4096, 1024, 1), x(1024, 64))
    grid = np.stack(np.meshgrid(*map(np.arange, (1, 8400, 2)), indexing="ij"), -1)
    yield case("ScatterND", "into a slice", x(1, 8400, 16), grid, x(1, 8400, 2))
    edges = x(1024, 64), indices(1024, 4096, 64), x(4096, 64)
    yield case("ScatterElements", "add", *edges, reduction="add")
    yield case("OneHot", "depth 256", indices(256, 1, 1024), np.array(256), floats([0, 1]))


def attention() -> Iterator[Case]:
    heads: dict[str, Any] = {"domain": MICROSOFT, "num_heads": 12}
    yield case("MultiHeadAttention", "", x(*TOKENS), x(*TOKENS), x(*TOKENS), work=1024, **heads)
    packed = x(*TOKENS), weight(768, 2304) / 8, weight(2304)
    yield case("Attention", "", *packed, work=4608 + 1024, **heads)
    turns = x(*TOKENS), Fed(np.arange(256)[None]), weight(256, 32), weight(256, 32)
    yield case("RotaryEmbedding", "", *turns, work=3, **heads)
    codes = _rng.integers(0, 256, (1024, 32, 16), np.uint8), weight(1024 * 32)
    sizes: dict[str, Any] = {"K": 1024, "N": 1024, "bits": 4, "block_size": 32, "domain": MICROSOFT}
    for rows in (1, 64):
        yield case("MatMulNBits", "4 bits", x(1, rows, 1024), *codes, work=2048, **sizes)


def cases() -> Iterator[Case]:
    for family in (
        *(convolutions, products, attention, normalizations),
        *(reductions, pools, resizes, elementwise, moves),
    ):
        yield from family()
