"""The rewrites that skip padding are right for any mask, and offered only where they hold."""

import json

import numpy as np
import pytest

from autotune.spec import Spec
from autotune.study.inspection import inspect
from autotune.transforms.registry import PADDING
from tests.nets import INT64, Net, tensor
from tests.support import save, save_feeds
from tests.transforms.graph_checks import (
    assert_normal_form,
    assert_same_outputs,
    normalized,
    run,
    serialized,
)

TRIM = {"mask": "mask"}


def encoder(output, low=-3.4e38):
    """Two layers of masked attention, which end in one row, in all rows or in their plain mean."""
    net = Net()
    x = net.op("Gather", net.const(net.normal(50, 12)), "ids")
    gaps = net.op("Sub", net.const(1), net.op("Cast", "mask", to=1))
    bias = net.op("Mul", net.op("Unsqueeze", gaps, net.ints(1, 2)), net.const(low))
    for _ in range(2):
        sizes = net.op("Concat", net.op("Shape", "ids"), net.ints(3, 4), axis=0)
        q, k, v = (
            net.op("Transpose", net.op("Reshape", net.dense(x, 12, 12), sizes), perm=perm)
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = net.op("Add", net.op("Div", net.op("MatMul", q, k), net.const(2)), bias)
        mixed = net.op("MatMul", net.op("Softmax", scores, axis=-1), v)
        mixed = net.op("Transpose", mixed, perm=[0, 2, 1, 3])
        x = net.op("Add", x, net.op("Reshape", mixed, net.ints(0, 0, 12)))
    if output == "first":
        net.op("Gather", x, net.const(0, np.int64), axis=1, out="y")
    elif output == "mean":
        net.op("ReduceMean", x, axes=[1], keepdims=0, out="y")
    else:
        net.op("Tanh", x, out="y")
    inputs = [tensor(name, ["n", "m"], INT64) for name in ("ids", "mask")]
    return net.model(inputs, [tensor("y", ["n", "m", 12] if output == "rows" else ["n", 12])])


def feeds(*masks):
    rng = np.random.default_rng(0)
    return [{"ids": rng.integers(0, 50, np.shape(m)), "mask": np.array(m)} for m in masks]


ANY_MASK = feeds(
    [[1]],
    [[1, 1, 1]],
    [[1, 0, 0, 0]],
    [[1, 1, 0, 0, 0], [1, 0, 1, 0, 0]],
    [[0, 0, 1, 1, 0]],
    [[1, 1, 0, 0], [0, 0, 0, 0]],
)


@pytest.mark.parametrize("low", [-3.4e38, -10000])
@pytest.mark.parametrize(
    ("name", "output"), [("trim_padding", "first"), ("skip_masked_keys", "rows")]
)
def test_it_is_right_for_any_mask(name, output, low):
    original = encoder(output, low)
    model = normalized(original)
    assert len(PADDING[name](model, TRIM).sites) == (1 if name == "trim_padding" else 2)
    assert_normal_form(original, model)
    for optimize in (False, True):
        assert_same_outputs(original, model, ANY_MASK, optimize=optimize)


def test_padded_rows_become_zeros_only_where_they_are_ignored():
    original = encoder("rows")
    model, feed = normalized(original), ANY_MASK[3:4]
    assert "a row for each" in PADDING["trim_padding"](model, TRIM).declined
    PADDING["trim_padding"](model, TRIM | {"ignored": json.dumps(["y"])})
    assert_normal_form(original, model)
    ((expected,),), ((actual,),) = (
        run(original.SerializeToString(), feed),
        run(serialized(model), feed),
    )
    np.testing.assert_allclose(actual[:, :3], expected[:, :3], atol=1e-5)
    assert actual.shape == expected.shape and not actual[:, 3:].any()


@pytest.mark.parametrize(
    ("output", "last", "offered"),
    [
        ("first", 0, {"trim_padding", "skip_masked_keys"}),
        ("mean", 0, {"skip_masked_keys"}),
        ("first", 1, set()),
    ],
)
def test_they_need_padded_feeds_and_a_mask_that_holds(tmp_path, output, last, offered):
    inputs = save_feeds(feeds(*[[[1, 1, last]]] * 4), tmp_path / "in")
    found = inspect(Spec(model=save(encoder(output), tmp_path), inputs=inputs, space=["fusion"]))
    assert {knob.name for knob in found.knobs if knob.included} & PADDING.keys() == offered
