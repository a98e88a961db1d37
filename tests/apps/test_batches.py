"""Slow calls on large batches are recorded as parts."""

import json

import numpy as np
import onnx
import pytest

from autotune.apps.batches import cut_slow_batches
from autotune.apps.hooks.counts import Counts, read_counts
from autotune.apps.recording import RecordedModel, ShapeCount
from tests.nets import WIDTH, Net, tensor

SESSION = {"provider": "CPUExecutionProvider", "libraries": [], "options": {}}


def recorded(folder, *, softmax_axis=1, seconds=8.0, alike=0, feeds=1, samples=1000):
    """Two calls on many samples for each feed, the first ones `alike`, and 30 quick calls on 3."""
    net = Net()
    net.op("Softmax", net.op("Add", net.dense("x"), "shared"), axis=softmax_axis, out="y")
    inputs = [tensor("x", ["n", WIDTH]), tensor("shared", ["width"])]
    onnx.save(net.model(inputs, [tensor("y", ["n", WIDTH])]), folder / "model.onnx")
    (folder / "inputs").mkdir()
    # In float64, as a program's lists are recorded.
    x = np.random.default_rng(0).normal(size=(samples, WIDTH))
    x[:alike] = x[0]
    calls = {f"{index:02}.npz": 2 for index in range(feeds)} | {"quick.npz": 30}
    for name in calls:
        np.savez(folder / "inputs" / name, x=x[:3] if name == "quick.npz" else x, shared=x[0])
    (folder / "inputs/calls.json").write_text(json.dumps(calls))
    shapes = [
        ShapeCount({"x": [rows, WIDTH], "shared": [WIDTH]}, count, count * each)
        for rows, count, each in ((samples, 2 * feeds, seconds), (3, 30, 0.02))
    ]
    return x, RecordedModel(32, 2 * seconds, len(calls), 0, ["x", "shared"], ["y"], "", "", shapes)


def rows_kept(folder, x):
    parts = [np.load(file)["x"] for file in sorted((folder / "inputs").glob("*-*.npz"))]
    return [np.flatnonzero(x[:, 0] == value)[0] for part in parts for value in part[:, 0]]


def stored_values(folder):
    return sum(a.size for file in (folder / "inputs").glob("*.npz") for a in np.load(file).values())


def test_parts_come_from_all_over_a_batch_and_stand_for_its_samples(tmp_path):
    x, model = recorded(tmp_path)
    before, cut = stored_values(tmp_path), cut_slow_batches(tmp_path, model, SESSION)
    calls = json.loads((tmp_path / "inputs/calls.json").read_text())
    assert sorted(file.name for file in (tmp_path / "inputs").glob("*.npz")) == [*calls]
    assert (cut.in_parts, cut.feeds, calls.pop("quick.npz")) == (True, 59, 30)
    parts = [dict(np.load(tmp_path / "inputs" / name)) for name in calls]
    assert all(part["x"].shape == (16, WIDTH) and (part["shared"] == x[0]).all() for part in parts)
    rows = rows_kept(tmp_path, x)
    assert (len(set(rows)), rows[0], rows[-1]) == (len(rows), 0, 997)
    assert 16 * sum(calls.values()) == pytest.approx(2000, rel=0.1)
    assert stored_values(tmp_path) <= before


def test_single_parts_of_many_batches_come_from_all_places(tmp_path):
    x, model = recorded(tmp_path, feeds=40, samples=160)
    assert cut_slow_batches(tmp_path, model, SESSION).feeds == 41
    assert rows_kept(tmp_path, x) == [*range(160)]


@pytest.mark.parametrize(
    "case",
    [{"softmax_axis": 0}, {"softmax_axis": 0, "alike": 500}, {"alike": 1000}, {"seconds": 0.9}],
)
def test_a_call_stays_whole_if_it_is_quick_or_its_samples_may_mix(tmp_path, case):
    x, model = recorded(tmp_path, **case)
    assert cut_slow_batches(tmp_path, model, SESSION) == model
    assert (np.load(tmp_path / "inputs/00.npz")["x"] == x).all()


def test_a_call_stays_whole_if_its_parts_take_longer(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.apps.batches._MOST_TIME", 0)
    _, model = recorded(tmp_path)
    assert cut_slow_batches(tmp_path, model, SESSION) == model


def test_nested_lists_are_counted_by_their_shape(tmp_path):
    counts = Counts(tmp_path)
    for rows in (3, 3, 0):
        counts.add({"x": [(1, 2)] * rows}, 0.5)
    assert [*read_counts(tmp_path)] == [({"x": [3, 2]}, 2, 1.0), ({"x": [0]}, 1, 0.5)]
