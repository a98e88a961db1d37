"""The rewrites of slow operators keep the published contract, also at extreme values."""

from __future__ import annotations

import numpy as np
import pytest

from autotune.plugins.contracts import RewriteContract
from autotune.transforms.operators.registry import TRANSFORMS
from tests.transforms.graph_checks import normalized, operators, run, serialized
from tests.transforms.slow_operators import (
    IMAGE,
    MATCHES,
    NEAR_MISSES,
    Example,
    conv,
    pruned_block,
    single,
    weight,
)

EXTREMES = [0, -0.0, np.nan, np.inf, -np.inf, 1e-8, 1e-3, 1, 15, 30, 80, 1e9]


@pytest.mark.parametrize("name", TRANSFORMS)
class TestOperators(RewriteContract):
    def matches(self, name):
        return (example.built() for example in MATCHES[name]())

    def near_misses(self, name):
        return (example.built() for example in NEAR_MISSES[name])


def both(name, example, x):
    """Give the original's result and the rewritten model's, as the runtime optimizes it."""
    original = example.built()[0]
    model = normalized(original)
    assert TRANSFORMS[name](model, {}).sites
    feeds = [{"x": np.asarray(x, np.float32)}]
    return run(original.SerializeToString(), feeds)[0][0], run(serialized(model), feeds, True)[0][0]


@pytest.mark.parametrize(
    "example",
    [
        single("PRelu", IMAGE, weight(16, 1, 1)),
        single("PRelu", IMAGE, weight(24)),
        *(single(op_type, IMAGE) for op_type in ("Softplus", "Mish", "Elu")),
        *(single("Pow", IMAGE, exponent) for exponent in (0.5, -0.5, 1.5, -1.0, -3.0, 4.0)),
    ],
)
def test_activations_are_right_element_by_element_at_extreme_values(example):
    x = np.broadcast_to([*EXTREMES, *np.negative(EXTREMES)], (1, 16, 2, 24))
    expected, got = both("fast_activations", example, x)
    # Elu subtracts 1 from an exponential, in the original too.
    floor = 2e-7 if example.built()[0].graph.node[0].op_type == "Elu" else 1e-36
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=floor)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_cubic_resize_spreads_a_bad_pixel_no_further(value):
    x = weight(2, 16, 12, 24)
    x[0, 3, 5, 5] = value
    expected, got = both(
        "fast_resizes", single("Resize", IMAGE, None, [1, 1, 2, 2], mode="cubic"), x
    )
    assert 0 < (~np.isfinite(expected)).sum() < 100
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_added_channels_turn_no_infinity_into_nan():
    def make(net):
        return conv(net, net.op("Tanh", conv(net, "x", 18, 30)), 30, 4)

    x = weight(1, 18, 4, 4)
    x[0, 1, 2, 2] = np.inf
    expected, got = both("pad_channels", Example((1, 18, 4, 4), make), x)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_pruned_block_stays_wide_throughout_and_keeps_its_layers_names():
    model = normalized(Example(("n", 3, "m", 9), pruned_block).built()[0])
    names = [node.name for node in model.graph if node.op_type == "Conv"]
    TRANSFORMS["pad_channels"](model, {})
    convs = [node for node in model.graph if node.op_type == "Conv"]
    assert [node.name for node in convs] == names
    assert [node.inputs[1].shape[0] for node in convs] == [32, 48, 48, 5, 48, 32, 19]
    assert "Gather" not in operators(model)


def test_masked_classes_get_no_weight_and_a_zero_vector_stays_zero():
    x = weight(1, 16, 4, 24) * 300
    x[:, :5] = -np.inf
    np.testing.assert_allclose(
        *both("fast_softmax", single("Softmax", IMAGE, axis=1), x), atol=1e-6
    )
    _, got = both("fast_reductions", single("LpNormalization", IMAGE, axis=1), np.zeros_like(x))
    assert not got.any()
