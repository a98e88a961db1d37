"""Slow calls on large batches are recorded as parts."""

import json

import numpy as np
import onnx
import pytest

from autotune.apps.batches import cut_slow_batches
from autotune.apps.hooks.counts import Counts, read_counts
from autotune.apps.recording import RecordedModel, ShapeCount
from tests.nets import WIDTH, Net, tensor


def recorded(folder, *, softmax_axis=1, seconds=8.0):
    """Two calls on 1,000 samples, of which one is kept, and 30 quick ones on 3."""
    net = Net()
    net.op("Softmax", net.op("Add", net.dense("x"), "shared"), axis=softmax_axis, out="y")
    inputs = [tensor("x", ["batch", WIDTH]), tensor("shared", [WIDTH])]
    onnx.save(net.model(inputs, [tensor("y", ["batch", WIDTH])]), folder / "model.onnx")
    (folder / "inputs").mkdir()
    # In float64, as a program's lists are recorded.
    x, shapes = np.random.default_rng(0).normal(size=(1000, WIDTH)), []
    for name, samples, calls, each in (("00", 1000, 2, seconds), ("01", 3, 30, 0.02)):
        np.savez(folder / "inputs" / name, x=x[:samples], shared=x[0])
        shapes.append(ShapeCount({"x": [samples, WIDTH], "shared": [WIDTH]}, calls, calls * each))
    (folder / "inputs/calls.json").write_text('{"00.npz": 2, "01.npz": 30}')
    return x, RecordedModel(32, 2 * seconds, 2, 0, ["x", "shared"], ["y"], "", "", shapes)


def test_parts_come_from_all_over_a_batch_and_stand_for_its_samples(tmp_path):
    x, model = recorded(tmp_path)
    cut = cut_slow_batches(tmp_path, model)
    calls = json.loads((tmp_path / "inputs/calls.json").read_text())
    assert sorted(file.name for file in (tmp_path / "inputs").glob("*.npz")) == [*calls]
    assert (cut.in_parts, cut.feeds, calls.pop("01.npz")) == (True, 63, 30)
    parts = [dict(np.load(tmp_path / "inputs" / name)) for name in calls]
    assert all(part["x"].shape == (16, WIDTH) and (part["shared"] == x[0]).all() for part in parts)
    taken = [np.flatnonzero(x[:, 0] == value)[0] for part in parts for value in part["x"][:, 0]]
    assert len(set(taken)) == len(taken)
    assert (taken[0], taken[-1]) == (0, 998)
    assert 16 * sum(calls.values()) == pytest.approx(2000, rel=0.01)


@pytest.mark.parametrize("case", [{"softmax_axis": 0}, {"seconds": 0.9}])
def test_a_call_stays_whole_if_its_samples_mix_or_it_is_quick(tmp_path, case):
    x, model = recorded(tmp_path, **case)
    assert cut_slow_batches(tmp_path, model) == model
    assert (np.load(tmp_path / "inputs/00.npz")["x"] == x).all()


def test_nested_lists_are_counted_by_their_shape(tmp_path):
    counts = Counts(tmp_path)
    for rows in (3, 3, 0):
        counts.add({"x": [[1, 2]] * rows}, 0.5)
    assert [*read_counts(tmp_path)] == [({"x": [3, 2]}, 2, 1.0), ({"x": [0]}, 1, 0.5)]
