"""Each file that is not what it should be gets a message of its own."""

import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from autotune.errors import InputError
from autotune.model.census import census
from autotune.model.gather import load_feeds
from autotune.spec import Spec
from tests.kinds import outside, tied_table_indexed_inside_a_function
from tests.nets import INT64, Net, plain_mlp, tensor
from tests.support import link, save

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:1\nsize 2\n"


def feeds_of(model, **settings):
    feeds = load_feeds(Spec.parse({"model": model, **settings}), census(model))
    return [feed.arrays for feed in (*feeds.search, *feeds.held_out)]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (plain_mlp().SerializeToString()[:70000], "truncated"),
        (b"", "empty"),
        (POINTER, "git lfs pull"),
        (b"PK\x03\x04model/data.pkl", "PyTorch"),
        (pickle.dumps({}, 2), "PyTorch"),
        (b'\x40\0\0\0\0\0\0\0{"weight": {}}', "safetensors"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x14\0\0\0ORTM", r"\.ort format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files(tmp_path, contents, message):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        census(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda file: file.unlink(), "weights.bin, which is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-9]), "weights.bin is truncated"),
        (lambda file: file.write_bytes(POINTER), "weights.bin is a Git LFS pointer"),
        (lambda file: link(file, file.rename(file.parent.parent / "w")), "outside its own"),
    ],
)
def test_harmed_weights(tmp_path, harm, message):
    model = outside(plain_mlp(), tmp_path / "m")
    harm(tmp_path / "m" / "weights.bin")
    with pytest.raises(InputError, match=message):
        census(model)


def test_weights_outside_the_folder(tmp_path):
    model = onnx.load(outside(plain_mlp(), tmp_path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=r"\.\./weights.bin, outside its own folder"):
        census(tmp_path / "m" / "model.onnx")


@pytest.fixture
def pair(tmp_path):
    net = Net()
    net.op("Sub", "a", "b", out="y")
    return save(net.model([tensor(name, [1, 2]) for name in "ab"], [tensor("y", [1, 2])]), tmp_path)


@pytest.mark.parametrize(
    ("names", "a"), [(("", ""), 0), (("b", "a"), 1), (("p", "q"), 0), (("b", "a:0"), 1)]
)
def test_test_data_sets_go_by_name_or_else_by_position(pair, names, a):
    for number in range(2):
        (folder := pair.parent / f"test_data_set_{number}").mkdir()
        (folder / "output_0.pb").write_bytes(b"never read")
        for index, name in enumerate(names):
            values = numpy_helper.from_array(np.array([[index, number]], np.float64), name)
            onnx.save_tensor(values, folder / f"input_{index}.pb")
    found = feeds_of(pair, inputs=pair.parent)
    assert sorted(feed["a"].tolist() for feed in found) == [[[a, 0]], [[a, 1]]]
    assert len(feeds_of(pair, inputs=folder)) == 1
    (folder / "input_0.pb").write_bytes(b"\xff\xff")
    with pytest.raises(InputError, match=r"input_0.pb is damaged"):
        feeds_of(pair, inputs=folder)


def test_compressed_feeds_are_read_and_pickles_never(pair):
    file = pair.with_name("feed.npz")
    np.savez_compressed(file, a=[1.0, 2.0], b=np.array([3, 4], np.int32))
    assert feeds_of(pair, inputs=file)[0]["b"].tolist() == [[3, 4]]
    file.write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(InputError, match="pickled"):
        feeds_of(pair, inputs=file)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("feed/data.pkl", b"")
    with pytest.raises(InputError, match="pickled"):
        feeds_of(pair, inputs=file)


def test_made_up_indices_fill_their_table_and_stay_in_it(tmp_path):
    feeds = feeds_of(tied_table_indexed_inside_a_function(tmp_path))
    assert {int(id_) for feed in feeds for id_ in feed["ids"]} == set(range(198))


def test_made_up_lengths_masks_and_positions_fit_the_other_inputs(tmp_path):
    net = Net()
    net.op("Identity", "audio", out="y")
    ports = {"lengths": ["n"], "mask": ["n", "2*t - 3"], "position_ids": ["n", "t"]}
    inputs = [tensor("audio", ["n", 80, "t"]), *(tensor(*port, INT64) for port in ports.items())]
    feed = feeds_of(save(net.model(inputs, [tensor("y", None)]), tmp_path), shape="t=3")[0]
    assert [feed[name].tolist() for name in ports] == [[3], [[1, 1, 1]], [[0, 1, 2]]]


def test_a_type_that_numpy_lacks_is_refused_by_name(tmp_path):
    net = Net()
    net.op("Cast", "x", out="y", to=onnx.TensorProto.BFLOAT16)
    model = net.model([tensor("x", [1])], [tensor("y", [1], onnx.TensorProto.BFLOAT16)])
    with pytest.raises(InputError, match="'y' is bfloat16"):
        feeds_of(save(model, tmp_path))
