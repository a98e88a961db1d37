"""Feeds stay on disk until they are needed, and sizes are judged from headers."""

import hashlib
import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from autotune.errors import InputError, Unavailable
from autotune.model import array_files, samples, stored_feeds
from autotune.model.census import census
from autotune.model.gather import load_feeds
from autotune.spec import Spec
from tests.nets import Net, tensor
from tests.support import save, save_feeds

WIDTH = 1 << 16


def write_samples(folder, feeds):
    chosen = dict.fromkeys(samples.choose_samples(feeds, ()), 1)
    samples.write_samples(folder, feeds, chosen, with_data=True)


@pytest.fixture
def gather(tmp_path, monkeypatch):
    """Gathers feeds for a model of one input, x[batch, rows, columns], keeping one in memory."""
    monkeypatch.setattr(stored_feeds, "CACHE_BYTES", 0)
    net, axes = Net(), ["batch", "rows", "columns"]
    net.op("Relu", "x", out="y")
    model = save(net.model([tensor("x", axes)], [tensor("y", axes)]), tmp_path)
    facts = census(model)
    return lambda **settings: load_feeds(Spec.parse({"model": model, **settings}), facts)


def every(feeds):
    return [*feeds.search, *feeds.held_out]


def claiming(file, shapes, dtype="<f4", **arrays):
    """Add members that claim a shape and have no values: reading them would be an error."""
    np.savez(file, **arrays)
    with zipfile.ZipFile(file, "a") as archive:
        for name, shape in shapes.items():
            header = {"descr": dtype, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(data := io.BytesIO(), header)
            archive.writestr(f"{name}.npy", data.getvalue())
    return file


@pytest.mark.parametrize("source", ["inputs", "dataset", "compressed", "bundle", "made up"])
def test_feeds_are_not_all_held_in_memory(tmp_path, gather, source):
    count = 8 if source == "made up" else 48
    values = np.arange(count, dtype=np.float32).repeat(WIDTH).reshape(count, 1, WIDTH)
    if source in ("dataset", "compressed"):
        (np.savez if source == "dataset" else np.savez_compressed)(tmp_path / "d.npz", x=values)
        settings = {"dataset": tmp_path / "d.npz"}
    elif source == "made up":
        settings = {"shape": f"x=1x1x{WIDTH}"}
    else:
        settings = {"inputs": save_feeds([{"x": row[None]} for row in values], tmp_path / "in")}
    if source == "bundle":
        write_samples(tmp_path, gather(**settings))
        settings = {"inputs": tmp_path}
    tracemalloc.start()
    try:
        feeds = gather(**settings)
        firsts = {float(feed.arrays["x"].flat[0]) for feed in every(feeds)}
        (tmp_path / "out").mkdir()
        write_samples(tmp_path / "out", feeds)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(firsts) == count
    assert source == "made up" or firsts == set(range(count))
    assert held < 3 * values[0].nbytes
    assert peak < 12 * values[0].nbytes


def test_the_digest_is_that_of_the_fitted_values(tmp_path, gather):
    values = np.arange(6).reshape(2, 3)
    feed = gather(inputs=save_feeds([{"x": values}], tmp_path / "in")).search[0]
    expected = hashlib.sha256(b"x|<f4|(1, 2, 3)" + values.astype("<f4").tobytes())
    assert feed.digest() == expected.hexdigest()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("name", ["d.npy", "d.npz"])
@pytest.mark.parametrize("shape", [(1031, 3, 5), (7, 1, 3, 5)])
def test_batches_are_the_rows_of_the_dataset(tmp_path, gather, monkeypatch, order, name, shape):
    monkeypatch.setattr(array_files, "_CHUNK_BYTES", 9000)
    values = np.asarray(np.random.default_rng(0).random(shape, np.float32), order=order)
    (np.save if name == "d.npy" else np.savez_compressed)(tmp_path / name, values)
    size = 2 if len(shape) == 3 else 1
    feeds = every(gather(dataset=tmp_path / name, batch_size=size))
    assert len(feeds) == min(shape[0] // size, 256)
    for feed in feeds:
        start = int(feed.name[6:-1])
        assert feed.arrays["x"].tolist() == values[start : start + size].reshape(-1, 3, 5).tolist()


def test_the_feeds_in_use_do_not_fall_in_step_with_their_order(tmp_path, gather):
    np.save(tmp_path / "d.npy", np.random.default_rng(0).random((1024, 1, 3, 5), np.float32))
    starts = [int(feed.name[6:-1]) for feed in every(gather(dataset=tmp_path / "d.npy"))]
    assert sorted(start // 4 for start in starts) == [*range(256)]
    assert min(np.bincount(np.array(starts) % 4, minlength=4)) > 48


@pytest.mark.parametrize("name", ["d.npy", "d.npz"])
def test_damage_outside_the_batches_in_use_is_found(tmp_path, gather, name):
    file = tmp_path / name
    (np.save if name == "d.npy" else np.savez)(file, np.ones((5, 1, WIDTH), np.float32))
    data = file.read_bytes()
    file.write_bytes(data[:-1] if name == "d.npy" else data[:-999] + b"?" + data[-998:])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        gather(dataset=file, batch_size=2)


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: file.unlink(),
        lambda file: file.write_bytes(file.read_bytes()[:100]),
        lambda file: np.savez(file, x=np.full((1, 1, 2), 9, np.float32)),
    ],
)
def test_a_file_that_changes_is_named(tmp_path, gather, harm):
    values = [{"x": np.full((1, 1, 2), n, np.float32)} for n in range(2)]
    feeds = every(gather(inputs=save_feeds(values, tmp_path / "in")))
    feed = next(each for each in feeds if each.name == "0.npz")
    before = feed.shape, feed.size, feed.digest()
    harm(tmp_path / "in" / "0.npz")
    assert (feed.shape, feed.size, feed.digest()) == before
    with pytest.raises(Unavailable, match=r"0\.npz was changed or removed"):
        _ = feed.arrays


@pytest.mark.parametrize("flag", ["inputs", "dataset"])
def test_arrays_that_are_not_inputs_are_never_read(tmp_path, gather, flag):
    extra = {"x": np.ones((1, 1, 2), np.float32), "objects": np.array([{}])}
    feeds = gather(**{flag: claiming(tmp_path / "f.npz", {"junk": (1 << 40,)}, **extra)})
    assert feeds.search[0].shape == "x=1x1x2"
    assert "objects, junk" in feeds.notices[0]


@pytest.mark.parametrize(
    ("flag", "shape", "dtype", "message"),
    [
        ("inputs", (1, 2, 1 << 28), "<f4", "2.00 GiB, and the limit is 1 GiB"),
        ("inputs", (1, 2, 1 << 28), "|u1", "2.00 GiB, and the limit is 1 GiB"),
        ("dataset", (3, 2, 1 << 28), "<f4", "A batch of .* 2.00 GiB"),
        ("dataset", (1 << 20, 1, WIDTH), "<f4", "256.00 GiB, and the limit is 32 GiB"),
        ("dataset", (1 << 70, 1, 1), "<f4", "the limit is 32 GiB"),
        ("inputs", (1, -2, 1 << 28), "<f4", "damaged"),
    ],
)
def test_sizes_are_refused_from_headers(tmp_path, gather, flag, shape, dtype, message):
    with pytest.raises(InputError, match=message):
        gather(**{flag: claiming(tmp_path / "f.npz", {"x": shape}, dtype)})


def test_the_sum_of_all_feeds_is_limited_too(tmp_path, gather):
    (tmp_path / "in").mkdir()
    for index in range(33):
        claiming(tmp_path / "in" / f"{index}.npz", {"x": (1, 1, 1 << 28)})
    with pytest.raises(InputError, match=r"33\.00 GiB, and the limit is 32 GiB"):
        gather(inputs=tmp_path / "in")


def test_a_bundles_samples_are_limited_too(tmp_path, gather):
    write_samples(tmp_path, gather(shape="x=1x1x1"))
    claiming(tmp_path / "eval_inputs.npz", {f"{i}/x": (1, 1, 1 << 29) for i in range(8)})
    with pytest.raises(InputError, match="the limit is 1 GiB"):
        gather(inputs=tmp_path)
