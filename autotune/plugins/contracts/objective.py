"""The contract of every objective: its gain is a ratio, and above 1 for the better side."""

from __future__ import annotations

import pytest

from autotune.measure.paired import Pair
from autotune.objective.metrics import Footprint, Reading
from autotune.objective.objective import Objective
from autotune.objective.resource_limits import show_amount


def reading(baseline: float, candidate: float) -> Reading:
    """Make up a reading in which all of each side's costs are scaled by one factor."""

    def seconds(cost: float, base: float) -> tuple[float, ...]:
        return tuple(cost * base * (1 + run / 100) for run in range(50))

    def footprint(cost: float) -> Footprint:
        return Footprint(int(cost * 4e6), int(cost * 9e7), cost / 5, cost / 9, 1 - cost / 4)

    shapes = enumerate((("x=1x8", 0.002), ("x=4x8", 0.007)))
    pairs = tuple(
        Pair(shape, seconds(baseline, base), seconds(candidate, base), 3, stratum)
        for stratum, (shape, base) in shapes
    )
    return Reading(pairs, footprint(baseline), footprint(candidate), bursts=pairs)


class ObjectiveContract:
    """Computes the objective `name` on made-up readings."""

    def test_equal_sides_tie(self, name: str) -> None:
        assert Objective.named(name).gain([reading(1, 1)]) == pytest.approx(1)

    def test_less_of_every_cost_is_a_gain(self, name: str) -> None:
        assert Objective.named(name).gain([reading(2, 1)]) > 1

    def test_swapping_the_sides_inverts_the_gain(self, name: str) -> None:
        gain = Objective.named(name).gain
        assert gain([reading(2, 1)]) * gain([reading(1, 2)]) == pytest.approx(1)

    def test_the_same_readings_give_the_same_gain(self, name: str) -> None:
        """Reports and resumed studies compute it again, from the stored readings."""
        gain = Objective.named(name).gain
        assert gain([reading(3, 2)]) == gain([reading(3, 2)])

    def test_a_report_can_describe_it(self, name: str) -> None:
        objective = Objective.named(name)
        assert objective.about and objective.better
        assert show_amount(objective.metric, objective.amounts([reading(2, 1)])[0].candidate)
