"""Finding the outputs that feed back."""

from types import SimpleNamespace

import numpy as np
import pytest

from autotune import InputError
from autotune.model.facts import Port
from autotune.model.feeds import Feed, divide
from autotune.model.state import Feedback, find_state, named_state
from autotune.model.stream import Stream


def state_of(calls, named=None):
    """Find the state of a model with free axes, given the inputs and outputs of its calls."""
    results = {Feed(str(i), given): returned for i, (given, returned) in enumerate(calls)}
    feeds = divide(list(results), search_limit=8, seed=0, made_up=False, notices=())
    inputs, outputs = ([Port(n, "float32", ("rows", 8)) for n in side] for side in calls[0])
    model = SimpleNamespace(inputs=inputs, outputs=outputs)
    own = [results[feed] for feed in feeds.search]
    return find_state(model, feeds, own, named_state(named or {}, model))


def random_calls(inputs, outputs):
    rng = np.random.default_rng(0)

    def arrays(names):
        return {name: rng.standard_normal((1, 8), np.float32) for name in names.split()}

    return [(arrays(inputs), arrays(outputs)) for _ in range(8)]


def written(pairs):
    """A guess ends in a question mark."""
    return " ".join(f"{pair}{'?' * pair.guessed}" for pair in pairs)


def found(inputs, outputs, named=None, recorded=False):
    calls = random_calls(inputs, outputs)
    for (_, earlier), (later, _) in zip(calls, calls[1:] * recorded, strict=False):
        later[inputs.split()[0]] = earlier[outputs.split()[-1]]
    return written(state_of(calls, named).pairs)


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ("x h c", "y c_out h_out", "h_out=h c_out=c"),
        ("x h0 c0", "y hn cn", "hn=h0 cn=c0"),
        ("input state", "output stateN", "stateN=state"),
        ("src r1i r2i", "pha r1o r2o", "r1o=r1i r2o=r2i"),
        ("x cached_avg", "y new_cached_avg", "new_cached_avg=cached_avg"),
        ("x past_key_values.0.key", "logits present.0.key", "present.0.key=past_key_values.0.key"),
        ("a b c", "p q r", "q=b? r=c?"),
        ("input", "output", ""),
        ("input_image mask", "output_image", ""),
        ("hidden_states mask", "last_hidden_state", ""),
    ],
)
def test_pairs_are_found(inputs, outputs, pairs):
    assert found(inputs, outputs) == pairs


def test_recorded_values_show_a_pair_that_nothing_else_does():
    assert found("a b", "p q", recorded=True) == "q=a"


@pytest.mark.parametrize("inputs", ["a b", "b a"])
@pytest.mark.parametrize("outputs", ["p q", "q p"])
def test_a_pair_is_guessed_in_any_position(inputs, outputs):
    calls = random_calls(inputs, outputs)
    for given, returned in calls:
        given["a"], returned["p"] = np.tile(given["a"], (2, 1)), np.tile(returned["p"], (3, 1))
    state = state_of(calls)
    assert (written(state.pairs), state.untried) == ("q=b?", ())


@pytest.mark.parametrize(("every", "pairs"), [(1, "q=b"), (2, "q=b?")])
def test_a_growing_cache_is_found_without_names(every, pairs):
    calls, cache = random_calls("a b", "p q"), np.ones((2, 8), np.float32)
    for given, returned in calls:
        given["b"] = cache
        cache = returned["q"] = np.concatenate([cache, given["a"]])
    assert written(state_of(calls[::every]).pairs) == pairs


@pytest.mark.parametrize(
    ("inputs", "outputs", "named", "left"),
    [
        ("image", "filtered", {}, "filtered=image?"),
        ("image", "filtered", {"filtered": ""}, ""),
        ("a b", "p q", {}, "p=a? p=b? q=a?"),
        ("a b", "p q", {"q": "b"}, "p=a?"),
    ],
)
def test_what_fits_and_is_not_run_is_kept(inputs, outputs, named, left):
    assert written(state_of(random_calls(inputs, outputs), named).untried) == left


def test_certain_pairs_get_a_run_of_their_own():
    state = state_of(random_calls("x h b", "y h_out q"))
    assert [*map(written, state.runs)] == ["h_out=h", "h_out=h q=b?"]


def test_a_fixed_size_state_beside_a_growing_cache_is_no_cache():
    one, two = np.ones((1, 4)), np.ones((2, 4))
    some = [Feed(str(i), {"x": one * i, "past": one, "cross": one, "h": one}) for i in range(4)]
    feeds = divide(some, search_limit=8, seed=0, made_up=False, notices=())
    outputs = [{"present": two, "cross_out": one, "h_out": one * 2} for _ in feeds.search]
    pairs = [Feedback("present", "past"), Feedback("cross_out", "cross"), Feedback("h_out", "h")]
    assert Stream(pairs, feeds, outputs, some).caches == {"present", "cross_out"}


def test_the_user_has_the_last_word():
    assert found("a b", "p q", {"p": "b"}) == "p=b"
    assert found("x h", "y h_out", {"h_out": ""}) == ""
    with pytest.raises(InputError, match="write h_out=h"):
        found("x h", "y h_out", {"h": "h_out"})
    with pytest.raises(InputError, match="Did you mean 'h_out'"):
        found("x h", "y h_out", {"h_ot": "h"})


def test_masks_and_positions_follow_a_growing_cache():
    def step(past):
        ids, cache = np.full((1, 1), past), np.ones((1, past, 4))
        return {"ids": ids, "mask": np.ones((1, past + 1)), "position_ids": ids, "past": cache}

    some = [Feed(str(past), step(past)) for past in (3, 9, 20, 40)]
    feeds = divide(some, search_limit=8, seed=0, made_up=False, notices=())
    outputs = [{"present": np.ones((1, f.shapes["past"][1] + 1, 4))} for f in feeds.search]
    stream = Stream([Feedback("present", "past")], feeds, outputs, some)
    for index in range(12):
        feed = stream.feed(index, {"past": np.ones((1, 25, 4))})
        assert (feed.shapes["mask"], feed.arrays["position_ids"].item()) == ((1, 26), 25)
