"""Mixed precision and calibration, in whole studies and in their parts."""

from __future__ import annotations

import json
import time
from pathlib import Path

import numpy as np
import pytest
from pydantic import TypeAdapter

import autotune
from autotune.builder.child.build_jobs import build_recipe
from autotune.builder.child.model_jobs import read_facts
from autotune.builder.child.sensitivity import SensitivityProbe
from autotune.builder.processes import open_processes
from autotune.errors import InputError
from autotune.model.calibration import Calibration, Ranges
from autotune.model.feeds import Feed, divide
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.space.precision import Group, Ranking, costliest_first
from autotune.space.recipe import Recipe
from autotune.targets.target import Target
from autotune.transforms.quantization.scheme import Scheme
from tests.cases import Case, write
from tests.nets import ROWS, WIDTH, Net, rows
from tests.transforms.graph_checks import normalized

SETTINGS = {"quality": "close", "objective": "size", "space": "quantization", "threads": 1}


def one_fragile_layer() -> Case:
    """The model takes away most of what MatMul_2 computes, but none of its rounding."""
    net = Net()
    x = net.op("Relu", net.op("MatMul", "x", net.matrix()))
    large = net.normal(WIDTH, WIDTH, scale=5)
    almost = net.const(large + net.normal(WIDTH, WIDTH, scale=WIDTH**-0.5))
    product = net.op("MatMul", x, almost)
    # An operator that quantization does not know, so this copy stays exact.
    exact = net.op("Einsum", x, net.const(large), equation="ij,jk->ik")
    net.mlp(net.op("Sub", product, exact), out="y")
    feeds = [{"x": net.normal(ROWS, WIDTH)} for _ in range(12)]
    return Case(net.model([rows("x")], [rows("y")]), feeds)


@pytest.fixture(scope="module")
def folder(tmp_path_factory) -> Path:
    path = tmp_path_factory.mktemp("fragile")
    write(one_fragile_layer(), path)
    return path


def tune(folder: Path, out: str, **settings):
    model = folder / "model.onnx"
    return autotune.tune(model, inputs=folder, trials=1, out=folder / out, **SETTINGS, **settings)


@pytest.fixture(scope="module")
def report(folder: Path):
    return tune(folder, "first", save_calibration=folder / "saved.json")


def test_the_first_trial_keeps_just_the_fragile_layer_in_float(report) -> None:
    assert report.verdict == "improved" and report.trials == {"measured": 1}
    (kept,) = report.precision.float_nodes
    assert kept.node == "MatMul_2" and "causes an error of" in kept.reason
    assert report.precision.quantized_nodes == 3
    assert report.precision.ranking_seconds is not None


def test_the_bundle_rebuilds_to_the_same_bytes(report, folder: Path, tmp_path: Path) -> None:
    recipe = TypeAdapter(Recipe).validate_json((report.bundle / "recipe.json").read_bytes())
    with open_processes(Target.named("cpu", {}, 1)) as processes:
        model, out = processes.run(read_facts, folder / "model.onnx"), tmp_path / "again.onnx"
        built = processes.run(build_recipe, model, recipe, out, report.bundle / "calibration.json")
        with pytest.raises(InputError, match="needs calibration"):
            processes.run(build_recipe, model, recipe, out)
    assert built.file.sha256 == report.champion_sha256


def test_loaded_ranges_are_used_in_place_of_the_feeds(report, folder: Path) -> None:
    # Another seed calibrates on other feeds, so only the file can give the same bytes.
    again = tune(folder, "second", seed=1, load_calibration=folder / "saved.json")
    assert again.champion_sha256 == report.champion_sha256


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        ("{", "not a calibration file"),
        (json.dumps({"model": "m", "ranges": {}, "version": 2}), "version"),
        (json.dumps({"model": "m", "ranges": {"../up": {}}}), "not a calibration file"),
        (json.dumps({"model": "other", "ranges": {}}), "another model"),
    ],
)
def test_a_bad_calibration_file_is_named(tmp_path: Path, content: str | None, message: str) -> None:
    if content:
        (tmp_path / "ranges.json").write_text(content)
    with pytest.raises(InputError, match=message):
        Calibration.read(tmp_path / "ranges.json", "m")


def test_calibration_never_sees_a_held_out_feed() -> None:
    every = [Feed(str(i), {"x": np.array([i])}) for i in range(48)]
    feeds = divide(every, search_limit=24, seed=0, made_up=False, notices=())
    assert len(feeds.held_out) == 24
    assert set(feeds.calibration) < set(feeds.search)


def test_groups_rank_by_error_removed_for_the_time_given_up() -> None:
    groups = costliest_first(
        [
            Group(("large",), gain=0.1, error=0.02),
            Group(("small",), gain=0.001, error=0.01),
            Group(("slower",), gain=-0.001),
        ]
    )
    reasons = Ranking({}, False, groups, seed=2, feeds=1, seconds=0).float_nodes(2)
    assert list(reasons) == ["slower", "small"]
    assert "no faster" in reasons["slower"] and "1 ms" in reasons["small"]


def test_ranges_are_shared_by_recipes_of_one_graph_and_method() -> None:
    def key(exact: dict, **own) -> str:
        return Recipe(transforms=exact | {"quantize": {"mode": "static_qdq"} | own}).calibration_key

    assert key({}) == key({}, mode="static_operators", per_channel=False, keep_float=3)
    others = key({"simplify": {}}), key({}, calibration="entropy"), key({}, samples=4)
    assert len({key({}), *others}) == 4


@pytest.mark.parametrize("seconds", [0, 60])
def test_a_ranking_covers_every_group_however_short_the_time(seconds: float) -> None:
    case, scheme = one_fragile_layer(), Scheme(mode="weight_only", steering=0)
    probe = SensitivityProbe(normalized(case.model), scheme, {}, Ranges(), None, 1)
    limits = Limits(0.05, 0.01).for_search()
    groups, needed, _ = probe.rank(case.feeds, Rules(), limits, time.monotonic() + seconds)
    assert len(groups) == 4 and all(group.strain > 0 for group in groups) and needed > 0
    if seconds:
        assert (groups[0].nodes, needed) == (("MatMul_2",), 1)
