import pytest

from autotune import InputError
from autotune.measure.paired import Pair
from autotune.objective.metrics import Footprint, Reading
from autotune.objective.objective import Objective, first_won
from autotune.objective.resource_limits import over_resource_limit, read_resource_limits
from autotune.space.recipe import Recipe
from autotune.store.ranking import best_trial, pareto_front
from autotune.store.records import Result, Trial

TWO_SHAPES = Reading((Pair("short", (1.0,), (2.0,)), Pair("long", (9.0,), (3.0,))))


def reading(speedup, shrink):
    return Reading(
        (Pair("", (speedup,), (1.0,)),), Footprint(size=shrink * 1000), Footprint(size=1000)
    )


@pytest.mark.parametrize(
    ("criterion", "gain"),
    [("sum", 2), ("max-latency", 3), ("average-speedup", 1.75), ("max-speedup", 3)],
)
def test_a_criterion_combines_the_shapes(criterion, gain):
    assert Objective.named("latency", criterion).gain([TWO_SHAPES]) == pytest.approx(gain)


def test_a_rare_shape_cannot_carry_a_loss_on_the_common_one():
    skewed = Reading((Pair("short", (1.0,), (2.0,), feeds=60), Pair("long", (9.0,), (3.0,))))
    assert Objective.named("latency").gain([skewed]) == pytest.approx(69 / 123)


def test_tail_sees_what_the_median_does_not():
    spiky = Reading((Pair("", (1.0,) * 40, (0.5,) * 36 + (4.0,) * 4),))
    assert Objective.named("latency").gain([spiky]) == pytest.approx(2)
    assert Objective.named("tail").gain([spiky]) == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("speedup", "shrink", "won"),
    [(1.5, 1, "latency"), (1, 4, "size"), (0.7, 4, None), (1.01, 1, None)],
)
def test_a_later_objective_wins_only_if_the_earlier_ones_hold(speedup, shrink, won):
    objectives = [Objective.named("latency"), Objective.named("size")]
    winner = first_won(objectives, [reading(speedup, shrink)] * 6)
    assert (winner and winner.name) == won


def test_the_front_and_its_leader():
    gains = [(2.0, 1.0), (1.98, 3.0), (1.0, 4.0), (0.9, 3.5), ()]
    trials = [Trial(n, Recipe(), "", Result("measured"), each) for n, each in enumerate(gains)]
    assert [trial.number for trial in pareto_front(trials)] == [0, 1, 2]
    assert best_trial(trials).number == 1


def test_a_limit_holds_for_every_shape():
    assert not over_resource_limit(read_resource_limits({"latency": "3.5 s"}), [TWO_SHAPES])
    assert "latency of 3 s" in over_resource_limit(
        read_resource_limits({"Latency": "2500ms"}), [TWO_SHAPES]
    )
    with pytest.raises(InputError, match="size=25MB"):
        read_resource_limits({"size": 25})
