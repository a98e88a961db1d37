from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pytest

from autotune import InputError
from autotune.model.census import census
from autotune.model.feeds import Feed
from autotune.objective.errors import Errors, ErrorTracker
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.spec import Spec
from autotune.study.study_file import make_spec
from tests.cases import CASES
from tests.support import save

CLOSE = Limits(0.05, 0.01)
VALUES = np.random.default_rng(0).standard_normal((1, 6, 128)).astype(np.float32)


def errors(*pairs, rules=None, inputs=None):
    tracker = ErrorTracker(rules)
    for index, (reference, actual) in enumerate(pairs):
        tracker.add(Feed(f"feed{index}", inputs or {}), {"y": reference}, {"y": actual})
    return tracker.errors()


def facts(name, folder):
    return census(save(CASES[name]().model, folder))


@pytest.fixture
def rules(tmp_path):
    model = facts("token_ids", tmp_path)
    return lambda **settings: Rules.of(Spec.parse({"model": "m", **settings}), model)


def test_the_worst_feed_counts():
    found = errors((VALUES, VALUES * 1.01), (VALUES, VALUES * 1.06), (VALUES, VALUES))
    assert found.error == pytest.approx(0.06, rel=1e-4)
    assert "feed1" in CLOSE.violation(found)
    assert CLOSE.excess(found) > 0 > CLOSE.excess(errors((VALUES, VALUES * 1.01)))


def test_a_quiet_feed_is_judged_on_the_typical_scale():
    quiet = VALUES * 1e-6
    assert errors((VALUES, VALUES), (VALUES, VALUES), (quiet, quiet * 2)).error < 2e-6


@pytest.mark.parametrize(
    ("reference", "actual", "named"),
    [
        ([1.0, 2.0], [1.0, np.nan], "NaN"),
        ([1.0, np.inf], [1.0, -np.inf], "NaN"),
        ([1.0, np.nan], [1.0, 2.0], "NaN"),
        ([1.0, 2.0], [1.0], "shape"),
        ([0.0, 0.0], [0.0, 1e-9], "all zeros"),
        (["a", "b"], ["a", "c"], "differ"),
    ],
)
def test_differences_that_no_limit_allows(reference, actual, named):
    found = errors((np.array(reference), np.array(actual)))
    assert named in CLOSE.violation(found)
    assert CLOSE.excess(found) > 0


def test_matching_gaps_are_right():
    values = np.array([1, np.nan, -np.inf])
    assert not Limits(1e-3, 0).violation(errors((values, values.copy())))


def test_exact_values_are_pooled_over_feeds():
    labels = np.arange(50)
    found = errors((labels, np.minimum(labels, 48)), (labels, labels), (labels, labels))
    assert not CLOSE.violation(found)
    assert Limits(1e-3, 0).violation(found)


def test_a_wiped_out_channel_fails_under_a_good_overall_figure():
    both = np.abs(VALUES) * np.array([640] * 5 + [1], np.float32)[:, None]
    found = errors((both, both * np.array([1] * 5 + [0], np.float32)[:, None]))
    assert found.error < 0.001
    assert "channel 5 on axis 1" in CLOSE.violation(found)


def test_strict_suits_the_models_number_format(tmp_path):
    assert Limits.of("strict", facts("token_ids", tmp_path), Errors(error=0.01)).error == 1e-3
    assert Limits.of("strict", facts("float16_model", tmp_path), None).error == 1e-2
    quantized = facts("already_quantized", tmp_path)
    assert Limits.of("strict", quantized, Errors(error=0.01)).error == pytest.approx(0.015)
    assert Limits.of("strict", quantized, Errors(error=0.2)).error == 0.05


def test_cosine_ignores_scale_but_not_one_bad_row(rules):
    own = rules(measure=["y=cosine:0.99"])
    limits = replace(CLOSE, losses=own.allowed)
    assert not limits.violation(errors((VALUES, VALUES * 3), rules=own))
    turned = VALUES.copy()
    turned[0, 2] = turned[0, 3]
    assert "cosine" in limits.violation(errors((VALUES, turned), rules=own))


def test_top_k_counts_the_choices_that_changed(rules):
    own = rules(measure={"*": "top2:0.9"})
    reference = np.array([[4.0, 3, 2, 1], [1, 5, 5, 5]])
    actual = np.array([[4.0, 2, 3, 1], [0, 1, 9, 9]])
    assert errors((reference, actual), rules=own).losses == {"top-2 disagreement of 'y'": 0.25}


