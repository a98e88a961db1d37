"""Our rewrites keep the published contract, on generated graphs."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
import pytest

from autotune.plugins.contracts import RewriteContract
from autotune.plugins.contracts.rewrite import Example
from autotune.transforms.kernels.cases import OPERATORS
from autotune.transforms.registry import REWRITE
from tests.nets import FLOAT, Net, tensor
from tests.transforms.graph_checks import Feed, normalized
from tests.transforms.patterns import PATTERNS

SEEDS = range(24)


def example(name: str, seed: int, hit: bool) -> tuple[onnx.ModelProto, list[Feed]]:
    """Build a pattern, inside a branch for every third seed, and feeds of three sizes."""
    net = Net(seed=seed)
    made = PATTERNS[name](net, hit)
    inputs = [tensor("x", made.shape, made.dtype)]
    outputs = [onnx.helper.make_tensor_value_info(made.result, FLOAT, None)]
    model = net.model(inputs, outputs)
    if seed % 3 == 2:
        outer, branch = Net("outer_"), net.graph([], outputs)
        outer.op("If", outer.const(True, bool), out="y", then_branch=branch, else_branch=branch)
        model = outer.model(inputs, [onnx.helper.make_tensor_value_info("y", FLOAT, None)])
    feeds: list[Feed] = []
    for free in ({"n": 1, "m": 1}, {"n": 2, "m": 7}, {"n": 5, "m": 3}):
        shape = [free[size] if isinstance(size, str) else size for size in made.shape]
        x = net.normal(*shape) if made.dtype == FLOAT else net.rng.integers(*made.span, shape)
        feeds.append({"x": np.asarray(x)})
    return model, feeds


def test_every_rewrite_has_a_generator() -> None:
    assert set(PATTERNS) == set(REWRITE)


@pytest.mark.parametrize("name", REWRITE)
class TestRewrites(RewriteContract):
    def matches(self, name: str) -> Iterator[Example]:
        return (example(name, seed, hit=True) for seed in SEEDS)

    def near_misses(self, name: str) -> Iterator[Example]:
        return (example(name, seed, hit=False) for seed in SEEDS[:12])


@pytest.mark.parametrize("name", [name for name in REWRITE if name != "absorb_projection"])
def test_the_sites_of_kernels_keep_their_names(name: str) -> None:
    for seed in SEEDS:
        model = normalized(example(name, seed, hit=True)[0])
        before = {node.name for node in model.graph.all_nodes() if node.op_type in OPERATORS}
        REWRITE[name](model, {})
        assert {n.name for n in model.graph.all_nodes() if n.op_type in OPERATORS} <= before
