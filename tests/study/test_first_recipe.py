"""One slow process does not rule out the first informed recipe."""

import pytest

from autotune.space.knob import Knob
from tests.study.simulator import search, simulated

HINTED = Knob(name="hinted", config="hinted", type="bool", default=False, first=True)


@pytest.mark.parametrize(("first_process", "found"), [(0.97, True), (0.6, False)])
def test_a_seeming_tie_is_measured_again_and_a_clear_loss_is_not(first_process, found):
    speeds = iter([first_process])
    study = simulated(0, lambda k: next(speeds, 1.5) if k else 1, knobs=(HINTED,), trials=1)
    (trial,) = search(study)[1]
    assert (trial.gain > 1.3) == found
