"""The upgrade of an old opset computes what the runtime's old kernels do, or is refused."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, product
from typing import Any

import numpy as np
import onnx
import pytest

from autotune.transforms.graph.normalize import NormalizeError
from tests.nets import FLOAT, INT64, Net, tensor
from tests.transforms.graph_checks import normalized, operators, run, serialized

F, I = np.float32, np.int64  # noqa: E741
SIZES = ((2, 4, 7, 10), (1, 4, 12, 5))


@dataclass(frozen=True)
class Old:
    """One operator on "x" and on constants, in some old opsets."""

    op_type: str
    opsets: tuple[int, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    constants: tuple[Any, ...] = ()
    outputs: tuple[int, ...] = (FLOAT,)
    dtype: Any = F
    sizes: tuple[tuple[int, ...], ...] = SIZES

    def model(self, opset: int, form: str) -> onnx.ModelProto:
        net = Net()
        rest = ["" if c is None else net.const(c, c.dtype) for c in self.constants]
        names = [f"y{i}" for i in range(len(self.outputs))]
        net.op(self.op_type, "x", *rest, out=names[0], **self.attributes)
        net.nodes[-1].output.extend(names[1:])
        outputs = [tensor(name, None, kind) for name, kind in zip(names, self.outputs, strict=True)]
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        shape = None if form == "no rank" else [f"n{i}" for i in range(len(self.sizes[0]))]
        inputs = [tensor("x", shape, kind)]
        if form == "fed":
            # An input with a default is no constant.
            inputs += [tensor(w.name, w.dims, w.data_type) for w in net.weights]
        if form != "branch":
            return net.model(inputs, outputs, opset)
        outer, branch = Net("outer_"), net.graph([], outputs)
        outer.op("If", outer.const(True, bool), then_branch=branch, else_branch=branch)
        outer.nodes[-1].output[:] = [f"outer_{name}" for name in names]
        ends = [tensor(f"outer_{n}", None, t) for n, t in zip(names, self.outputs, strict=True)]
        return outer.model(inputs, ends, opset)

    def feeds(self) -> list[dict[str, Any]]:
        feeds = [(Net().normal(*shape) * 3).astype(self.dtype) for shape in self.sizes]
        if self.op_type == "Clip":
            feeds[0].flat[:3] = np.inf, -np.inf, np.nan
        return [{"x": x} for x in feeds]


def resampling() -> Iterator[Old]:
    growing, shrinking = [(2, 2), (1.5, 2.7)], [(0.5, 0.5), (0.4, 0.7), (0.3, 1), (0.7, 1.6)]
    for mode, pair in product(("nearest", "linear"), growing + shrinking):
        scales = F([1, 1, *pair])
        yield Old("Resize", (10,), {"mode": mode}, (scales,))
        if pair in growing:
            yield Old("Upsample", (7, 8), {"mode": mode, "scales": scales.tolist()})
            yield Old("Upsample", (9,), {"mode": mode}, (scales,))
    for mode in ("half_pixel", "asymmetric", "align_corners"):
        named = {"coordinate_transformation_mode": mode}
        yield Old("Resize", (11, 12), named, (F([]), F([1, 1, 0.7, 1.6])))
        yield Old("Resize", (11,), named, (F([]), F([]), I([1, 4, 5, 9])), sizes=SIZES[1:])
    for name, axis in product(("Softmax", "LogSoftmax", "Hardmax"), (None, 0, 2, 3, -1, -2)):
        yield Old(name, (11, 12) if axis and axis < 0 else (7, 11), {"axis": axis})
        yield Old(name, (11,), {"axis": axis and axis % 2}, sizes=((3, 5), (0, 5)))
        yield Old(name, (11,), {"axis": axis}, sizes=((0, 4, 3, 2), (2, 4, 0, 2)))
    for mode, ratio in product(("avg", "max"), (0, 2)):
        boxes = F([[0, 1, 4, 4], [1.5, 0.5, 1.7, 3]]), I([0, 0])
        named = {"mode": mode, "sampling_ratio": ratio, "output_height": 2, "output_width": 3}
        yield Old("RoiAlign", (10, 15), named, boxes)


def windows() -> Iterator[Old]:
    for mode, dtype in product(("constant", "edge", "reflect"), (F, np.float64)):
        named = {"mode": mode, "pads": [0, 0, 1, 2, 0, 0, 2, -1], "value": 1.5}
        yield Old("Pad", (7, 10), named, outputs=(FLOAT if dtype is F else 11,), dtype=dtype)
        yield Old("Pad", (11, 13), {"mode": mode}, (I(named["pads"]),))
    yield Old("Pad", (7,), {"pads": [0, 0, 1, 2, 0, 0, 2, 1]})
    for limits in ({}, {"min": -1.0}, {"max": 1.0}, {"min": -1.0, "max": 2.0}):
        yield Old("Clip", (7, 10), limits)
        yield Old("Clip", (10,), limits, outputs=(10,), dtype=np.float16)
    yield Old("Clip", (11, 12), {}, (None, F(1)))
    window = {"kernel_shape": [3, 2], "strides": [2, 3]}
    pads = ({}, {"pads": [1, 0, 2, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"})
    for padding in pads:
        for name in ("MaxPool", "AveragePool", "LpPool"):
            yield Old(name, (7, 10, 11), window | padding)
        for name in ("MaxPool", "AveragePool"):
            yield Old(name, (10, 11), window | padding | {"ceil_mode": 1})
        yield Old("AveragePool", (7, 10), window | padding | {"count_include_pad": 1})
        yield Old("MaxPool", (8, 11), window | padding, outputs=(FLOAT, INT64))
        for name in ("Conv", "ConvTranspose"):
            yield Old(name, (7, 11), window | padding, (Net().normal(4, 4, 3, 2),))
    yield Old(
        "ConvTranspose",
        (7,),
        window | {"output_shape": [14, 28]},
        (Net().normal(4, 4, 3, 2),),
        sizes=SIZES[:1],
    )


def others() -> Iterator[Old]:
    yield Old("Split", (7, 11, 13, 17), {"axis": 1}, outputs=(FLOAT,) * 2)
    yield Old("Split", (7, 12), {"axis": 1, "split": [1, 3]}, outputs=(FLOAT,) * 2)
    yield Old("Split", (13, 17), {"axis": 1}, (I([1, 3]),), (FLOAT,) * 2)
    yield Old("Split", (13,), {"axis": 1}, (None,), (FLOAT,) * 2)
    yield Old("Squeeze", (7, 12, 13))
    yield Old("Squeeze", (7, 12), {"axes": [0]}, sizes=SIZES[1:])
    yield Old("Unsqueeze", (7, 12), {"axes": [5, 0]})
    kinds = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
    for kind, named in product(kinds.split(), ({}, {"axes": [-1, 1], "keepdims": 0})):
        yield Old(f"Reduce{kind}", (11,) if kind == "Sum" else (11, 17), named)
    for name in ("ArgMax", "ArgMin"):
        yield Old(name, (7, 11), {"axis": 2}, outputs=(INT64,))
    yield Old("Slice", (7, 9), {"starts": [0, -3], "ends": [9, -1]})
    yield Old("Slice", (9,), {"starts": [1], "ends": [2**62], "axes": [3]})
    yield Old("TopK", (7, 9), {"k": 2}, outputs=(FLOAT, INT64))
    yield Old("TopK", (10,), {"axis": 2}, (I([3]),), (FLOAT, INT64))
    yield Old("DepthToSpace", (7, 11), {"blocksize": 2})
    yield Old("Dropout", (7, 10, 11), {"ratio": 0.3})
    yield Old("Flatten", (7, 11), {"axis": 2})
    yield Old("LRN", (7,), {"size": 3})
    yield Old("MeanVarianceNormalization", (9, 13))
    yield Old("BatchNormalization", (7, 9, 14), {}, (F([1, 2, 3, 4]),) * 4)
    yield Old("BatchNormalization", (7,), {"spatial": 1}, (F([1, 2, 3, 4]),) * 4)
    yield Old("PRelu", (7, 9), {}, (F([1, 2, 3, 4]).reshape(4, 1, 1),))
    yield Old(
        "Gemm", (7, 9, 11), {"alpha": 2.0}, (Net().normal(4, 3), F([1, 2, 3])), sizes=((2, 4),)
    )
    yield Old("Scatter", (9, 10), {"axis": 1}, (I([[2], [-1]]), F([[7], [8]])), sizes=((2, 4),))
    yield Old("OneHot", (9, 10, 11), {}, (I(4), F([0, 1])), dtype=I)
    yield Old("QuantizeLinear", (10,), {}, (F(0.1), np.uint8(9)), (onnx.TensorProto.UINT8,))
    for name in ("LSTM", "GRU", "RNN"):
        rows = {"LSTM": 12, "GRU": 9, "RNN": 3}[name]
        weights = Net().normal(1, rows, 4), Net().normal(1, rows, 3)
        yield Old(name, (7, 13), {"hidden_size": 3}, weights, sizes=((5, 2, 4),))


def without_schema() -> Iterator[Old]:
    """The runtime has these in the default domain, and ONNX does not."""
    norm = {"constants": (F([1, 2, 3, 4]),), "sizes": ((2, 3, 4),)}
    yield Old("SimplifiedLayerNormalization", (11, 14, 17), {"axis": -1}, **norm)
    yield Old("LayerNormalization", (11, 12, 16), {"epsilon": 0.1}, **norm)
    yield Old("ThresholdedRelu", (7, 9), {"alpha": 0.5})
    for name in ("Affine", "ScaledTanh", "ParametricSoftplus"):
        yield Old(name, (7, 9), {"alpha": 2.0, "beta": 0.5})
    yield Old("Scale", (7,), {"scale": 0.5})
    yield Old("ImageScaler", (7, 8), {"scale": 0.5, "bias": [1.0, 2.0, 3.0, 4.0]})
    yield Old("Crop", (7, 9), {"border": [1, 2, 0, 3]})
    yield Old("Crop", (7,), {"border": [1, 2, 0, 0], "scale": [4, 3]})
    yield Old("DynamicSlice", (9,), {}, (I([1]), I([-1]), I([2])))


OLDS = [*resampling(), *windows(), *others(), *without_schema()]
FORMS = ("plain", "no rank", "fed", "branch")


@pytest.mark.parametrize("op_type", dict.fromkeys(old.op_type for old in OLDS))
def test_the_upgrade_computes_what_the_old_kernel_did(op_type: str) -> None:
    forms = cycle(FORMS)
    for old in (old for old in OLDS if old.op_type == op_type):
        # The meaning of a Resize depends on whether its scales are known.
        chosen = ("plain", "fed") if op_type == "Resize" else ()
        for opset, form in [
            *zip(old.opsets, forms, strict=False),
            *product(old.opsets[:1], chosen),
        ]:
            original, feeds = old.model(opset, form), old.feeds()
            results = run(serialized(normalized(original)), feeds)
            for wanted, got in zip(run(original.SerializeToString(), feeds), results, strict=True):
                for a, b in zip(wanted, got, strict=True):
                    where = f"{old}, opset {opset}, {form}"
                    np.testing.assert_allclose(b, a, 1e-6, 1e-6, err_msg=where, strict=True)


@pytest.mark.parametrize(("scales", "count"), [((2, 3), 1), ((0.3, 1), 1), ((0.3, 2), 2)])
def test_a_resize_is_doubled_only_if_it_may_grow_and_shrink(scales: Any, count: int) -> None:
    model = normalized(Old("Resize", (), {}, (F([1, 1, *scales]),)).model(10, "plain"))
    assert operators(model) == ["Resize"] * count


def test_a_resize_to_a_fixed_size_is_right_for_smaller_and_larger_images() -> None:
    net = Net()
    sides = net.op("Cast", net.op("Shape", "x"), to=FLOAT)
    net.op("Resize", "x", net.op("Div", net.const([1, 3, 16, 16]), sides), out="y")
    original = net.model([tensor("x", [1, 3, "h", "w"])], [tensor("y", None)], 10)
    feeds = [{"x": net.normal(1, 3, *size)} for size in ((8, 8), (25, 25), (60, 11))]
    got = run(serialized(normalized(original)), feeds)
    np.testing.assert_equal(got, run(original.SerializeToString(), feeds))


STATISTICS = (F([1, 2, 3, 4]),) * 4
HALF_PIXEL = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}


@pytest.mark.parametrize(
    ("old", "reason"),
    [
        (Old("Dropout", (10,), outputs=(FLOAT, onnx.TensorProto.BOOL)), "mask of the Dropout"),
        (Old("Scan", (8,)), "runs over a batch"),
        (Old("Resize", (11,), HALF_PIXEL, (F([]), F([1, 1, 2, 2]))), ": Resize coordinate"),
        (Old("BatchNormalization", (7,), {"spatial": 0}, STATISTICS), "spatial"),
        (Old("BatchNormalization", (9,), {}, STATISTICS, (FLOAT,) * 5), "outputs 4 and 5"),
        (Old("MeanVarianceNormalization", (8,)), "MeanVarianceNormalization"),
    ],
)
def test_an_operator_with_no_equivalent_is_refused(old: Old, reason: str) -> None:
    with pytest.raises(NormalizeError, match=f"cannot be converted to 18.*{reason}"):
        normalized(old.model(old.opsets[0], "plain"))
