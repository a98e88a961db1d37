"""A decoder's step, with rotary positions, grouped heads and a cache."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
import pytest

from autotune.plugins.contracts import RewriteContract
from autotune.plugins.contracts.rewrite import Example
from autotune.transforms.attention.fuse import fuse_attention
from autotune.transforms.attention.rotary import fuse_rotary
from tests.nets import FLOAT, INT64, Net, tensor
from tests.transforms.attention_nets import HEADS, LOWEST, SIZE, WIDTH, repeated, split_heads
from tests.transforms.graph_checks import (
    Feed,
    assert_normal_form,
    assert_same_outputs,
    normalized,
    operators,
)

SHARED = 2


def tables(net: Net, kind: str) -> list[str]:
    """Make cos and sin: "computed", "stored" in a table, or with halves that are "unequal"."""
    rates = net.rng.uniform(0, 1, SIZE // 2)
    if kind == "computed":
        at = net.op("Cast", net.op("Unsqueeze", "positions", net.ints(2)), to=FLOAT)
        angles = net.op("Mul", at, net.const(rates))
        angles = net.op("Concat", angles, angles, axis=-1)
        rows = [net.op(name, angles) for name in ("Cos", "Sin")]
    else:
        known = np.arange(16)[:, None] * np.append(rates, rates + (kind == "unequal"))
        rows = [net.op("Gather", net.const(f(known)), "positions") for f in (np.cos, np.sin)]
    return [net.op("Unsqueeze", each, net.ints(1)) for each in rows]


def rotated(net: Net, x: str, cos: str, sin: str, sign: str) -> str:
    low = net.op("Slice", x, net.ints(0), net.ints(SIZE // 2), net.ints(3))
    high = net.op("Slice", x, net.ints(SIZE // 2), net.ints(2**63 - 1), net.ints(-1))
    swapped = net.op("Concat", net.op(sign, high), low, axis=-1)
    return net.op("Add", net.op("Mul", x, cos), net.op("Mul", sin, swapped))


def decoder(table: str = "computed", sign: str = "Neg") -> onnx.ModelProto:
    """Like PyTorch's default exporter, it takes the length of the repeated heads from the mask."""
    net = Net()
    cos, sin = tables(net, table)
    q, k, v = (
        net.op("Transpose", split_heads(net, "x", count), perm=[0, 2, 1, 3])
        for count in (HEADS, SHARED, SHARED)
    )
    k = net.op("Concat", "past_keys", rotated(net, k, cos, sin, sign), axis=-2, out="keys")
    v = net.op("Concat", "past_values", v, axis=-2, out="values")
    k, v = (repeated(net, each, SHARED, net.op("Shape", "mask", start=3)) for each in (k, v))
    k = net.op("Transpose", k, perm=[0, 1, 3, 2])
    scores = net.op("Add", net.op("MatMul", rotated(net, q, cos, sin, sign), k), "mask")
    net.op("MatMul", net.op("Softmax", scores), v, out="y")
    inputs = [
        tensor("x", ["batch", "new", WIDTH]),
        tensor("positions", ["rows", "positions"], INT64),
        tensor("mask", ["masks", 1, "queries", "total"]),
        *(tensor(name, ["batch", SHARED, "past", SIZE]) for name in ("past_keys", "past_values")),
    ]
    return net.model(inputs, [tensor(name, [None] * 4) for name in ("y", "keys", "values")])


def step(batch: int, past: int, new: int, positions: int | None = None) -> Feed:
    net, at = Net(seed=new), past + np.arange(new if positions is None else positions)
    hidden = np.arange(past + len(at)) > at[:, None]
    return {
        "x": net.normal(batch, new, WIDTH),
        "positions": at[None],
        "mask": np.where(hidden, LOWEST, 0).astype(np.float32)[None, None],
        "past_keys": net.normal(batch, SHARED, past, SIZE),
        "past_values": net.normal(batch, SHARED, past, SIZE),
    }


# In the last, one token broadcasts over three positions, and its value over three keys.
STEPS = [step(1, 0, 4), step(2, 5, 1), step(2, 3, 2), step(2, 3, 0), step(1, 0, 1, positions=3)]


@pytest.mark.parametrize("name", ["fuse_rotary"])
class TestContract(RewriteContract):
    def matches(self, name: str) -> Iterator[Example]:
        return ((decoder(table), STEPS) for table in ("computed", "stored"))

    def near_misses(self, name: str) -> Iterator[Example]:
        return ((model, STEPS) for model in (decoder("unequal"), decoder(sign="Abs")))


@pytest.mark.parametrize("form", ["standard", "plain"])
def test_a_step_stays_right_and_repeats_no_head(form: str) -> None:
    original = decoder()
    model = normalized(original)
    assert len(fuse_rotary(model, {}).sites) == 2 and fuse_attention(model, {"form": form}).sites
    assert_normal_form(original, model)
    assert_same_outputs(original, model, STEPS, optimize=True)
    expanded = [n.outputs[0].shape for n in model.graph.all_nodes() if n.op_type == "Expand"]
    assert all(len(shape) < 5 for shape in expanded) and "Neg" not in operators(model)
