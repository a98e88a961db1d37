"""Finding the outputs that feed back."""

from types import SimpleNamespace

import numpy as np
import pytest

from autotune import InputError
from autotune.model.facts import Port
from autotune.model.feeds import Feed, divide
from autotune.model.state import Feedback, find_state, named_state
from autotune.model.stream import Stream


def found(inputs, outputs, named=None, recorded=False):
    """Give the pairs of a model whose ports are all [1, 8]; a guess ends in a question mark."""
    rng = np.random.default_rng(0)

    def arrays(names):
        return {name: rng.standard_normal((1, 8), np.float32) for name in names.split()}

    calls = [(arrays(inputs), arrays(outputs)) for _ in range(8)]
    for (_, earlier), (later, _) in zip(calls, calls[1:] * recorded, strict=False):
        later[inputs.split()[0]] = earlier[outputs.split()[-1]]
    results = {Feed(str(i), given): returned for i, (given, returned) in enumerate(calls)}
    feeds = divide(list(results), search_limit=8, seed=0, made_up=False, notices=())
    ports = ([Port(n, "float32", (1, 8)) for n in names.split()] for names in (inputs, outputs))
    model = SimpleNamespace(**dict(zip(("inputs", "outputs"), ports, strict=True)))
    own = [results[feed] for feed in feeds.search]
    pairs = find_state(model, feeds, own, named_state(named or {}, model))
    return " ".join(f"{pair}{'?' * pair.guessed}" for pair in pairs)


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
