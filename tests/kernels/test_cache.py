import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from autotune import InputError
from autotune.kernels.cache import Cache, Host, Profile
from autotune.kernels.crossover import SizeResult, find_crossover
from autotune.kernels.schema import schema

HOST = Host("cpu", "a processor", 1, "1.0")
DEFAULTS = schema("toom_cook").defaults


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path))
    cache = Cache()
    cache.update([Profile("toom_cook", HOST, {"min_size": 7}, ("min_size",))])
    return cache


def active(cache, host=HOST):
    return cache.read().profile("toom_cook", host).active


@pytest.mark.parametrize(
    ("speedups", "threshold", "status"),
    [
        ([0.8, 1.2, 1.3], 2, "bracketed"),
        ([1.2, 0.9, 1.2, 1.3], 3, "bracketed"),
        ([1.2, 1.3], 1, "at_or_below"),
        ([0.8, 0.9, 1.4], None, "no_stable_win"),
        ([1.01, 1.02, 1.01], None, "no_stable_win"),
        ([1.4, None, 1.4], None, "no_stable_win"),
    ],
)
def test_the_threshold_is_the_first_size_of_a_stable_run(speedups, threshold, status):
    found = find_crossover([SizeResult(size, speedup) for size, speedup in enumerate(speedups, 1)])
    assert (found.threshold, found.status) == (threshold, status)


@pytest.mark.parametrize(
    "other",
    [
        {"target": "qnn"},
        {"processor": "b"},
        {"threads": 2},
        {"runtime": "2"},
        {"element_type": "float16"},
        {"abi": 0},
    ],
)
def test_a_profile_applies_only_on_a_full_match(cache, other):
    assert active(cache)["min_size"] == 7
    assert active(cache, replace(HOST, **other)) == DEFAULTS
    assert bool(cache.read().stale(replace(HOST, **other))) == bool(
        {"runtime", "abi"} & other.keys()
    )


def test_concurrent_updates_are_all_kept(cache):
    def add(n):
        Cache(cache.path).update([Profile("toom_cook", HOST, sites={f"case {n}": {"4": 1.5}})])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(24)))
    profile = cache.read().profile("toom_cook", HOST)
    assert (len(profile.sites), profile.values, profile.source) == (24, {"min_size": 7}, "set")


def test_a_kernel_that_no_longer_wins_goes_back_to_its_default(cache):
    cache.update([Profile("toom_cook", HOST, {"min_size": 9})])
    cache.update([Profile("toom_cook", HOST, crossover=find_crossover([SizeResult(9, 0.5)]))])
    assert active(cache) == DEFAULTS


@pytest.mark.parametrize("values", [{"min_size": 0}, {"min_size": "big"}, {"size": 4}])
def test_an_invalid_update_changes_nothing(cache, values):
    before = cache.path.read_bytes()
    with pytest.raises(InputError):
        cache.update([Profile("toom_cook", HOST, values)])
    assert cache.path.read_bytes() == before


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"[]", b'{"version": 1, "prof'])
def test_a_damaged_file_leaves_the_defaults_and_is_set_aside(cache, content):
    cache.path.write_bytes(content)
    assert active(cache) == DEFAULTS
    assert "damaged" in cache.read().diagnostics[0]
    cache.update([Profile("toom_cook", HOST, {"min_size": 8})])
    assert active(cache)["min_size"] == 8
    assert cache.path.with_suffix(".json.damaged").read_bytes() == content


def test_what_this_release_cannot_read_survives_it(cache):
    document = json.loads(cache.path.read_text())
    foreign = document["profiles"][0] | {"kernel": "future_kernel"}
    cache.path.write_text(json.dumps(document | {"profiles": [foreign, *document["profiles"]]}))
    assert "future_kernel" in cache.read().diagnostics[0]
    cache.update([Profile("toom_cook", HOST, {"tile": 6})])
    assert active(cache) == {"min_size": 7, "variant": "6"}
    assert foreign in json.loads(cache.path.read_text())["profiles"]

    cache.path.write_text('{"version": 2}')
    with pytest.raises(InputError, match="newer"):
        cache.update([Profile("toom_cook", HOST)])
    assert cache.path.read_text() == '{"version": 2}'


def test_a_file_that_is_no_cache_is_left_alone(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x08")
    other = Cache(tmp_path / "model.onnx")
    for action in (other.remove, lambda: other.update([Profile("toom_cook", HOST)])):
        with pytest.raises(InputError, match="not a kernel cache"):
            action()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"\x08\x08"]


@pytest.mark.parametrize("values", [{}, {"min_size": 2}])
def test_a_ladder_with_an_unexplained_failure_is_not_settled(values):
    def profile(first):
        crossover = find_crossover([first, SizeResult(2, 0.9)])
        return Profile("toom_cook", HOST, values, crossover=crossover)

    assert not profile(SizeResult(1, None)).calibrated
    assert profile(SizeResult(1, None, refuted=True)).calibrated
