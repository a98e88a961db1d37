from autotune.report.advice import of_labels
from autotune.report.schema import Agreement


def test_many_changed_labels_name_the_measure_that_holds_them():
    steady = Agreement(output="kind", same=47, total=48)
    assert not list(of_labels([steady, Agreement(output="none", same=0, total=0)]))
    (advice,) = of_labels([steady, Agreement(output="logits", same=75, total=100)])
    assert advice.startswith("25% of the labels in 'logits' change")
    assert advice.endswith("--measure logits=+top1.")
