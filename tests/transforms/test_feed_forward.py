"""Feed-forward blocks as convolutions, on generated graphs."""

import numpy as np
import pytest

from autotune.plugins.contracts import RewriteContract
from autotune.transforms.registry import TRANSFORMS
from tests.nets import Net, tensor
from tests.transforms.graph_checks import normalized
from tests.transforms.patterns import away_from_zero, either_order, gelu, pick

NAME = "feed_forward_convs"
FLAWS = ("read", "output", "softmax", "by_row", "two_inputs", "tied", "odd", "scaled", "skip")


def product(net, x, rows, columns, flat):
    weight, bias = net.normal(rows, columns, scale=rows**-0.5), away_from_zero(net, columns)
    if flat and pick(net, True, False):
        return net.op("Gemm", x, net.const(weight.T), *pick(net, [], [bias]), transB=1)
    y = net.op("MatMul", x, net.const(weight))
    return either_order(net, "Add", y, bias) if pick(net, True, False) else y


def block(seed, flaw=""):
    net, width = Net(seed=seed), 40 if flaw == "odd" else 32
    shape = ["n", 16] if flaw == "scaled" else pick(net, ["n", 16], ["n", 3, 16], ["n", "m", 2, 16])
    flat, tied = len(shape) == 2, net.matrix(16, width)
    wide = net.op("MatMul", "x", tied) if flaw == "tied" else product(net, "x", 16, width, flat)
    if flaw == "scaled":
        wide = net.op("Gemm", "x", tied, alpha=2.0)
    y = pick(
        net,
        lambda: gelu(net, wide, tanh=pick(net, True, False)),
        lambda: net.op("LeakyRelu", wide, alpha=0.3),
        lambda: net.op("PRelu", wide, away_from_zero(net, width)),
        lambda: net.op("Clip", wide, "", net.const(0.5)),
        lambda: net.op("Mul", net.op("Sigmoid", wide), product(net, "x", 16, width, flat)),
    )()
    if flaw == "softmax":
        y = net.op("Softmax", y)
    elif flaw == "by_row":
        y = net.op("Mul", y, away_from_zero(net, 2, *[1] * len(shape)))
    elif flaw == "two_inputs":
        y = net.op("Mul", y, product(net, net.op("ReduceMax", "x", axes=[0]), 16, width, flat))
    elif flaw == "skip":
        y = net.op("Add", y, net.op("Concat", "x", "x", axis=-1))
    outputs = [product(net, y, width, 48, flat and flaw != "by_row")]
    others = {"read": ("Neg", wide), "tied": ("MatMul", "x", tied)}
    outputs += [net.op(*others[flaw])] if flaw in others else [y] * (flaw == "output")
    model = net.model([tensor("x", shape)], [tensor(name, None) for name in outputs])
    sizes = [{"n": 1, "m": 1}, {"n": 5, "m": 3}] + [{"n": 0, "m": 2}] * (not flaw)
    return model, [{"x": net.normal(*(free.get(n, n) for n in shape))} for free in sizes]


@pytest.mark.parametrize("name", [NAME])
class TestFeedForward(RewriteContract):
    def matches(self, name):
        return (block(seed) for seed in range(30))

    def near_misses(self, name):
        return (block(seed, flaw) for flaw in FLAWS for seed in range(3))


def test_no_product_and_no_second_copy_of_its_weights_is_left():
    for seed in range(10):
        model = normalized(block(seed)[0])

        def weights(model=model):
            sizes = np.array([w.const_value.size for w in model.graph.initializers.values()])
            return sorted(sizes[sizes > 48])

        before = weights()
        assert len(TRANSFORMS[NAME](model, {}).sites) == 1
        assert not {"MatMul", "Gemm"} & {node.op_type for node in model.graph}
        assert weights() == before