def test_order_counts_swapped_pairs_along_a_rerankers_batch(rules):
    reference, actual = np.array([[4.0], [3], [2], [1]]), np.array([[9.0], [5], [6], [0]])
    found = errors((reference, actual), rules=rules(measure={"y": "order"}))
    assert found.losses == {"share of swapped pairs of 'y'": pytest.approx(1 / 6)}
    assert found.error == 0
    assert errors((reference[:1], actual[:1]), rules=rules(measure={"y": "order"})).error > 1
    assert errors((reference, actual), rules=rules(measure={"y": "+order"})).error > 0.5
    for rule, loss in {"top1@0": 0, "top2@0": 0.5}.items():
        found = errors((reference, actual), rules=rules(measure={"y": rule}))
        assert [*found.losses.values()] == [loss]


@pytest.mark.parametrize(
    ("length", "gap", "tied"),
    [(12, 2e-6, True), (12, 1e-5, False), (300, 1e-5, True), (300, 2e-4, False)],
)
def test_only_scores_within_the_rounding_of_float32_may_swap(rules, length, gap, tied):
    reference = np.array([1, 1 - gap, *np.linspace(0, -11.41, length - 2)])
    actual = np.array([1 - gap, 1, *reference[2:]])
    found = errors((reference, actual), rules=rules(measure={"y": "order"}))
    assert (found.losses["share of swapped pairs of 'y'"] == 0) == tied


def test_tokens_count_the_sequences_whose_next_token_changes(rules):
    reference = VALUES.reshape(6, 2, 64)
    actual = reference * 2
    actual[:, 0] *= -1
    actual[1, 1] *= -1
    found = errors((reference, actual), rules=rules(measure={"y": "tokens"}))
    assert found.losses == {"share of changed tokens of 'y'": pytest.approx(1 / 6)}


@pytest.mark.parametrize(
    ("settings", "lossy"),
    [
        ({"measure": "y=order"}, True),
        ({"measure": "y=+order"}, False),
        ({"measure": "y=ignore"}, False),
        ({"measure": "y=order", "quality": "strict"}, False),
    ],
)
def test_a_rule_in_place_of_the_limit_opens_the_search(settings, lossy):
    assert make_spec("m.onnx", settings).lossy == lossy


def test_padded_positions_are_not_judged(rules):
    junk = VALUES.copy()
    junk[0, 4:] = np.nan
    own, mask = rules(mask=["y=segment_ids"]), np.array([[1, 1, 1, 1, 0, 0]])
    assert not CLOSE.violation(errors((VALUES, junk), rules=own, inputs={"segment_ids": mask}))
    assert CLOSE.violation(errors((VALUES, junk), rules=own, inputs={"segment_ids": mask + 1}))


def test_an_ignored_output_is_not_compared():
    assert errors((VALUES, VALUES[:0]), rules=Rules(ignored=frozenset("y"))) == Errors(feeds=1)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"measure": ["yy=cosine"]}, "Did you mean 'y'"),
        ({"measure": ["y=cosine:99"]}, "up to 1"),
        ({"measure": ["y=ignore"]}, "every output"),
        ({"mask": ["y=segments"]}, "Did you mean 'segment_ids'"),
    ],
)
def test_bad_rules(rules, settings, named):
    with pytest.raises(InputError, match=named):
        rules(**settings)


def test_the_search_refuses_a_long_tail_that_is_within_the_limit_so_far():
    def errors(spread):
        tracker = ErrorTracker()
        for each in spread:
            tracker.add(Feed("", {}), {"y": np.ones(1)}, {"y": np.array([1 + each])})
        return tracker.errors()

    limits = Limits(0.05, 0.01)
    steady, tailed = errors([0.034, 0.036] * 8), errors([0.002] * 12 + [0.036] * 4)
    assert not limits.for_search().violation(steady)
    assert "could reach" in limits.for_search().violation(tailed)
    assert not limits.violation(tailed)


@pytest.mark.parametrize("sigma", [0.6, 1.0])
def test_about_one_feed_in_2000_is_beyond_the_estimate_of_a_long_tail(sigma):
    rng, beyond = np.random.default_rng(0), []
    for sample in 0.001 * rng.lognormal(0, sigma, (400, 24)):
        tracker = ErrorTracker()
        for each in sample:
            tracker.add(Feed("", {}), {"y": np.ones(1)}, {"y": np.array([1 + each])})
        beyond.append(1 - NormalDist(0, sigma).cdf(np.log(tracker.errors().far_reach / 0.001)))
    assert 0.3 < 2000 * np.mean(beyond) < 2


def test_the_estimate_of_a_tail_has_no_jump():
    estimates = [Errors(error=worst, reach=1).far_reach for worst in np.geomspace(1, 0.1, 200)]
    steps = np.diff(np.log(estimates))
    assert estimates[0] == 1 and steps.min() >= 0 and steps.max() < 0.03
