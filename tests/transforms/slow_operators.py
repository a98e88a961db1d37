"""Models with the operators that `transforms/operators` rewrites, and near misses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import numpy as np

from autotune.transforms.graph.nodes import RUNTIME_DOMAIN
from tests.nets import Net, Shape, tensor

# The sizes of the free axes: ordinary, odd, least, and an empty batch.
SIZES = ({"n": 2, "m": 12}, {"n": 1, "m": 7}, {"n": 3, "m": 1}, {"n": 0, "m": 5})
IMAGE = ("n", 16, "m", 24)


@dataclass
class Example:
    """The nodes that `make` adds to the input x. Each of `others` is another input."""

    shape: Shape
    make: Callable[[Net], str]
    sizes: Sequence[dict[str, int]] = SIZES
    others: dict[str, Shape] = field(default_factory=dict)
    opset: int = 18

    def built(self):
        net, shapes = Net(), {"x": self.shape} | self.others
        result = tensor(net.op("Identity", self.make(net), out="y"), None)
        model = net.model(
            [tensor(*each) for each in shapes.items()], [result], self.opset, [RUNTIME_DOMAIN]
        )
        feeds = [
            {name: net.normal(*(free.get(n, n) for n in shape)) for name, shape in shapes.items()}
            for free in self.sizes
        ]
        return model, feeds


def single(op_type, shape, *constants, sizes=SIZES, opset=18, **attributes) -> Example:
    """One node. A tuple is a constant of int64, and None an input that is left out."""

    def make(net):
        given = [
            ""
            if c is None
            else net.const(c, np.int64 if isinstance(c, tuple | int) else np.float32)
            for c in constants
        ]
        y = net.op(op_type, "x", *given, **attributes)
        return net.op("Cast", y, to=1) if op_type.startswith("Arg") else y

    return Example(shape, make, sizes, opset=opset)


def weight(*shape):
    return Net().normal(*shape, scale=0.3)


def einsums() -> Iterator[Example]:
    for equation, shape, other in (
        ("bld,dhe->blhe", ("n", "m", 8), (8, 2, 3)),
        ("blhe,dhe->bld", ("n", "m", 2, 3), (8, 2, 3)),
        ("bld,hde->ehbl", ("n", "m", 8), (2, 8, 3)),
        ("...d,d", ("n", "m", 8), (8,)),
        ("bhwc,hkc->bhwk", ("n", 3, "m", 4), (3, 5, 4)),
        ("bd,de->be", ("n", 4), (1, 5)),
        ("bd,de->be", ("n", 1), (4, 5)),
    ):
        yield single("Einsum", shape, weight(*other), sizes=SIZES[:3], equation=equation)
    for equation, shape, other in (
        ("blhe,bmhe->bhlm", ("n", "m", 2, 4), ("n", 5, 2, 4)),
        ("bhlm,bmhe->blhe", ("n", 2, 3, "m"), (1, "k", 2, 4)),
        ("bqc,bchw->bqhw", ("n", 3, 4), ("n", 4, "m", "k")),
        ("bij,bij->b", ("n", "m", 3), ("n", "k", 3)),
        ("i,i->", ("m",), ("k",)),
    ):
        # A summed axis of size 1 is broadcast, on either side.
        sizes = [{"n": 2, "m": m, "k": k} for m, k in ((4, 4), (1, 4), (4, 1))]
        yield Example(
            shape,
            lambda net, e=equation: net.op("Einsum", "x", "z", equation=e),
            sizes,
            {"z": other},
        )


def skip_norm(net, op_type, weights, read):
    """The fused node, of which the result is read, or another output, or it and the sum."""
    given = [net.const(net.normal(24)) for _ in range(weights)]
    y = net.op(op_type, "x", net.op("Tanh", "x"), *given, domain=RUNTIME_DOMAIN, epsilon=0.1)
    net.nodes[-1].output.extend(["mean", "spread", "total"])
    return net.op("Add", y, "total") if read == "both" else read or y


def skip_norms() -> Iterator[Example]:
    for name, most in (("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)):
        for weights, read in product(range(1, most + 1), ("", "both")):
            make = partial(skip_norm, op_type=name, weights=weights, read=read)
            yield Example(("n", "m", 24), make, SIZES[:3])


def fouriers() -> Iterator[Example]:
    lengths = [{"n": n, "m": m} for n, m in ((2, 1300), (1, 1001), (1, 512))]
    for points, step, onesided in ((400, 160, 1), (64, 17, 0), (512, 128, 1), (257, 300, 1)):
        window = np.hanning(points) if onesided else None
        yield single("STFT", ("n", "m", 1), step, window, points, sizes=lengths, onesided=onesided)
    for points, parts in product((30, 320), (1, 2)):
        yield single("DFT", ("n", points, parts), sizes=SIZES[:2], inverse=parts - 1)
        yield single("DFT", ("n", points, "m", parts), sizes=SIZES[:2], axis=1, onesided=2 - parts)
    yield single("DFT", ("n", 20, 1), 32, sizes=SIZES[:2])
    yield single("DFT", ("n", 6, 10, 2), sizes=SIZES[:2], opset=20)
    yield single("DFT", ("n", 6, 10, 2), None, -3, sizes=SIZES[:2], opset=20)


def planars() -> Iterator[Example]:
    volume, sizes = ("n", 16, "m", 6, 5), (*SIZES[:2], SIZES[3])
    for taps, attributes in (
        ((3, 3, 3), {"pads": [1] * 6}),
        ((3, 2, 3), {"pads": [2, 0, 1, 0, 1, 1], "strides": [2, 1, 2], "dilations": [2, 1, 1]}),
        ((1, 3, 3), {"strides": [2, 1, 1]}),
        ((1, 3, 3), {}),
        ((3, 1, 1), {"pads": [1, 0, 0, 1, 0, 0], "strides": [2, 1, 1]}),
    ):
        yield single("Conv", volume, weight(20, 16, *taps), weight(20), sizes=sizes, **attributes)
    yield single("Conv", volume, weight(16, 1, 3, 3, 3), group=16, pads=[1] * 6)
    yield single("Conv", IMAGE, weight(48, 1, 3, 3), weight(48), group=16, pads=[1] * 4)
    for shape, taps, attributes in (
        (IMAGE, (4, 4), {"strides": [2, 2], "pads": [1] * 4}),
        (IMAGE, (6, 2), {"strides": [3, 1], "pads": [0, 1, 4, 0], "output_padding": [2, 0]}),
        (("n", 32, "m"), (12,), {"strides": [2], "pads": [5, 5]}),
    ):
        weights = weight(shape[1], 1, *taps), weight(shape[1])
        yield single("ConvTranspose", shape, *weights, sizes=sizes, group=shape[1], **attributes)


def conv(net, x, channels, filters, taps=1, group=1):
    kernel = net.normal(filters, channels // group, taps, taps, scale=0.2)
    weights = net.const(kernel), net.const(net.normal(filters))
    return net.op("Conv", x, *weights, group=group, pads=[taps // 2] * 4)


def pruned_block(net):
    """An inverted residual block with squeeze and excitation."""
    x = net.op("Relu", conv(net, "x", 3, 27, 3))
    inner = net.op("HardSwish", conv(net, x, 27, 43))
    statistics = (net.const(net.rng.uniform(0.5, 1, 43)) for _ in range(4))
    inner = net.op("BatchNormalization", conv(net, inner, 43, 43, 3, 43), *statistics)
    gate = conv(net, conv(net, net.op("GlobalAveragePool", inner), 43, 5), 5, 43)
    inner = net.op("Mul", inner, net.op("Sigmoid", gate))
    return conv(net, net.op("Add", x, conv(net, inner, 43, 27)), 27, 19)


def pruned_branches(net):
    """Branches that are joined, divided by, resized, and read by what needs the real channels."""
    a, b = conv(net, conv(net, "x", 3, 18), 18, 18, 3, 18), net.op("Exp", conv(net, "x", 3, 21))
    b = net.op("Div", net.const(net.normal(21, 1, 1)), b)
    both = net.op("Concat", a, "x", b, axis=1)
    both = net.op("Add", both, net.op("Softmax", both, axis=1))
    both = net.op("Pad", both, net.ints(0, 0, 1, 1, 0, 0, 1, 1))
    both = net.op("Resize", both, "", net.const([1, 1, 2, 2]))
    both = net.op("Mul", both, net.op("ReduceMean", both, net.ints(1)))
    both = net.op("Sub", both, net.op("ReduceMean", both, net.ints(2, 3)))
    return conv(net, net.op("MaxPool", both, kernel_shape=[2, 2]), 42, 8)


def odd_channels() -> Iterator[Example]:
    yield from (Example(("n", 3, "m", 9), f, SIZES[:3]) for f in (pruned_block, pruned_branches))
    yield Example(("n", 58, "m", 9), lambda net: conv(net, "x", 58, 58, 3, 58))
    yield Example(("n", 30, "m", 9), lambda net: conv(net, "x", 30, 30, 3))


def pools() -> Iterator[Example]:
    for op_type, extra in (
        ("MaxPool", {}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
    ):
        yield single(op_type, ("n", 32, "m"), kernel_shape=[3], strides=[2], pads=[1, 2], **extra)
        yield single(op_type, IMAGE, kernel_shape=[9, 7], pads=[4, 1, 4, 3], **extra)
    yield single("LpPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], pads=[1, 0, 0, 1])


def resized_like(net, mode):
    """The sizes are computed, as exporters write them."""
    front = net.op("Slice", net.op("Shape", "x"), net.ints(0), net.ints(2))
    return net.op(
        "Resize", "x", "", "", net.op("Concat", front, net.ints(17, 30), axis=0), mode=mode
    )


def resizes() -> Iterator[Example]:
    def resize(shape, scales, mode, sizes=SIZES[:3], **attributes):
        target = (None, None, scales) if isinstance(scales, tuple) else (None, scales)
        return single("Resize", shape, *target, sizes=sizes, mode=mode, **attributes)

    floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    yield resize(IMAGE, [1, 1, 3, 4], "nearest", SIZES, **floor)
    yield resize(("n", 32, "m"), [1, 1, 3], "nearest")
    yield resize((1, 4, 5, 6, 7), (1, 4, 10, 12, 14), "nearest")
    for mapping in ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"):
        how = {"coordinate_transformation_mode": mapping}
        yield resize(IMAGE, [1, 1, 1.5, 0.7], "linear", **how)
        yield resize(("n", 3, "m", 9), [1, 1, 4, 5.5], "linear", **how)
        yield resize(("n", 3, "m", 9), [1, 1, 1.1, 2.5], "cubic", **how)
    yield resize((2, 3, 8, 9), (2, 3, 37, 20), "linear")
    yield resize(("n", 32, "m"), [1, 1, 2.5], "linear")
    yield resize(("n", 2, "m", 6, 5), [1, 1, 2, 1.5, 2], "linear")
    yield resize(("n", 8, "m", 24), [1, 1, 0.5, 0.4], "linear", SIZES[:2], antialias=1)
    yield resize(IMAGE, [1, 1, 2, 2], "cubic", exclude_outside=1, cubic_coeff_a=-0.5)
    yield from (
        Example(IMAGE, lambda net, mode=mode: resized_like(net, mode), SIZES[:3])
        for mode in ("linear", "cubic")
    )


def activations() -> Iterator[Example]:
    yield from (single("PRelu", IMAGE, weight(*shape)) for shape in ((1,), (16, 1, 1), (24,)))
    yield from (single(op_type, IMAGE) for op_type in ("Elu", "Selu", "Softplus", "Mish"))
    yield from (single(op_type, IMAGE, alpha=0.4) for op_type in ("Elu", "Selu", "Celu"))
    yield Example(IMAGE, lambda net: net.op("Tanh", net.op("Softplus", "x")))
    for beta in (0.75, 0.6):
        yield single("LRN", IMAGE, sizes=SIZES[:3], size=5, alpha=0.5, beta=beta, bias=2.0)
    for exponent in (4, 7, -1, -2, 0.5, -0.5, 1.5, 0.25, -2.75):
        yield Example(
            IMAGE, lambda net, e=exponent: net.op("Pow", net.op("Exp", "x"), net.const(e))
        )


def softmaxes() -> Iterator[Example]:
    for op_type in ("Softmax", "LogSoftmax"):
        yield single(op_type, IMAGE, axis=1)
        yield single(op_type, ("n", "m", 6, 8), axis=-3)
        yield single(op_type, ("n", "m", 24, 3))


def reductions() -> Iterator[Example]:
    empty = (*SIZES[:3], {"n": 1, "m": 0})
    for keepdims, name in enumerate(("Sum", "Mean", "L1", "L2", "SumSquare", "LogSumExp")):
        for axes in ((1,), (1, 2)) + ((-1,),) * (keepdims > 1):
            sizes = SIZES[:3] if name == "LogSumExp" else empty
            yield single(f"Reduce{name}", IMAGE, axes, sizes=sizes, keepdims=keepdims % 2)
    for op_type, channels in product(("ReduceMax", "ReduceMin"), (3, 16, 21)):
        yield single(op_type, ("n", channels, "m", 40), (1,), keepdims=channels % 2)
    yield from (single(f"Reduce{name}", ("n", 16, "m", 3), (3,)) for name in ("Mean", "L2"))
    for p, axis in product((1, 2), (1, -1)):
        yield single("LpNormalization", IMAGE, sizes=SIZES[:3], p=p, axis=axis)


def transposes() -> Iterator[Example]:
    yield single("Transpose", IMAGE, perm=[0, 3, 2, 1])
    yield single("Transpose", ("n", 4, 2, 2, "m", 9), perm=[0, 1, 4, 2, 5, 3])
    yield single("Transpose", ("n", 3, "m", 4, 5, 4), perm=[0, 2, 4, 3, 5, 1])
    yield single("Transpose", ("n", 16, 1, "m", 24))
    for mode, block in product(("DCR", "CRD"), (2, 3)):
        yield single("DepthToSpace", ("n", 36, "m", 5), blocksize=block, mode=mode)
    yield from (single("CumSum", IMAGE, -1, exclusive=n, reverse=n) for n in (0, 1))
    yield single("Gather", IMAGE, (5, -1, 0, 3, 3, 7, 9, 2), axis=3)
    yield single("Gather", ("n", 16, "m", 2), 1, axis=-1)
    yield single("ArgMax", IMAGE, sizes=SIZES[:3], axis=1, keepdims=0)
    yield single("ArgMin", IMAGE, sizes=SIZES[:3], axis=1, select_last_index=1)


def broadcasts() -> Iterator[Example]:
    yield single("Sub", ("n", "m", 20, 3), weight(3))
    yield Example(("n", "m", 20, 3), lambda net: net.op("Div", net.const(weight(1, 3)), "x"))
    peak = lambda net: net.op("ReduceMax", "x", net.ints(3))  # noqa: E731
    yield Example(("n", 16, "m", 4), lambda net: net.op("Mul", "x", peak(net)))
    yield single("Expand", ("n", 16, "m", 1), (1, 3))
    yield single("Mul", ("n", 20, "m", 3), weight(3))
    yield Example(("n", "m", 1, 3), lambda net: net.op("Sub", "x", "z"), others={"z": (1, 40, 3)})
    yield Example(
        ("n", "m", 3, 4),
        lambda net: net.op("MatMul", "x", net.op("Transpose", "x", perm=[0, 1, 3, 2])),
        SIZES[:3],
    )
    yield single("Tile", (2, 64, 32, 1), (1, 1, 1, 2))


MATCHES: dict[str, Callable[[], Iterator[Example]]] = {
    "einsum_matmul": einsums,
    "split_skip_norms": skip_norms,
    "fourier_matmul": fouriers,
    "planar_convs": planars,
    "merge_groups": lambda: (
        single(
            "Conv",
            ("n", 32, "m", 8),
            weight(filters, width, 3, 1),
            group=32 // width,
            sizes=SIZES[:2],
        )
        for filters, width in ((32, 4), (32, 8), (64, 8))
    ),
    "pad_channels": odd_channels,
    "fast_pools": pools,
    "fast_resizes": resizes,
    "fast_activations": activations,
    "fast_softmax": softmaxes,
    "fast_reductions": reductions,
    "fast_transposes": transposes,
    "fast_broadcasts": broadcasts,
}
NEAR_MISSES: dict[str, list[Example]] = {
    "einsum_matmul": [
        single("Einsum", (4, 4), weight(4, 3), equation="ii,ij->j"),
        single("Einsum", (5, 4), weight(4, 3), equation="ki,ij->j"),
    ],
    "split_skip_norms": [
        Example((2, 3, 24), lambda net: skip_norm(net, "SkipLayerNormalization", 1, "mean"))
    ],
    "fourier_matmul": [
        single("DFT", ("n", "m", 1), sizes=SIZES[:2]),
        single("DFT", ("n", 20, 1), 16, sizes=SIZES[:2]),
    ],
    "planar_convs": [
        single("Conv", ("n", 16, "m", 6, 5), weight(16, 16, 3, 3, 3), auto_pad="SAME_UPPER"),
        single("ConvTranspose", IMAGE, weight(16, 1, 3, 3), group=16, strides=[2, 2]),
    ],
    "merge_groups": [single("Conv", ("n", 24, "m", 8), weight(24, 4, 1, 1), group=6)],
    "pad_channels": [
        Example(IMAGE, lambda net: conv(net, conv(net, "x", 16, 17, 3), 17, 16, 3)),
        Example(IMAGE, lambda net: conv(net, conv(net, "x", 16, 24), 24, 21)),
        Example(("n", 18, "m", 9), lambda net: conv(net, "x", 18, 18, 1, 2)),
    ],
    "fast_pools": [
        single("MaxPool", ("n", 32, "m"), kernel_shape=[2], sizes=SIZES[:2]),
        single("MaxPool", ("n", 32, "m"), kernel_shape=[1], strides=[2], ceil_mode=1),
        single("LpPool", IMAGE, kernel_shape=[1, 2], p=3),
    ],
    "fast_resizes": [
        single("Resize", IMAGE, None, [1, 1, 3, 3], nearest_mode="ceil"),
        single("Resize", IMAGE, None, [1, 1, 1.5, 3]),
        single("Resize", IMAGE, None, [1, 2, 2, 1], mode="linear", sizes=SIZES[:2]),
    ],
    "fast_activations": [
        single("Pow", IMAGE, 2.0),
        Example(IMAGE, lambda net: net.op("Pow", net.op("Exp", "x"), net.const(0.3))),
        single("Pow", IMAGE, [4.0] * 24),
        single("Softplus", (4, 8)),
    ],
    "fast_softmax": [single("Softmax", IMAGE), single("Softmax", (2, 3, 4, 5), axis=1)],
    "fast_reductions": [single("ReduceSum", IMAGE, (1, 3)), single("ReduceSum", IMAGE, (3,))],
    "fast_transposes": [single("Transpose", IMAGE, perm=[0, 2, 3, 1]), single("CumSum", IMAGE, 1)],
    "fast_broadcasts": [
        single("Expand", ("n", 16, "m", 1), (2, 1, 1, 1, 3)),
        single("MatMul", ("n", "m", 4, 4), weight(4, 4)),
    ],
}
