"""Joined layers give what their nodes give, with the library and without."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from autotune.native.compiler import write_library
from autotune.native.layer import DOMAIN, operator_name
from autotune.native.steps import Step, frees
from autotune.transforms.native.centering import set_centering
from autotune.transforms.native.stage import join
from tests.native import layers
from tests.native.layers import (
    HERE,
    MACHINE,
    Net,
    error,
    lowered,
    random_centering,
    random_net,
    random_schedule,
    session,
)
from tests.native.sequences import chain, joined, separable

pytestmark = layers.needs_kernels


def fast_session(model, outcome, folder, threads=1):
    return session(model, write_library(outcome.source, outcome.machine, folder), threads)


def operators(model):
    return [operator_name(node.op_type) for node in model.graph]


def new_net():
    net = Net(np.random.default_rng(0))
    return net, net.op("MatMul", net.input(net.axis(), net.axis(), 24), net.random(24, 24))


def test_random_chains_become_one_node_and_are_right_at_random_sizes(tmp_path):
    net = random_net([chain], 40, seed=0)
    # Some inner results are outputs too.
    inner = [node.output[0] for node in net.nodes[::7]]
    net.outputs += [name for name in inner if name not in net.outputs]
    model, outcome = joined(net.proto())
    assert operators(model) == ["NativeSequence"]
    sides = fast_session(model, outcome, tmp_path), session(model)
    reference = session(net.proto(), optimize=False)
    for feed in (net.feed() for _ in range(6)):
        for side in sides:
            for got, wanted in zip(side.run(None, feed), reference.run(None, feed), strict=True):
                assert error(got, wanted) < 2e-5


@pytest.mark.parametrize("formats", [["float"], ["int16", "w16", "int8"]])
def test_joining_keeps_each_layers_schedule_and_centering(formats, tmp_path):
    net = random_net([separable, layers.matmul, layers.toom_cook, layers.attention], 6, seed=0)
    found, rng = lowered(net.proto())[1].layers, np.random.default_rng(0)
    sites = {s: str(random_schedule(net, x, MACHINE.isa.widest, formats)) for s, x in found.items()}
    model, outcome = lowered(net.proto(), sites=sites, minimum_elements=1)
    set_centering(model, found, {s: random_centering(rng, each) for s, each in found.items()})
    apart = fast_session(model, outcome, tmp_path)
    outcome = join(model, outcome, HERE | {"join": True})
    assert outcome.source.count(".fused = 1") == 6
    together = fast_session(model, outcome, tmp_path, threads=2)
    for feed in (net.feed() for _ in range(2)):
        for got, wanted in zip(together.run(None, feed), apart.run(None, feed), strict=True):
            assert error(got, wanted) < 1e-6


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_threads_that_keep_their_scratch_give_the_bits_of_a_fresh_session(threads, tmp_path):
    net = random_net([separable, layers.matmul, layers.attention], 3, seed=1)
    model, outcome = lowered(net.proto(), threads=threads, minimum_elements=1)
    outcome = join(model, outcome, HERE | {"join": True})
    feeds = [net.feed() for _ in range(3)]
    wanted = [fast_session(model, outcome, tmp_path).run(None, feed) for feed in feeds]
    shared = fast_session(model, outcome, tmp_path, threads)
    with ThreadPoolExecutor(3) as pool:
        results = [*pool.map(lambda feed: shared.run(None, feed), feeds * 10)]
    for outputs, expected in zip(results, wanted * 10, strict=True):
        for got, own in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(got, own)


def test_a_depthwise_result_that_others_read_is_not_fused():
    net = random_net([separable], 1, seed=0)
    net.outputs.append(net.nodes[-2].output[0])
    assert ".fused = 1" not in joined(net.proto())[1].source


def test_other_nodes_end_a_sequence_and_excluded_ones_stay():
    net, x = new_net()
    x = net.op("Reshape", net.op("Softmax", x), net.const([-1, 24], "int64"))
    x = net.op("CumSum", x, net.const(0, "int64"))
    x = net.op("Softmax", net.op("MatMul", x, net.random(24, 8)))
    net.outputs.append(excluded := net.op("Concat", x, x, axis=0))
    model, _ = joined(net.proto(), sites={excluded: "stock"})
    assert operators(model) == ["NativeSequence", "Reshape", "CumSum", "NativeSequence", "Concat"]


@pytest.mark.parametrize("move", ["Gather", "Squeeze", "Reshape", "Split", "Concat"])
def test_moves_fail_on_the_sizes_on_which_the_runtime_fails(move, tmp_path):
    net, x = new_net()
    given = {"Gather": -3, "Squeeze": [1], "Reshape": [0, -1, 48], "Split": [3]}
    other = net.const(given[move], "int64") if move in given else net.input(net.axis(), 2, 24)
    y = net.op(move, x, other, **({"axis": 1} if move in ("Gather", "Split", "Concat") else {}))
    net.outputs.append(net.op("Softmax", y))
    model, outcome = joined(net.proto())
    assert operators(model) == ["NativeSequence"]
    fast, reference, failed = fast_session(model, outcome, tmp_path), session(net.proto()), 0
    for first, second in np.ndindex(3, 5):
        if move == "Concat" and second and not first:
            continue  # The runtime accepts this, and leaves a part of its output unwritten.
        feed = {name: np.ones((2, 2, 24), np.float32) for name in net.inputs}
        feed["x0"] = np.ones((first, second, 24), np.float32)
        try:
            (wanted,) = reference.run(None, feed)
        except (Fail, InvalidArgument, RuntimeException):
            failed += 1
            if first and second:
                with pytest.raises(Fail, match="wrong shape"):
                    fast.run(None, feed)
        else:
            assert error(fast.run(None, feed)[0], wanted) < 1e-6, (first, second)
    assert 0 < failed < 15


def test_a_tensor_lives_as_long_as_any_view_of_it():
    steps = [
        Step("compute", (~0,)),
        Step("view", (0,)),
        Step("reshape", (1,)),
        Step("compute", (~0,)),
        Step("concat", (2, 3)),
        Step("compute", (4,), output=0),
    ]
    assert frees(steps) == [[], [], [], [], [0, 1, 2, 3], [4]]


def test_without_prefetch_no_schedule_fetches_ahead():
    net, x = new_net()
    net.outputs.append(x)
    distances = [
        node.attributes.get_ints("schedule")[5]
        for prefetch in (True, False)
        for node in lowered(net.proto(), prefetch=prefetch)[0].graph
        if node.domain == DOMAIN
    ]
    assert distances == [2048, 0]
