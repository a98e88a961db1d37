"""How one budget is shared among a program's models."""

import pytest

from autotune.apps.plan import share_of_budget


@pytest.mark.parametrize(
    ("left", "weights", "seconds"),
    [(300, [66, 32, 2], 178.8), (300, [80, 20], 204), (100, [80, 20], 65), (40, [2], 40)],
)
def test_only_a_model_with_much_of_the_time_gets_an_equal_share(left, weights, seconds):
    assert share_of_budget(left, weights) == pytest.approx(seconds)


def test_many_small_models_share_the_budget_by_their_time():
    assert share_of_budget(300, [1] * 20) == pytest.approx(15)
