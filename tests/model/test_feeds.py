import gc

import numpy as np
import onnx
import pytest

from autotune import InputError
from autotune.evaluate.workload import Workload
from autotune.model.census import census
from autotune.model.gather import load_feeds
from autotune.model.resize import batched, joint_sizes, resized, stacks
from autotune.spec import Spec
from tests.cases import CASES
from tests.nets import ROWS, WIDTH, Net, plain_mlp, tensor, wide_cnn
from tests.support import save, save_feeds


def gather(model, folder, **settings):
    path = save(model, folder)
    return load_feeds(Spec.parse({"model": path, **settings}), census(path))


def every(feeds):
    return [*feeds.search, *feeds.held_out]


def test_repeats_are_dropped_and_half_is_held_out(tmp_path):
    values = [{"x": np.full((ROWS, WIDTH), n % 6, np.float32)} for n in range(9)]
    feeds = gather(plain_mlp(), tmp_path, inputs=save_feeds(values, tmp_path / "in"))
    assert (len(feeds.search), len(feeds.held_out)) == (3, 3)
    assert len({feed.digest() for feed in every(feeds)}) == 6
    assert sorted(feeds.weights.values()) == [1, 1, 1, 2, 2, 2]
    assert "3 of 9" in feeds.notices[0]


def test_finalists_are_timed_on_every_shape(tmp_path):
    case = CASES["token_ids"]()
    feeds = gather(case.model, tmp_path, inputs=save_feeds(case.feeds, tmp_path / "in"))
    (timed,) = Workload.of(feeds.weights).draws(1)
    assert [feed.arrays["input_ids"].size for feed in timed] == [7, 19, 32, 48]
    searched = Workload.for_search(feeds, dict.fromkeys(feeds.search, 1.0))
    assert (set(searched.draws(1)[0]), sum(searched.weights)) == (set(feeds.search), 4)


def test_dataset_is_cut_into_batches(tmp_path):
    samples = np.random.default_rng(0).random((7, 64, 24, 24))
    np.savez_compressed(tmp_path / "d.npz", x=samples, labels=np.arange(7))
    feeds = gather(wide_cnn(), tmp_path, dataset=tmp_path / "d.npz", batch_size=3)
    arrays = [feed.arrays["x"] for feed in sorted(every(feeds), key=lambda feed: feed.name)]
    np.testing.assert_array_equal(np.concatenate(arrays), samples[:6].astype(np.float32))
    notices = " ".join(feeds.notices)
    assert all(word in notices for word in ("labels", "last 1", "float64"))


@pytest.mark.parametrize(
    ("arrays", "named"),
    [
        ({"pixels": np.zeros(3)}, "no array for the input 'x'"),
        ({"x": np.zeros((1, 24, 24, 64))}, "channels seem to be last"),
        ({"x": np.zeros((5, 1, 64, 24, 24))}, "use --dataset"),
        ({"x": np.array([{}], object)}, "pickled"),
        ({"x": np.array(["a"])}, "do not fit"),
    ],
)
def test_bad_feeds_name_their_cause(tmp_path, arrays, named):
    with pytest.raises(InputError, match=named):
        gather(wide_cnn(), tmp_path, inputs=save_feeds([arrays], tmp_path / "in"))


def test_made_up_feeds_are_seeded_in_range_and_show_their_guesses(tmp_path):
    model = CASES["token_ids"]().model
    feeds = gather(model, tmp_path)
    assert feeds.made_up
    assert feeds.sha256 == gather(model, tmp_path).sha256 != gather(model, tmp_path, seed=1).sha256
    assert all(guess in " ".join(feeds.notices) for guess in ("batch=1", "length=64"))
    ids, segments = (np.stack([f.arrays[n] for f in every(feeds)]) for n in feeds.search[0].arrays)
    assert 400 < ids.max() < 500
    assert set(segments.ravel()) == {0, 1}


def test_given_sizes_are_not_guessed(tmp_path):
    model = CASES["token_ids"]().model
    feeds = gather(model, tmp_path, shape=["length=9"], batch_size=4)
    assert feeds.search[0].shape == "input_ids=4x9 segment_ids=4x9"
    assert not any("Guessed" in notice for notice in feeds.notices)
    assert gather(model, tmp_path, shape=["input_ids=2x5"]).search[0].shape.endswith("ids=2x5")
    with pytest.raises(InputError, match="Did you mean 'length'"):
        gather(model, tmp_path, shape=["lenght=9"])


def test_an_axis_that_is_a_sum_is_added_up(tmp_path):
    feeds = gather(CASES["empty_kv_cache"]().model, tmp_path, shape=["past=3", "new=2"])
    assert feeds.search[0].arrays["bias"].shape == (1, 5)


def test_axes_of_one_name_are_resized_together(tmp_path):
    feed = gather(CASES["token_ids"]().model, tmp_path, shape=["length=8"]).search[0]
    inputs = census(tmp_path / "model.onnx").inputs
    shapes = {frozenset(resized(feed, each).shapes.values()) for each in joint_sizes(feed, inputs)}
    others = [(2, 8), (5, 8), (1, 1), (1, 2), (1, 5), (1, 11), (1, 16), (1, 32)]
    assert shapes == {frozenset([shape]) for shape in others}
    assert batched(feed, inputs, 4).shape == "input_ids=4x8 segment_ids=4x8"


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"PK\x03\x04rest", "PyTorch"),
        (plain_mlp().SerializeToString()[:5000], "truncated"),
    ],
    ids=["empty", "lfs", "torch", "cut"],
)
def test_files_that_are_no_model(tmp_path, content, named):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=named):
        census(tmp_path / "m.onnx")


def test_external_weights_are_part_of_the_model(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(plain_mlp(), path, save_as_external_data=True, location="w.bin")
    before = census(path).file
    with (tmp_path / "w.bin").open("r+b") as file:
        file.write(b"\1\2\3")
    assert census(path).file.sha256 != before.sha256
    gc.collect()  # Windows keeps a file that is still mapped.
    (tmp_path / "w.bin").unlink()
    with pytest.raises(InputError, match=r"w\.bin, which is missing"):
        census(path)


@pytest.mark.parametrize(("dtype", "peak"), [(np.float16, 300), (np.float32, np.inf)])
def test_large_outputs_do_not_make_any_axis_a_batch(dtype, peak):
    one = np.array([[peak, 100, 200]], dtype)
    assert stacks(one, one, np.concatenate([one, one]))
    assert not stacks(one, one, np.concatenate([one, one * np.array([1, 2, 1], dtype)]))


def test_bytes_are_read_as_utf8_text(tmp_path):
    net, text = Net(), onnx.TensorProto.STRING
    net.op("Identity", "x", out="y")
    model = net.model([tensor("x", [1], text)], [tensor("y", [1], text)])
    inputs = save_feeds([{"x": np.array(["café".encode()])}], tmp_path / "in")
    assert gather(model, tmp_path, inputs=inputs).search[0].arrays["x"].tolist() == ["café"]
    inputs = save_feeds([{"x": np.array(["café".encode("latin-1")])}], tmp_path / "other")
    with pytest.raises(InputError, match="not UTF-8"):
        gather(model, tmp_path, inputs=inputs)
