"""A tie's account of its slowest layers."""

import pytest

import autotune
from autotune.builder.child.peak_rates import PeakRates
from autotune.evaluate.roofline import hot_layers
from autotune.measure.replies import NodeRun
from autotune.model.case import Case
from autotune.report.wording import hot_layer
from autotune.space.evidence import Site
from tests.nets import Net, tensor
from tests.support import save

RATES = PeakRates(multiply_adds=1e9, copies=((1, 1e9), (2**30, 1e9)))


def test_layers_of_one_size_are_held_against_arithmetic_or_memory():
    product = "FusedMatMul", "CPU", 1.25e-3, ((100, 100),), ((100, 100),)
    events = [
        NodeRun("first", *product),
        NodeRun("second", *product),
        NodeRun("sort", "TopK", "CPU", 2e-3, ((40_000,), (1,)), ((5_000,), (4_999,))),
        NodeRun("memory", "LSTM", "CPU", 0.5e-3, ((9, 1, 8),), ((9, 1, 8),)),
    ]
    sites = {"strassen": [Site("first", Case("MatMul", (1, 100, 100), (100, 100)), 1, ("1",))]}
    assert [hot_layer(layer) for layer in hot_layers(events * 3, RATES, sites)] == [
        "50% FusedMatMul 100x100 (2 nodes) at 80% of the speed that arithmetic allows; "
        "kernels: strassen",
        "40% TopK 40000 (1 node) at 10% of the speed that memory allows; no kernel",
        "10% LSTM 9x1x8 (1 node); no kernel",
    ]


def test_a_node_too_short_for_the_profiler_is_held_against_no_limit():
    (layer,) = hot_layers([NodeRun("relu", "Relu", "CPU", 9e-6, ((8,),), ((8,),))], RATES, {})
    assert layer.of_limit is None


def test_a_tie_names_the_slow_layer_that_has_no_kernel(tmp_path):
    net, shape = Net(), [64, 4096]
    net.op("Atan", net.op("Tan", "x"), out="y")
    model = save(net.model([tensor("x", shape)], [tensor("y", shape)]), tmp_path)
    settings = {"space": ["fusion", "kernels"], "threads": 1, "out": tmp_path / "study"}
    report = autotune.tune(model, quiet=True, **settings)

    assert report.verdict == "tie"
    layers = report.hotspots.layers
    assert {layer.name for layer in layers} == {"Atan 64x4096", "Tan 64x4096"}
    assert sum(layer.share for layer in layers) == pytest.approx(1)
    assert "has no kernel" in report.advice[0] and "resume" not in " ".join(report.advice)
    assert hot_layer(layers[0]) in (report.bundle / "report.html").read_text("utf-8")
