"""Between kernels the data stays channels last, and the results stay the same."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from autotune.transforms.graph.normalize import normalize
from autotune.transforms.kernels.layout import minimum_cut, optimize_layout
from autotune.transforms.kernels.registry import KERNELS

CONSTANTS = """
    int64[1] one = {1}, int64[1] two = {2}, int64[1] six = {6},
    int64[2] space = {2, 3}, int64[8] margins = {0, 0, 1, 2, 0, 0, 3, 0},
    int32[1] from32 = {1}, int32[1] to32 = {5}, int32[1] axis32 = {2},
    float low = {-0.5}, float high = {0.5}, float[4,1,1] scale = {1, -2, 3, 0.5},
    float[6] columns = {1, 2, 3, 4, 5, 6}
"""
FIRST = "a = Conv<pads=[1,1,1,1]>(x, w)"
SECOND = "y = Conv<pads=[1,1,1,1]>(b, w)"


def settled(body: str, outputs: str = "float[?,?,?,?] y") -> list[str]:
    """Rewrite every Conv that reads `w`, check the results and list the operators."""
    rng = np.random.default_rng(0)
    proto = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> net (float[n,4,h,6] x) => ({outputs})'
        f" <{CONSTANTS}> {{ {body} }}"
    )
    for name in ("w", "stock"):
        weight = rng.standard_normal((4, 4, 3, 3), np.float32) / 6
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    model = ir.from_proto(onnx.load_from_string(proto.SerializeToString()))
    normalize(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Conv" and node.inputs[1].name == "w":
            KERNELS["toom_cook"].replace(node, "4")
    optimize_layout(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    before, after = (
        ort.InferenceSession(m.SerializeToString(), options) for m in (proto, ir.to_proto(model))
    )
    assert [y.name for y in after.get_outputs()] == [y.name for y in before.get_outputs()]
    for shape in ((1, 4, 7, 6), (2, 4, 12, 6)):
        feed = {"x": rng.standard_normal(shape, np.float32)}
        for actual, expected in zip(after.run(None, feed), before.run(None, feed), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-3, strict=True)
    return [node.op_type for node in model.graph.all_nodes()]


@pytest.mark.parametrize(
    "between",
    [
        "b = Relu(a)",
        "b = Clip(a, low, high)",
        "b = Mul(a, scale)",
        "b = Add(a, columns)",
        "r = LeakyRelu<alpha=0.2>(a) b = Add(r, x)",
        "s = Sigmoid(a) b = Mul(s, a)",
        "p, q = Split<axis=1, num_outputs=2>(a) b = Concat<axis=-3>(q, p)",
        "c = Concat<axis=1>(a, a) b = Slice(c, two, six, one)",
        "b = Slice(a, from32, to32, axis32)",
        "b = Pad(a, margins)",
        "m = ReduceMean(a, one) b = Sub(a, m)",
        "s = Shape(a) z = ConstantOfShape(s) t = ReduceSum<keepdims=0>(z) b = Add(a, t)",
    ],
)
def test_no_round_trip_between_kernels(between: str) -> None:
    assert settled(f"{FIRST} {between} {SECOND}").count("Transpose") == 2


def test_an_activation_stays_with_the_stock_conv() -> None:
    operators = settled(f"a = Conv<pads=[1,1,1,1]>(x, stock) b = Relu(a) {SECOND}")
    assert operators[:3] == ["Conv", "Relu", "Transpose"]


def test_a_transpose_ends_up_next_to_the_stock_conv() -> None:
    operators = settled(f"{FIRST} b = Relu(a) y = Conv(b, stock)")
    assert operators[-3:] == ["Relu", "Transpose", "Conv"]


def test_a_value_between_kernels_can_be_an_output() -> None:
    operators = settled(f"{FIRST} b = Relu(a) {SECOND}", "float[?,?,?,?] y, float[?,?,?,?] b")
    assert operators.count("Transpose") == 3


def test_an_operator_that_needs_its_layout_keeps_it() -> None:
    assert settled(f"{FIRST} b = MaxPool<kernel_shape=[2,2]>(a) {SECOND}").count("Transpose") == 4


def test_a_branch_can_read_a_moved_value() -> None:
    branch = "g () => (float[?,?,?,?] {0}) {{ {0} = Conv<pads=[1,1,1,1]>(b, w) }}"
    settled(
        f"{FIRST} b = Relu(a) c = Less(low, high)"
        f" y = If<then_branch={branch.format('t')}, else_branch={branch.format('e')}>(c)"
    )


@pytest.mark.parametrize(("keep", "result"), [(1, "float[?,?,?,?] y"), (0, "float[?,?] y")])
def test_pooling_is_not_next_to_a_transpose(keep: int, result: str) -> None:
    operators = settled(f"{FIRST} y = ReduceMax<keepdims={keep}>(a, space)", result)
    assert operators[operators.index("ReduceMax") - 1] == "Flatten"


def test_the_cut_splits_fewest_groups_and_ties_go_to_the_sink() -> None:
    groups = ["Sa", "Sa", "ab", "bT", "Sc", "Sc", "cT"]
    assert minimum_cut(groups, "S", "T") == {"S", "a", "c"}
