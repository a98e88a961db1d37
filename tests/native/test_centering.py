"""Fitting a layer's rounding to its usual input."""

import numpy as np
import pytest

from autotune.builder.child.centering_job import collect_centering
from autotune.native.compiler import write_library
from autotune.transforms.native.centering import set_centering
from tests.native import layers
from tests.native.layers import Net, lowered, session
from tests.native.test_kernels import branched

pytestmark = layers.needs_kernels
CHANNELS = 160


def product(net):
    return net.op("MatMul", net.input(48, CHANNELS), net.random(CHANNELS, 32))


def convolution(net):
    x = net.op("Transpose", net.input(1, 7, 8, CHANNELS), perm=[0, 3, 1, 2])
    return net.op("Conv", x, net.random(32, CHANNELS, 3, 3), pads=[1] * 4)


def errors(build, schedule, usual, other, folder):
    """Give the errors on the `other` kind of input, without and with a fit to the `usual` one."""
    net = Net(np.random.default_rng(0))
    net.outputs.append(build(net))
    feeds = [{"x0": kind(net.feed()["x0"]).astype(np.float32)} for kind in (usual, usual, other)]
    (layer,) = (each for each in lowered(net.proto())[1].layers.values() if each.has_weights)
    model, outcome = lowered(net.proto(), layers={layer.label: schedule})
    library = write_library(outcome.source, outcome.machine, folder)
    (wanted,) = session(net.proto()).run(None, feeds[2])

    def error():
        (got,) = session(model, library).run(None, feeds[2])
        return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)

    before = error()
    set_centering(model, outcome.layers, collect_centering(model, outcome.layers, feeds[:2], 1))
    return before, error()


def offset(x):
    return x + 10 * np.cos(np.arange(CHANNELS))


def with_outliers(x):
    return x * np.where(np.arange(CHANNELS) % 80, 1, 60)


@pytest.mark.parametrize("kind", [offset, with_outliers])
@pytest.mark.parametrize(
    ("build", "schedule"),
    [
        (product, "int16"),
        (product, "int8"),
        (convolution, "int8"),
        (convolution, "int16 transform=4"),
    ],
)
def test_offsets_and_outlying_channels_round_less(build, schedule, kind, tmp_path):
    before, after = errors(build, schedule, kind, kind, tmp_path)
    assert after < before / 1.8


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_inputs_of_another_size_and_without_the_offset_round_as_before(size, tmp_path):
    before, after = errors(product, "int16", offset, lambda x: size * x, tmp_path)
    assert after != before
    assert after < 1.1 * before


def test_a_layer_that_would_not_gain_is_left_as_it_is(tmp_path):
    before, after = errors(product, "int16", np.asarray, np.asarray, tmp_path)
    assert after == before


def test_a_layer_in_a_branch_is_fitted_to_the_feeds_that_take_it():
    net = branched()
    model, outcome = lowered(net.proto())
    feeds = [{"x0": net.rng.normal(5, 1, (1, 16, 700)).astype(np.float32)}]
    (own,) = collect_centering(model, outcome.layers, feeds, 1).values()
    np.testing.assert_allclose(np.divide(own.direction, own.factors), 0.25, rtol=0.15)
