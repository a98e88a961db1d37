from types import SimpleNamespace

import pytest

from autotune.report.advice import _faster_unconfirmed, of_labels
from autotune.report.schema import Agreement
from autotune.space.recipe import Recipe
from autotune.store.records import Result, Trial


def test_many_changed_labels_name_the_measure_that_holds_them():
    steady = Agreement(output="kind", same=47, total=48)
    assert not list(of_labels([steady, Agreement(output="none", same=0, total=0)]))
    (advice,) = of_labels([steady, Agreement(output="logits", same=75, total=100)])
    assert advice.startswith("25% of the labels in 'logits' change")
    assert advice.endswith("--measure logits=+top1.")


@pytest.mark.parametrize(
    ("gain", "breach", "confirmed", "named"),
    [
        (2, "", False, True),
        (1.4, "", False, False),
        (2, "wrong", False, False),
        (2, "", True, False),
    ],
)
def test_a_faster_finalist_that_had_no_time_to_be_confirmed_is_named(
    gain, breach, confirmed, named
):
    trial = Trial(7, Recipe({"a": True}), "", Result("measured", excess=-1), (gain,))
    finalist = SimpleNamespace(trial=7, vetting=True, breach=breach, confirmed=confirmed)
    report = SimpleNamespace(objective=SimpleNamespace(estimate=1.4))
    record = SimpleNamespace(finalists=[finalist], trials=[trial])
    assert _faster_unconfirmed(report, record) == (trial if named else None)
