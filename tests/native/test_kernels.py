"""Native kernels in the real runtime, against the standard operators."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

from autotune.native.compiler import write_library
from autotune.native.layer import DOMAIN
from autotune.native.schedule import FORMATS
from autotune.native.source import only_for
from autotune.plugins.contracts.graphs import serialized
from autotune.transforms.native.centering import set_centering
from autotune.transforms.native.stage import schedules_of
from tests.native import layers
from tests.native.layers import (
    FAMILIES,
    MACHINE,
    UNARY,
    Net,
    as_bfloat16,
    error,
    lowered,
    native_session,
    random_centering,
    random_net,
    random_schedule,
    session,
    tolerance,
)

pytestmark = layers.needs_kernels


def one_layer(build, seed=0):
    net = Net(np.random.default_rng(seed))
    net.outputs.append(build(net))
    return net


def sites_before(value):
    node = value.producer()
    return [node.name, *(n for x in node.inputs if x for n in sites_before(x))] if node else []


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_layers_are_right_at_random_sizes_under_random_schedules(family, tmp_path):
    net = random_net([family], 24, seed=1)
    proto = net.proto()
    found = lowered(proto)[1].layers
    assert FAMILIES[family] in {layer.kind for layer in found.values()}
    reference, rng = session(proto, optimize=False), np.random.default_rng(0)
    for formats in (["float"], ["int16"], ["w12", "w16", "w8", "w4", "int8"]):
        own = {
            site: random_schedule(net, layer, MACHINE.isa.widest, formats)
            for site, layer in found.items()
        }
        sites = {site: str(schedule) for site, schedule in own.items()}
        model, outcome = lowered(proto, sites=sites, minimum_elements=1)
        set_centering(model, found, {s: random_centering(rng, each) for s, each in found.items()})
        library = write_library(outcome.source, outcome.machine, tmp_path)
        fast, fallback = session(model, library, threads=2), session(model)
        for feed in (net.feed() for _ in range(3)):
            sides = (each.run(None, feed) for each in (fast, fallback, reference))
            for y, got, standard, wanted in zip(model.graph.outputs, *sides, strict=True):
                used = [site for site in sites_before(y) if site in own]
                limit = sum(tolerance(found[site], own[site]) for site in used)
                assert error(got, wanted) <= max(limit, 2e-5), [(found[s], own[s]) for s in used]
                assert error(standard, wanted) <= 2e-5


def test_the_library_replaces_the_functions_bodies(tmp_path):
    net = one_layer(lambda net: net.op("MatMul", net.input(9, 64), net.random(64, 32)))
    model, outcome = lowered(net.proto(), layers={"matmul 64->32": "int8"})
    feed, library = net.feed(), write_library(outcome.source, outcome.machine, tmp_path)
    wanted = session(net.proto()).run(None, feed)[0]
    assert error(session(model).run(None, feed)[0], wanted) < 1e-6
    assert 1e-3 < error(session(model, library).run(None, feed)[0], wanted) < 3e-2


@pytest.mark.parametrize("schedule", ["int16", "float paired=1", "w8"])
def test_a_library_for_some_schedules_is_smaller_and_refuses_other_tiles(tmp_path, schedule):
    net = one_layer(lambda net: net.op("MatMul", net.input(29, 64), net.random(64, 32)))
    model, outcome = lowered(net.proto(), layers={"matmul 64->32": schedule})
    sources = outcome.source, only_for(outcome.source, schedules_of(model))
    whole, part = (write_library(source, outcome.machine, tmp_path) for source in sources)
    assert part.stat().st_size < 0.8 * whole.stat().st_size
    feed = net.feed()
    assert np.array_equal(*(session(model, each).run(None, feed) for each in (whole, part)))
    with pytest.raises(Exception, match="a schedule that it does not have"):
        session(lowered(net.proto(), layers={"matmul 64->32": "int8"})[0], part)
    with pytest.raises(Exception, match="a schedule that it does not have"):
        session(lowered(net.proto(), layers={"matmul 64->32": f"{schedule} vectors=1"})[0], part)


@pytest.mark.parametrize("kind", ["Gelu", "FastGelu", "QuickGelu"])
def test_the_runtimes_own_operators_run_without_the_library_too(kind):
    net = one_layer(
        lambda net: net.op("Neg", net.op(kind, net.input(9, 64), domain="com.microsoft"))
    )
    (model, outcome), feed = lowered(net.proto()), net.feed()
    assert outcome.sites
    assert error(session(model).run(None, feed)[0], session(net.proto()).run(None, feed)[0]) < 1e-6


def test_functions_keep_their_precision_over_the_whole_range_and_pass_nan_on(tmp_path):
    net = Net(np.random.default_rng(0))
    x = net.input(net.axis())
    net.outputs += [net.op("Neg", net.op(kind, x)) for kind in UNARY]
    sizes = np.concatenate([np.geomspace(1e-20, 1e20, 400), np.linspace(0, 80, 4001)])
    feed = {x: np.concatenate([sizes, -sizes]).astype(np.float32)}
    fast = native_session(net.proto(), tmp_path)
    sides = fast.run(None, feed), session(net.proto(), optimize=False).run(None, feed)
    for kind, got, wanted in zip(UNARY, *sides, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=3e-6, atol=1e-6, err_msg=kind)
    spoilt = fast.run(None, {x: np.full(9, np.nan, np.float32)})
    assert [k for k, y in zip(UNARY, spoilt, strict=True) if not np.isnan(y).all()] == [
        "ThresholdedRelu"
    ]


@pytest.mark.parametrize("format", ["int16", "int8", "w16", "int16 paired=1", "float paired=1"])
def test_no_value_overflows_a_rounded_product_or_turns_from_nan_into_a_number(format, tmp_path):
    w = np.ones((512, 24), np.float32)
    w[:, 1], w[7, 2] = 0, np.inf
    net = one_layer(
        lambda net: net.op("Relu", net.op("MatMul", net.input(net.axis(), 512), net.const(w)))
    )
    fast = native_session(net.proto(), tmp_path, layers={"matmul 512->24": f"{format} block=512"})
    # Rows parallel to the columns meet the bound on the sum exactly.
    sizes = np.array([1, 1e-25, 1e-18, 1e18, 1e25, 0, 1, 1], np.float32)
    x = np.ones((len(sizes), 512), np.float32) * sizes[:, None]
    x[-2, 100], x[-1, 300] = np.nan, np.inf
    (y,) = fast.run(None, {"x0": x})
    np.testing.assert_allclose(y[:-2, 0], 512 * sizes[:-2], rtol=1e-3)
    assert not y[:-2, 1].any()
    assert not np.isfinite(y[:5, 2]).any()
    assert not np.isfinite(y[-2:, 0]).any()


@pytest.mark.parametrize("schedule", ["w12", "w12 vectors=3 block=16", "w12 vectors=1 block=512"])
def test_bfloat16_weights_are_exact_in_12_bits_unless_they_are_tiny(schedule, tmp_path):
    rng = np.random.default_rng(0)
    sizes = 2 ** rng.uniform(-14, 1, (200, 300)) * np.geomspace(1e-20, 1e20, 300)
    w = as_bfloat16(sizes * rng.choice([-1, 1], sizes.shape))
    w[:, :16] = as_bfloat16(rng.uniform(1, 2, (200, 16)))
    w[3, 5], w[:, 27] = 0, 0
    net = one_layer(lambda net: net.op("MatMul", net.input(net.axis(), 200), net.const(w)))
    fast = native_session(net.proto(), tmp_path, layers={"matmul 200->300": schedule})
    rows = np.eye(200, dtype=np.float32)
    together = fast.run(None, {"x0": rows})[0]
    alone = np.concatenate([fast.run(None, {"x0": row[None]})[0] for row in rows])
    for got in (together, alone):
        assert np.argwhere(got != w).tolist() == [[3, 5]]
        assert 0 < got[3, 5] <= np.abs(w[:, 5]).max() / 2**15
    rows[0, 9] = np.nan
    assert np.isnan(fast.run(None, {"x0": rows[:1]})[0]).all()


def test_only_bfloat16_weights_that_are_not_pruned_take_12_bits():
    dense = np.random.default_rng(0).standard_normal((256, 32))

    def format_of(w, **settings):
        net = one_layer(lambda net: net.op("MatMul", net.input(1, 256), net.const(w)))
        (node,) = lowered(net.proto(), **settings)[0].graph
        return FORMATS[node.attributes.get_ints("schedule")[0]]

    short, unused = as_bfloat16(dense), np.arange(256)[:, None] == 7
    partly = np.where(np.arange(32) < 31, short, dense)
    weights = short, partly, short * (dense > 0), np.where(unused, short / 2**20, short)
    for settings in ({"margin": 0, "decodes": True}, {"layers": {"matmul 256->32": "w12"}}):
        assert [format_of(w, **settings) for w in weights] == ["w12", "w16", "w16", "w16"]


@pytest.mark.parametrize(("format", "limit"), [("float", 2e-6), ("int16", 1e-3)])
def test_paired_sums_hold_outliers_and_sides_of_unlike_size(format, limit, tmp_path):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(np.float32) for shape in ((24, 200), (200, 48)))
    # Each side's peak is added to the other's, with the same sign.
    x[:, :2], w[:2] = 50, 50
    x, w = x * np.geomspace(1e-12, 1e12, 24, dtype=np.float32)[:, None], w * np.float32(1e-4)
    net = one_layer(lambda net: net.op("MatMul", net.input(24, 200), net.const(w)))
    fast = native_session(net.proto(), tmp_path, layers={"matmul 200->48": f"{format} paired=1"})
    np.testing.assert_allclose(fast.run(None, {"x0": x})[0], x.astype(float) @ w, rtol=limit)


def test_a_sample_never_changes_another(tmp_path):
    net = one_layer(
        lambda net: net.op("Conv", net.input(2, 16, 7, 7), net.random(16, 16, 3, 3), pads=[1] * 4)
    )
    fast = native_session(net.proto(), tmp_path, layers={"conv 3x3 16->16": "int16 transform=6"})
    feed = net.feed()
    (clean,) = fast.run(None, feed)
    feed["x0"][1] = np.nan
    np.testing.assert_array_equal(fast.run(None, feed)[0][0], clean[0])


@pytest.mark.parametrize("format", ["float", "int16", "float block=16 paired=1", "int16 paired=1"])
def test_attention_skips_masked_keys_only_where_that_changes_nothing(format, tmp_path):
    def build(net):
        given = [net.input(1, 2, 40, 16) for _ in range(3)]
        return net.op("Attention", *given, net.input(40, 40))

    net = one_layer(build)
    fast = native_session(net.proto(), tmp_path, layers={"attention heads=2": f"{format} rows=6"})
    reference, feed = session(net.proto()), net.feed()
    for fill in (-np.inf, -3e38, -1e4):
        feed["x3"] = np.triu(np.full((40, 40), fill, np.float32), 1)
        feed["x3"][20] = fill if fill < -1e4 else 0
        assert error(fast.run(None, feed)[0], reference.run(None, feed)[0]) < 3e-4
    feed["x3"] = np.triu(np.full((40, 40), -3e38, np.float32), 1)
    feed["x2"][0, 0, -1, 0] = np.nan
    assert np.isnan(fast.run(None, feed)[0][0, 0, :, 0]).all()


def test_wrong_shapes_are_errors_and_empty_inputs_give_empty_outputs(tmp_path):
    def build(net):
        y = net.op("Conv", net.input(net.axis(), net.axis(), net.axis()), net.random(8, 4, 5))
        return net.op("Add", y, net.input(net.axis(), 8, net.axis()))

    fast = native_session(one_layer(build).proto(), tmp_path)

    def run(x, other):
        return fast.run(None, {"x0": np.zeros(x, np.float32), "x1": np.zeros(other, np.float32)})[0]

    assert run((0, 4, 9), (1, 8, 5)).shape == (0, 8, 5)
    for x, other, message in [
        ((1, 3, 9), (1, 8, 5), "wrong shape"),
        ((1, 4, 3), (1, 8, 1), "smaller than its window"),
        ((1, 4, 9), (1, 8, 4), "cannot be broadcast"),
    ]:
        with pytest.raises(Exception, match=message):
            run(x, other)


def test_a_schedule_that_does_not_exist_is_refused_when_the_session_is_created(tmp_path):
    net = one_layer(lambda net: net.op("MatMul", net.input(9, 64), net.random(64, 32)))
    with pytest.raises(Exception, match="schedule that it does not have"):
        native_session(net.proto(), tmp_path, layers={"matmul 64->32": "int16 vectors=9"})
    with pytest.raises(ValueError, match="is no schedule"):
        lowered(net.proto(), layers={"matmul 64->32": "int16 rows=-1"})


def branched():
    net = Net(np.random.default_rng(0))
    x, w = net.input(1, 16, net.axis(8)), net.random(16, 16, 3)

    def branch(name, activation):
        conv = helper.make_node("Conv", [x, w], [f"{name}_conv"], pads=[1, 1])
        nodes = [conv, helper.make_node(activation, conv.output, [name])]
        return helper.make_graph(
            nodes, name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)]
        )

    test = net.op("Greater", net.op("ReduceSum", x, keepdims=0), net.const(0))
    net.outputs.append(
        net.op("If", test, then_branch=branch("a", "Relu"), else_branch=branch("b", "Tanh"))
    )
    return net


def test_concurrent_runs_through_branches_give_what_single_runs_give(tmp_path):
    net = branched()
    assert len(lowered(net.proto())[1].sites) >= 2
    fast = native_session(net.proto(), tmp_path, threads=2, margin=0, minimum_elements=1)
    feeds, reference = [net.feed() for _ in range(200)], session(net.proto())
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda feed: fast.run(None, feed)[0], feeds))
    for feed, got in zip(feeds, together, strict=True):
        np.testing.assert_array_equal(got, fast.run(None, feed)[0])
        assert error(got, reference.run(None, feed)[0]) < 2e-3


def test_neighbours_share_a_layout_and_a_layer_takes_in_what_follows_it():
    def build(net):
        x = net.op("Relu", net.op("Conv", net.input(1, 3, 16, 16), net.random(16, 3, 3, 3)))
        x = net.op("MaxPool", x, kernel_shape=[2, 2])
        y = net.op("Conv", x, net.random(16, 16, 3, 3), pads=[1] * 4)
        norm = net.op("BatchNormalization", y, *(net.const(np.full(16, 2.0)) for _ in range(4)))
        return net.op("GlobalAveragePool", net.op("Relu", net.op("Add", norm, x)))

    proto = one_layer(build).proto()
    model, _ = lowered(proto)
    kinds = [node.op_type.partition("_")[0].removeprefix("Native") for node in model.graph]
    assert kinds == ["Transpose", "Conv", "MaxPool", "Conv", "ReduceMean", "Transpose"]
    assert len(serialized(model)) < len(proto.SerializeToString()) + 3000
    assert serialized(model) == serialized(lowered(proto)[0])


def test_runs_of_nodes_that_move_axes_of_size_1_get_shorter_and_stay_right(tmp_path):
    net, reductions = Net(np.random.default_rng(0)), ("ReduceMean", "ReduceMax", "ReduceSum")
    for _ in range(60):
        x = net.op("Conv", net.input(net.axis(1, 1), 16, 1), net.random(net.pick(1, 8), 16, 1))
        rank = 3
        for _ in range(net.between(2, 5)):
            axis = net.between(-rank, rank - 1)
            step = net.pick("Unsqueeze", "Transpose", *("reduce", "Gather") * (rank > 1))
            if step == "Transpose":
                x = net.op(step, x, perm=net.rng.permutation(rank).tolist())
            elif step == "Gather":
                x, rank = net.op(step, x, net.const(-1, np.int64), axis=axis), rank - 1
            elif step == "reduce":
                axes, keep = net.const([axis], np.int64), net.between(0, 1)
                x, rank = net.op(net.pick(*reductions), x, axes, keepdims=keep), rank - 1 + keep
            else:
                x, rank = net.op(step, x, net.const([axis], np.int64)), rank + 1
        net.outputs.append(x)
    model, outcome = lowered(proto := net.proto(), margin=100)
    reducing = [sum(n.op_type in reductions for n in g) for g in (model.graph, proto.graph.node)]
    assert reducing[0] < 0.75 * reducing[1]
    library = write_library(outcome.source, outcome.machine, tmp_path)
    sessions = session(model, library), session(model), session(proto, optimize=False)
    for feed in (net.feed() for _ in range(4)):
        for *got, wanted in zip(*(each.run(None, feed) for each in sessions), strict=True):
            for each in got:
                np.testing.assert_allclose(each, wanted, rtol=1e-4, atol=1e-4, strict=True)


def test_a_one_dimensional_layer_needs_no_transpose_of_an_axis_of_size_1():
    def build(net):
        x = net.op("Unsqueeze", net.input(net.axis(), net.axis(8)), net.const([1], np.int64))
        x = net.op("Conv", x, net.random(16, 1, 8))
        return net.op("Gather", x, net.const(0, np.int64), axis=2)

    model, _ = lowered(one_layer(build).proto())
    kinds = [node.op_type.partition("_")[0].removeprefix("Native") for node in model.graph]
    assert kinds == ["Unsqueeze", "Conv", "Gather"]


def test_a_gate_before_a_convolution_is_native_too():
    def build(net):
        x = net.op("Conv", net.input(1, 3, 8, 8), net.random(16, 3, 3, 3))
        gated = net.op("Mul", x, net.op("GlobalAveragePool", x))
        return net.op("Conv", gated, net.random(8, 16, 1, 1))

    model, _ = lowered(one_layer(build).proto())
    kinds = [node.op_type.partition("_")[0].removeprefix("Native") for node in model.graph]
    assert kinds == ["Transpose", "Conv", "ReduceMean", "Elementwise", "Conv", "Transpose"]


def test_what_is_rounded_to_whole_numbers_is_computed_in_float():
    def build(net):
        x = net.input(4, 64)
        steps = net.op("Ceil", net.op("Softmax", net.op("MatMul", x, net.random(64, 64))))
        return net.op("MatMul", steps, net.random(64, 64))

    model, _ = lowered(one_layer(build).proto(), margin=0)
    products = [node for node in model.graph if node.op_type.startswith("NativeMatmul")]
    formats = [node.attributes.get_ints("schedule")[0] for node in products]
    assert formats == [0, 4 if "int16" in MACHINE.isa.integers else 0]


def test_no_text_of_a_model_reaches_the_source():
    net = one_layer(lambda net: net.op("Relu", net.op("MatMul", net.input(2, 8), net.random(8, 8))))
    proto = net.proto()
    proto.graph.node[0].name = '"}; void harm() {} /*'
    model, outcome = lowered(proto)
    assert "harm" not in outcome.source
    assert [node.domain for node in ir.traversal.RecursiveGraphIterator(model.graph)] == [DOMAIN]
