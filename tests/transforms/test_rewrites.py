"""The contract that every whole-graph rewrite keeps, on the real runtime."""

from __future__ import annotations

import numpy as np
import onnx
import pytest

from autotune.transforms.kernels.cases import OPERATORS
from autotune.transforms.registry import REWRITE
from tests.nets import FLOAT, Net, tensor
from tests.transforms.graph_checks import (
    Feed,
    assert_normal_form,
    assert_same_outputs,
    normalized,
    serialized,
)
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
def test_a_match_is_rewritten_and_stays_right(name: str) -> None:
    for seed in SEEDS:
        original, feeds = example(name, seed, hit=True)
        source = normalized(original)
        untouched, model, again = serialized(source), source.clone(), source.clone()
        outcome = REWRITE[name](model, {})
        assert outcome.sites and not outcome.declined, seed
        assert set(outcome.sites) <= {node.name for node in source.graph.all_nodes()}
        assert_normal_form(original, model)
        assert_same_outputs(original, model, feeds, optimize=seed % 2 == 0)
        assert REWRITE[name](again, {}) == outcome
        assert serialized(again) == serialized(model)
        assert serialized(source) == untouched
        if name != "absorb_projection":
            sites = [
                {node.name for node in each.graph.all_nodes() if node.op_type in OPERATORS}
                for each in (model, source)
            ]
            assert sites[0] <= sites[1]


@pytest.mark.parametrize("name", REWRITE)
def test_a_near_miss_is_declined_and_left_untouched(name: str) -> None:
    for seed in SEEDS[:12]:
        model = normalized(example(name, seed, hit=False)[0])
        before = serialized(model)
        outcome = REWRITE[name](model, {})
        assert outcome.declined and not outcome.sites, seed
        assert serialized(model) == before


@pytest.mark.parametrize("name", REWRITE)
def test_all_rewrites_in_turn_stay_right(name: str) -> None:
    for seed in SEEDS[:8]:
        original, feeds = example(name, 100 + seed, hit=seed > 1)
        model = normalized(original)
        for rewrite in REWRITE.values():
            rewrite(model, {})
        assert_normal_form(original, model)
        assert_same_outputs(original, model, feeds)
