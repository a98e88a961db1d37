"""Each mode of quantization, built and then run on the runtime."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from autotune.builder.child.node_times import NodeTimer
from autotune.builder.child.observer import collect
from autotune.errors import InputError
from autotune.model.calibration import Ranges
from autotune.transforms.pipeline import Pipeline
from autotune.transforms.quantization import doubled, gates, grids
from autotune.transforms.quantization.scheme import Quantized, Scheme
from autotune.transforms.quantization.sites import select
from autotune.transforms.quantization.stage import quantize
from tests.cases import CASES
from tests.nets import INT64, ROWS, WIDTH, Net, image, plain_mlp, rows, tensor
from tests.transforms.graph_checks import normalized, operators, run, serialized

FEEDS = [{"x": Net(seed=seed).normal(ROWS, WIDTH)} for seed in range(1, 9)]
IMAGES = [{"x": Net(seed=seed).normal(1, 3, 32, 32)} for seed in range(1, 5)]
MODES = ("dynamic", "static_qdq", "static_operators", "weight_only", "float16")


def built(proto: onnx.ModelProto, feeds: list, **settings) -> tuple[ir.Model, Quantized]:
    model = normalized(proto)
    ranges = collect(model, feeds, settings.get("calibration", "minmax"), 1)
    return model, quantize(model, settings, {}, ranges)


def error(proto: onnx.ModelProto, model: ir.Model, feeds: list) -> float:
    pairs = zip(
        run(proto.SerializeToString(), feeds), run(serialized(model), feeds, True), strict=True
    )
    return max(float(np.linalg.norm(b[0] - a[0]) / np.linalg.norm(a[0])) for a, b in pairs)


def small_cnn() -> onnx.ModelProto:
    net = Net()
    net.cnn("x", out="y")
    return net.model([image("x")], [image("y", 32)])


def two_gemms() -> onnx.ModelProto:
    net = Net()
    x = net.op("Gemm", "x", net.matrix(WIDTH, 70), net.const(net.normal(70)))
    net.op("Gemm", x, net.matrix(WIDTH, 70), net.const(net.normal(WIDTH)), out="y", transB=1)
    return net.model([rows("x")], [rows("y")])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("make", "feeds"), [(plain_mlp, FEEDS), (two_gemms, FEEDS), (small_cnn, IMAGES)]
)
def test_every_mode_is_close_smaller_and_repeatable(mode: str, make, feeds: list) -> None:
    model, outcome = built(make(), feeds, mode=mode, min_size=0)
    assert len(outcome.sites) == 2 and not outcome.float_nodes
    assert 0 < error(make(), model, feeds) < 0.05
    assert len(serialized(model)) < 0.6 * make().ByteSize()
    assert serialized(built(make(), feeds, mode=mode, min_size=0)[0]) == serialized(model)


@pytest.mark.parametrize(
    ("settings", "operator", "limit"),
    [
        ({"weight_type": "uint8"}, "MatMulInteger", 0.03),
        ({"weight_type": "uint8", "symmetric": True, "per_row": False}, "MatMulInteger", 0.03),
        ({"rotation": 32}, "MatMulIntegerToFloat", 0.02),
        ({"rotation": 64, "per_row": False, "weight_type": "uint8"}, "MatMulIntegerToFloat", 0.03),
        ({"rotation": 32, "per_channel": False, "smoothing": 0}, "MatMulIntegerToFloat", 0.03),
        ({"per_channel": False, "reduce_range": "true"}, "MatMulInteger", 0.05),
        ({"mode": "static_operators", "operators": "all"}, "QLinearAdd", 0.06),
        ({"mode": "static_qdq", "calibration": "entropy"}, "QuantizeLinear", 0.15),
        ({"mode": "static_qdq", "calibration": "percentile"}, "QuantizeLinear", 0.05),
        ({"mode": "static_qdq", "activation_type": "int8", "symmetric": True}, "MatMul", 0.06),
        (
            {"mode": "static_qdq", "activation_type": "uint16", "weight_type": "int16"},
            "QuantizeLinear",
            0.002,
        ),
        ({"mode": "weight_only", "bits": 4, "block_size": 16}, "Floor", 0.16),
        ({"mode": "weight_only", "bits": 4, "accuracy_level": 1}, "MatMulNBits", 0.16),
        ({"mode": "weight_only", "accuracy_level": 4, "block_size": 64}, "MatMulNBits", 0.02),
    ],
)
def test_each_form(settings: dict, operator: str, limit: float) -> None:
    model, _ = built(plain_mlp(), FEEDS, **settings)
    assert operator in operators(model)
    assert error(plain_mlp(), model, FEEDS) < limit


@pytest.mark.parametrize("mode", ["dynamic", "weight_only", "float16"])
@pytest.mark.parametrize(
    ("case", "count"), [("if_branches", 4), ("local_functions", 2), ("token_ids", 3)]
)
def test_subgraphs_functions_and_tables_are_reached(mode: str, case: str, count: int) -> None:
    made = CASES[case]()
    model, outcome = built(made.model, made.feeds or FEEDS, mode=mode, embeddings=True)
    assert len(outcome.sites) == count
    assert 0 < error(made.model, model, made.feeds or FEEDS) < 0.05


@pytest.mark.parametrize(
    ("case", "settings", "reason"),
    [
        ("already_quantized", {}, "already quantized"),
        ("float16_model", {}, "16-bit"),
        ("initializers_as_inputs", {}, "constant float weights"),
        ("blocked_layout_cnn", {"operators": "matmul"}, "quantize.operators"),
        ("unnamed_nodes", {"min_size": 1 << 20}, "quantize.min_size"),
        ("if_branches", {"mode": "static_qdq"}, "inside a subgraph"),
        ("unnamed_nodes", {"mode": "static_qdq"}, "no finite range"),
    ],
)
def test_doing_nothing_is_declined(case: str, settings: dict, reason: str) -> None:
    model = normalized(CASES[case]().model)
    before = serialized(model)
    outcome = quantize(model, settings)
    assert reason in outcome.declined and not outcome.sites
    assert serialized(model) == before


def recurrent() -> onnx.ModelProto:
    net = Net()
    x = net.op("Unsqueeze", "x", net.ints(1))
    weights = [net.const(net.normal(1, 4 * WIDTH, WIDTH, scale=0.05)) for _ in range(2)]
    y = net.op("LSTM", x, *weights, hidden_size=WIDTH)
    net.op("Squeeze", y, net.ints(1, 2), out="y")
    return net.model([rows("x")], [rows("y")])


def test_a_recurrent_layer_is_timed_and_gated() -> None:
    model, scheme = normalized(recurrent()), Scheme(operators="all")
    nodes = select(model, scheme, {})[0]
    (saved,) = NodeTimer(model, FEEDS[0], 1).savings([scheme], [nodes], math.inf)
    assert list(saved) == [node.name for node in nodes] != []
    gates.gate(model, [nodes], scheme, Ranges())
    feeds = [FEEDS[0] | {gates.GATES: np.array([on])} for on in (False, True)]
    (exact,), (rounded,) = run(serialized(model), feeds, True)
    assert 0 < np.linalg.norm(rounded - exact) < 0.05 * np.linalg.norm(exact)


def test_a_recurrent_layer_goes_to_the_runtimes_quantizer() -> None:
    proto = recurrent()
    for mode in ("dynamic", "weight_only", "float16"):
        model, outcome = built(proto, FEEDS, mode=mode, operators="all")
        assert outcome.sites and len(serialized(model)) < 0.6 * proto.ByteSize()
        assert error(proto, model, FEEDS) < 0.05


def test_a_number_that_has_no_form_is_bad_input() -> None:
    with pytest.raises(InputError, match="4 or 8"):
        quantize(normalized(plain_mlp()), {"mode": "weight_only", "bits": 3})


def test_no_pair_of_weights_can_saturate() -> None:
    matrix = Net().normal(WIDTH, WIDTH)
    values = grids.by_column(matrix, Scheme()).values.astype(int)
    assert 255 * np.abs(values[::2] + values[1::2]).max() < 2**15
    assert np.abs(values).max() > 100


@pytest.mark.parametrize("remedy", [{"smoothing": 50}, {"outliers": 4}])
def test_outlier_channels_are_tamed(remedy: dict) -> None:
    net, loud = Net(), np.where(np.arange(WIDTH) % 50, 1, 60).astype(np.float32)
    weight = net.normal(WIDTH, WIDTH) / loud[:, None] ** 0.6
    net.op("MatMul", "x", net.const(weight), out="y")
    proto, feeds = net.model([rows("x")], [rows("y")]), [{"x": f["x"] * loud} for f in FEEDS]
    plain = {"smoothing": 0, "outliers": 0, "steering": 0}
    before, after = (
        error(proto, built(proto, feeds, **s)[0], feeds) for s in (plain, plain | remedy)
    )
    assert after < before / 2


def test_a_rotation_tames_large_values_that_move_between_channels() -> None:
    net = Net()
    net.op("MatMul", net.op("Pow", "x", net.const(5)), net.matrix(), out="y")
    proto = net.model([rows("x")], [rows("y")])
    plain, rotated = (
        error(
            proto,
            built(proto, FEEDS[:4], rotation=size, reduce_range="false", weight_type="uint8")[0],
            FEEDS[4:],
        )
        for size in (0, 64)
    )
    assert rotated < 0.75 * plain


@pytest.mark.parametrize(("loudness", "first"), [(1, "Reshape"), (3, "Reshape"), (300, "Gather")])
def test_a_rotated_product_has_only_the_safeguards_that_pay(loudness: int, first: str) -> None:
    net, loud = Net(), np.where(np.arange(WIDTH) % 50, 1, loudness).astype(np.float32)
    net.op("MatMul", "x", net.matrix(), out="y")
    proto, feeds = net.model([rows("x")], [rows("y")]), [{"x": f["x"] * loud} for f in FEEDS]
    model = built(proto, feeds, rotation=32)[0]
    assert next(iter(model.graph)).op_type == first
    assert error(proto, model, feeds) < 0.02


@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize(
    "settings", [{"rotation": 32}, {"mode": "weight_only", "accuracy_level": 4}]
)
def test_a_head_that_is_tied_to_a_table_is_quantized(
    tmp_path: Path, settings: dict, embeddings: bool
) -> None:
    net = Net()
    table = net.matrix(500, WIDTH)
    net.op("MatMul", net.op("Gather", table, "ids"), net.op("Transpose", table), out="y")
    proto = net.model([tensor("ids", ["n", "m"], INT64)], [tensor("y", ["n", "m", 500])])
    onnx.save(proto, tmp_path / "model.onnx")
    pipeline, ids = Pipeline(tmp_path / "model.onnx"), np.arange(12).reshape(3, 4)
    asked = {"quantize": settings | {"embeddings": embeddings, "tied": True}}
    model, outcomes = pipeline.build(asked, {})
    assert len(outcomes["quantize"].sites) == 1 + embeddings
    assert 0 < error(proto, model, [{"ids": ids}]) < 0.03
    assert len(serialized(model)) < (0.6 if embeddings else 1.4) * proto.ByteSize()
    assert run(serialized(model), [{"ids": ids[:0]}], True)[0][0].shape == (0, 4, 500)
    excluded = pipeline.build(asked, {}, {proto.graph.node[-1].name: "--exclude names it"})[1]
    assert len(excluded["quantize"].sites) == embeddings


@pytest.mark.parametrize(
    "settings",
    [{}, {"per_row": False}, {"weight_type": "uint8"}, {"per_channel": False}],
    ids=str,
)
def test_doubled_products_leave_under_a_third_of_the_error(settings: dict) -> None:
    single, double = (
        error(plain_mlp(), built(plain_mlp(), FEEDS, rotation=32, **settings, doubled=on)[0], FEEDS)
        for on in (False, True)
    )
    assert 0 < double < single / 3


@pytest.mark.parametrize("length", [1, 33, 64])
@pytest.mark.parametrize(("reduce_range", "top"), [("false", 127), ("pairs", 127), ("true", 63)])
def test_doubled_weights_fit_their_range(length: int, reduce_range: str, top: int) -> None:
    matrix = np.random.default_rng(length).choice(np.float32([-1, -0.99, 0, 1]), (length, 500))
    grid = doubled.weights(matrix, Scheme(reduce_range=reduce_range))
    values, step = grid.values.astype(int), grid.scale / 25
    assert np.abs(values).max() <= top
    assert reduce_range == "false" or np.abs(values[::2] + values[1::2]).max() <= 128
    whole = 4 * values[:length] - 3 * values[length:]
    assert (np.abs(whole * step - matrix) <= 0.501 * step).all()


@pytest.mark.parametrize("doubles", [False, True])
@pytest.mark.parametrize("width", [96, 70, 33])
def test_rotated_rows_do_not_change_each_other(width: int, doubles: bool) -> None:
    net = Net()
    net.dense("x", width, 64, out="y")
    proto = net.model([tensor("x", ["n", 3, width])], [tensor("y", ["n", 3, 64])])
    x = net.normal(4, 3, width)
    model = built(proto, [{"x": x}], rotation=32, doubled=doubles)[0]
    assert error(proto, model, [{"x": x}]) < 0.03
    wild = x * np.float32([1, 1e20, np.nan, 0])[:, None, None]
    alone, among, empty = run(serialized(model), [{"x": v} for v in (x[:1], wild, x[:0])], True)
    np.testing.assert_array_equal(among[0][:1], alone[0])
    assert np.isnan(among[0][2]).all() and np.isfinite(among[0][[1, 3]]).all()
    assert empty[0].shape == (0, 3, 64)


@pytest.mark.parametrize("rotation", [0, 32])
@pytest.mark.parametrize("sides", [(9,), (5, 7)])
def test_a_pointwise_convolution_becomes_a_product(sides: tuple, rotation: int) -> None:
    net, ones = Net(), [1] * len(sides)
    loud = np.where(np.arange(64) % 20, 1, 60).reshape(64, *ones).astype(np.float32)
    x = net.op("Conv", "x", net.const(net.normal(48, 64, *ones) / loud), net.const(net.normal(48)))
    net.op("Conv", x, net.const(net.normal(48, 48, *ones)), strides=[2] * len(sides), out="y")
    proto = net.model([tensor("x", [2, 64, *sides])], [tensor("y", None)])
    feeds = [{"x": net.normal(2, 64, *sides) * loud} for _ in range(4)]
    settings = {"pointwise": True, "rotation": rotation, "calibration": "channels"}
    model, outcome = built(proto, feeds, **settings)
    assert len(outcome.sites) == 2 and operators(model).count("ConvInteger") == 1
    assert error(proto, model, feeds) < 0.03


@pytest.mark.parametrize("mode", ["static_qdq", "static_operators", "gated"])
@pytest.mark.parametrize(("group", "biased"), [(1, True), (4, False)])
@pytest.mark.parametrize("per_channel", [True, False])
def test_a_convolutions_bias_makes_up_for_its_rounded_weights(
    mode: str, group: int, biased: bool, per_channel: bool
) -> None:
    net = Net()
    weight = net.normal(32, 32 // group, 3, 3)
    weight[:, 0, 0, 0] = 20  # So the steps are coarse. That channel's input is zero.
    bias = [net.const(net.normal(32))] * biased
    net.op("Conv", "x", net.const(weight), *bias, group=group, out="y")
    proto = net.model([tensor("x", [1, 32, 8, 8])], [tensor("y", None)])
    used = (np.arange(32) % 8 > 0)[:, None, None]
    feeds = [{"x": used * (1 + net.normal(1, 32, 8, 8, scale=0.1))} for _ in range(4)]
    errors, ranges = [], collect(normalized(proto), feeds, "minmax", 1)
    for own in (replace(ranges, means={}), ranges):
        model, settings = normalized(proto), {"mode": mode, "per_channel": per_channel}
        if mode == "gated":
            scheme = Scheme.of(settings | {"mode": "static_qdq"})
            model = gates.alone(model, next(iter(model.graph)), scheme, own)
        else:
            quantize(model, settings, {}, own)
        errors.append(error(proto, model, feeds))
    assert errors[1] < errors[0] / 3


def test_steering_helps_on_feeds_that_it_never_saw() -> None:
    net = Net()
    net.op("MatMul", "x", net.matrix(), out="y")
    proto, mixing = net.model([rows("x")], [rows("y")]), net.normal(4, WIDTH)
    feeds = [{"x": f["x"][:, :4] @ mixing + f["x"] / 10} for f in FEEDS]
    nearest, steered = (
        error(proto, built(proto, feeds[:4], mode="weight_only", steering=count)[0], feeds[4:])
        for count in (0, 8)
    )
    assert steered < nearest / 2


def test_a_toom_cook_site_stays_in_float(tmp_path: Path) -> None:
    from autotune.transforms.kernels.cases import case_of
    from autotune.transforms.kernels.registry import KERNELS

    onnx.save(small_cnn(), tmp_path / "model.onnx")
    pipeline, shape = Pipeline(tmp_path / "model.onnx"), (1, 32, 32, 32)
    first, second = (n for n in pipeline.build({}, {})[0].graph if n.op_type == "Conv")
    variant = KERNELS["toom_cook"].variants(case_of(second, shape))[0]
    model, outcomes = pipeline.build(
        {"quantize": {"min_size": 0}}, {second.name: ("toom_cook", variant, shape)}
    )
    assert outcomes["quantize"].sites == (first.name,)
    assert all("toom_cook" in why for why in outcomes["quantize"].float_nodes.values())
    assert error(small_cnn(), model, IMAGES) < 0.05


@pytest.mark.parametrize("mode", MODES)
def test_gates_switch_each_node_alone(mode: str) -> None:
    model, scheme = normalized(two_gemms()), replace(Scheme(), mode=mode)
    ranges = collect(model, FEEDS, "minmax", 1)
    gates.gate(model, [[node] for node in select(model, scheme, {})[0]], scheme, ranges)
    switches = [np.array(on, bool) for on in ((0, 0), (1, 0), (0, 1))]
    exact, *rounded = run(serialized(model), [FEEDS[0] | {gates.GATES: on} for on in switches])
    np.testing.assert_allclose(exact[0], run(two_gemms().SerializeToString(), FEEDS)[0][0])
    assert all(0 < np.linalg.norm(y[0] - exact[0]) < 0.05 * np.linalg.norm(y[0]) for y in rounded)


def test_an_integer_result_that_only_a_branch_reads_is_dequantized() -> None:
    net = Net()
    product = net.op("MatMul", "x", net.matrix())
    branches = {
        f"{side}_branch": onnx.helper.make_graph(
            [onnx.helper.make_node(op, [product], [side])], side, [], [rows(side)]
        )
        for side, op in (("then", "Neg"), ("else", "Abs"))
    }
    positive = net.op("Greater", net.op("ReduceSum", "x", keepdims=0), net.const(0))
    net.op("If", positive, out="y", **branches)
    proto = net.model([rows("x")], [rows("y")])
    model, outcome = built(proto, FEEDS, mode="static_operators")
    assert len(outcome.sites) == 1
    assert 0 < error(proto, model, FEEDS) < 0.05
