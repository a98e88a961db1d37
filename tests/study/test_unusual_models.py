"""Models of unusual kinds that tools are reported to break get a right champion."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

from autotune.transforms.operators import registry as operators
from autotune.transforms.pipeline import Pipeline
from autotune.transforms.registry import REWRITE
from tests.later_cases import Case
from tests.nets import INT64, Net, tensor
from tests.study.test_cases import agree
from tests.study.test_later_cases import tune
from tests.support import save
from tests.transforms.graph_checks import assert_same_outputs

FEEDS = 8


def several(net, op_type, inputs, outputs, **attributes):
    net.nodes.append(helper.make_node(op_type, inputs, outputs, op_type, **attributes))


def ragged_recurrent(width=96):
    """A bidirectional LSTM and then a GRU, over a padded batch with its lengths."""
    net = Net()

    def layer(op_type, x, inputs, gates, sides, **attributes):
        shapes = [(gates * width, inputs), (gates * width, width), (2 * gates * width,)]
        weights = [net.const(net.normal(sides, *shape, scale=width**-0.5)) for shape in shapes]
        y = net.op(op_type, x, *weights, "lengths", hidden_size=width, **attributes)
        return net.op("Reshape", net.op("Transpose", y, perm=[0, 2, 1, 3]), net.ints(0, 0, -1))

    def feed(source, *lengths):
        x = source.normal(max(lengths), len(lengths), width)
        return {"x": x, "lengths": np.array(lengths, np.int32)}

    both = layer("LSTM", "x", width, 4, 2, direction="bidirectional")
    net.op("Identity", layer("GRU", both, 2 * width, 3, 1, linear_before_reset=1), out="y")
    shape = ["steps", "batch", width]
    inputs = [tensor("x", shape), tensor("lengths", ["batch"], TensorProto.INT32)]
    feeds = [feed(net, 12, *net.rng.integers(3, 12, 3)) for _ in range(FEEDS)]
    later = [feed(net, 70, 1, 33), feed(net, 3), feed(net, 2, 5, 9, 1, 4, 9)]
    return Case(net.model(inputs, [tensor("y", shape)]), feeds, later)


def float64_neighbours(columns=8):
    """A Scan over a table near 1e8, where float32 cannot tell rows apart, and a string column."""
    net, body, double = Net(), Net("body_"), TensorProto.DOUBLE
    colours = ["red", "grün", "青"]
    labels = {"keys_strings": colours, "values_int64s": [1, 2, 3], "default_int64": 0}
    code = net.op("LabelEncoder", "colour", domain="ai.onnx.ml", **labels)
    x = net.op("Add", "x", net.op("Cast", code, to=double))
    gap = body.op("ReduceSumSquare", body.op("Sub", "queries", "row"), axes=[1], keepdims=0)
    carried = (
        tensor(n, [None, columns], double) for n in ("queries", body.op("Identity", "queries"))
    )
    graph = body.graph(
        [next(carried), tensor("row", [columns], double)],
        [next(carried), tensor(gap, [None], double)],
    )
    table = net.const(1e8 + net.rng.standard_normal((60, columns)), np.float64)
    several(net, "Scan", [x, table], ["unused", "gaps"], body=graph, num_scan_inputs=1)
    gaps = net.op("Transpose", "gaps", perm=[1, 0])
    several(net, "TopK", [gaps, net.ints(3)], ["distance", "index"], largest=0)
    model = net.model(
        [tensor("x", ["n", columns], double), tensor("colour", ["n", 1], TensorProto.STRING)],
        [tensor("distance", ["n", 3], double), tensor("index", ["n", 3], INT64)],
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))

    def feed(source, rows):
        x = 1e8 + source.rng.standard_normal((rows, columns))
        return {"x": x, "colour": source.rng.choice([*colours, ""], (rows, 1))}

    return Case(model, [feed(net, 16) for _ in range(FEEDS)], [feed(net, 1), feed(net, 50)])


def passthrough_outputs():
    """A CNN that also returns an input, a weight, and its result under a second name."""
    net, yes, no = Net(), Net("yes_"), Net("no_")
    x = net.op("Mul", net.op("Cast", "x", to=TensorProto.FLOAT), net.const(1 / 255))
    for channels in (3, 96, 96):
        x = net.conv(net.op("Transpose", x, perm=[0, 3, 1, 2]), channels, 96)
        x = net.op("Relu", net.op("Transpose", x, perm=[0, 2, 3, 1]))
    x = net.dense(x, 96, 1)
    net.op(
        "If",
        net.op("Equal", net.op("Gather", net.op("Shape", x), net.ints(3)), net.ints(1)),
        out="y",
        then_branch=yes.graph([], [tensor(yes.op("Squeeze", x, yes.ints(3)), None)]),
        else_branch=no.graph([], [tensor(no.op("Identity", x), None)]),
    )
    net.op("Identity", "y", out="y_again")
    frame, anchors = tensor("frame", [1], INT64), tensor(net.const(net.normal(9, 2)), [9, 2])
    model = net.model(
        [tensor("x", [1, 40, 40, 3], TensorProto.UINT8), frame],
        [tensor("y", [1, 40, 40]), tensor("y_again", [1, 40, 40]), frame, anchors],
    )

    pixels = net.rng.integers(0, 256, (1, 40, 40, 3), np.uint8)
    return Case(model, [{"x": pixels, "frame": np.array([7])}])


@pytest.mark.slow
def test_padded_steps_of_a_recurrent_model_stay_zero_at_other_lengths(tmp_path):
    case = ragged_recurrent()
    report, champion, reference = tune(
        case, tmp_path, quality="close", trials=2, space="quantization", set={"quantize": "dynamic"}
    )
    assert any("quantize" in row.knobs for row in report.history)
    for feed in case.later:
        (y,) = champion.run(None, feed)
        agree(reference.run(None, feed), [y], 0.05)
        assert not y[np.arange(len(y))[:, None] >= feed["lengths"]].any()


@pytest.mark.slow
def test_a_float64_model_keeps_its_neighbours(tmp_path):
    case = float64_neighbours()
    report, champion, reference = tune(case, tmp_path, quality="close")
    assert report.verdict in ("improved", "tie")
    for feed in case.later:
        agree(reference.run(None, feed), champion.run(None, feed), 1e-9)


def test_a_rebuilt_model_keeps_outputs_that_are_inputs_weights_or_copies(tmp_path):
    case = passthrough_outputs()
    transforms = {name: {} for name in REWRITE | operators.TRANSFORMS}
    site = [node.name for node in case.model.graph.node if node.op_type == "Conv"][-1]
    tiled = {site: ("toom_cook", "2x2", (1, 96, 40, 40))}
    model, outcomes = Pipeline(save(case.model, tmp_path)).build(transforms, tiled)
    assert outcomes["toom_cook"].sites == (site,)
    assert ir.to_proto(model).graph.output == case.model.graph.output
    assert_same_outputs(case.model, model, case.feeds, optimize=True)


@pytest.mark.slow
def test_a_spectrum_is_not_held_to_the_runtimes_own_leak_of_an_offset(tmp_path):
    net = Net()
    step, window = net.const(160, np.int64), net.const(np.hanning(400))
    parts = net.op("STFT", "x", step, window, net.const(400, np.int64))
    power = net.op("ReduceSumSquare", parts, axes=[3], keepdims=0)
    net.op("Log", net.op("Add", power, net.const(1.0)), out="y")
    model = net.model([tensor("x", [1, "samples", 1])], [tensor("y", [1, "frames", 201])])
    feeds = [{"x": net.normal(1, 8000, 1)} for _ in range(FEEDS)]
    report = tune(Case(model, feeds), tmp_path)[0]
    assert "fourier_matmul" in [change.knob for change in report.changes]
    assert any("offset" in caveat for caveat in report.quality.assumptions)
