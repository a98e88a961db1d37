"""Binding shapes before compilation must not refuse a model that ran without it."""

import zipfile

import numpy as np
import pytest

import autotune
from autotune.bundle.contents import read_recipe
from autotune.model.facts import Port
from autotune.model.feeds import Feed
from autotune.model.resize import bound_shapes
from tests.nets import Net, tensor
from tests.support import load_champion, save

UNUSED = {"nameless": ([None, 3], (2, 3)), "empty": (["extent", 0], (2, 0))}


def test_nameless_and_empty_axes_and_every_npy_version_are_bound(tmp_path):
    net = Net()
    net.op("Add", "a", "b", out="y")
    ports = [tensor(name, ["batch", 3]) for name in "ab"]
    ports += [tensor(name, declared) for name, (declared, _) in UNUSED.items()]
    model = save(net.model(ports, [tensor("y", ["batch", 3])], opset=18), tmp_path)
    shapes = {"a": (2, 3), "b": (2, 3)} | {name: shape for name, (_, shape) in UNUSED.items()}
    (tmp_path / "in").mkdir()
    for version in (1, 2, 3):
        with zipfile.ZipFile(tmp_path / "in" / f"{version}.npz", "w") as archive:
            for name, shape in shapes.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.lib.format.write_array(member, net.normal(*shape), (version, 0))
    (tmp_path / "winml.json").write_text('{"auto": false, "quant": null, "compile": null}')
    settings = {"inputs": tmp_path / "in", "config": tmp_path / "winml.json", "threads": 1}
    report = autotune.tune(model, out=tmp_path / "out", freeze_shapes=True, **settings)
    assert report.verdict in ("built", "improved")
    assert (report.quality.search_feeds, report.quality.held_out_feeds) == (2, 1)
    assert report.trials == {"measured": 1}
    assert {p.name: tuple(p.shape) for p in load_champion(report.bundle).get_inputs()} == shapes
    assert (report.bundle / report.config.name).is_file()
    frozen = read_recipe(report.bundle / "recipe.json").transforms["freeze_shapes"]
    assert {name: tuple(shape) for name, shape in frozen.items()} == shapes


def test_an_axis_on_which_feeds_differ_stays_free():
    feeds = [Feed("", {"x": np.zeros((1, length, 8))}) for length in (4, 5)]
    assert bound_shapes([Port("x", "float64", ("n", "t", 8))], feeds) == {"x": [1, None, 8]}


def test_no_axis_is_fixed_without_consent(tmp_path):
    with pytest.raises(autotune.InputError, match="--freeze-shapes"):
        autotune.tune(tmp_path / "model.onnx", set={"freeze_shapes": True})
