"""Biases fold into the layers behind a LayerNormalization."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from autotune.plugins.contracts import RewriteContract
from autotune.plugins.contracts.rewrite import Example
from autotune.transforms.attention.norm_bias import fold_norm_bias
from tests.nets import Net, tensor
from tests.transforms.graph_checks import normalized, operators

WIDTH = 24


def block(*, shift: bool = True, residual: bool = False, axis: int = -1) -> Example:
    """Two layers read the normalization, one of them with a bias."""
    net = Net()
    affine = [net.const(net.normal(WIDTH)) for _ in range(1 + shift)]
    rows = net.op("LayerNormalization", "x", *affine, axis=axis)
    gate = net.op("MatMul", rows, net.matrix(WIDTH, WIDTH))
    mixed = net.op("Mul", net.dense(rows, WIDTH, WIDTH), gate)
    net.op("Add", mixed, rows if residual else "x", out="y")
    model = net.model([tensor("x", ["n", 3, WIDTH])], [tensor("y", ["n", 3, WIDTH])])
    x = net.normal(2, 3, WIDTH)
    # Rows with a mean, and constant rows, which normalize to zeros.
    return model, [{"x": each} for each in (x, x + 10, x * 0, x[:0])]


@pytest.mark.parametrize("name", ["fold_norm_bias"])
class TestContract(RewriteContract):
    def matches(self, name: str) -> Iterator[Example]:
        return iter([block(), block(shift=False)])

    def near_misses(self, name: str) -> Iterator[Example]:
        return iter([block(residual=True), block(axis=1)])


def test_the_bias_is_gone_and_nothing_is_added() -> None:
    model = normalized(block()[0])
    fold_norm_bias(model, {})
    assert operators(model) == ["LayerNormalization", "MatMul", "MatMul", "Mul", "Add"]
