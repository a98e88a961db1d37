"""Whole studies with other objectives, limits and the user's own evaluator."""

import json
from importlib import resources

import numpy as np
import onnxruntime as ort
import pytest

import autotune
from tests.nets import WIDTH, Net, tensor
from tests.support import (
    load_champion,
    one_hot_feeds,
    one_hot_model,
    optuna_study,
    save,
    save_feeds,
)

pytestmark = pytest.mark.slow

ACCURACY = f"{resources.files('autotune.data.objectives') / 'accuracy.py'}:accuracy"


def classifier():
    net = Net()
    net.mlp("x", cols=10, out="y")
    return net.model([tensor("x", ["batch", WIDTH])], [tensor("y", ["batch", 10])])


@pytest.fixture
def labelled(tmp_path, monkeypatch):
    """A classifier whose labels are its own answers, in the working folder."""
    model = save(classifier(), tmp_path)
    x = np.random.default_rng(0).standard_normal((400, WIDTH), np.float32)
    labels = ort.InferenceSession(model).run(None, {"x": x})[0].argmax(1)
    np.savez(tmp_path / "labelled.npz", x=x, labels=labels)
    monkeypatch.chdir(tmp_path)
    return {"model": model, "dataset": "labelled.npz", "batch_size": 10, "threads": 1, "out": "out"}


def test_the_evaluator_rejects_what_the_error_limit_lets_through(labelled, tmp_path):
    report = autotune.tune(
        **labelled,
        quality=0.9,
        objective="size",
        space="quantization",
        evaluator=ACCURACY,
        max_drop=0,
        trials=3,
    )
    reasons = [
        trial.user_attrs.get("reason", "") for trial in optuna_study(tmp_path / "out").trials
    ]
    assert any("evaluator's score" in reason for reason in reasons)
    assert report.quality.score.baseline == report.quality.score.champion == 1


def test_an_evaluator_takes_the_reference_and_holds_data_out(labelled, tmp_path):
    (tmp_path / "own.py").write_text(
        "import numpy as np\n"
        "def score(session, reference, held_out):\n"
        "    feed = {'x': np.load('labelled.npz')['x']}\n"
        "    error = abs(session.run(None, feed)[0] - reference.run(None, feed)[0]).max()\n"
        "    return float(error < (1e-4 if held_out else 1e4))\n"
    )
    settings = {"quality": 0.9, "objective": "size", "space": "quantization", "trials": 2}
    report = autotune.tune(**labelled, **settings, evaluator="own.py:score")
    assert report.verdict == "tie"
    assert "on its held-out data" in report.disqualified[0].reason


def test_an_evaluator_that_raises_on_the_baseline_stops_the_study(labelled, tmp_path):
    (tmp_path / "broken.py").write_text("def score(session):\n    return 1 / 0\n")
    with pytest.raises(autotune.InputError, match="baseline: ZeroDivisionError at line 2"):
        autotune.tune(**labelled, evaluator="broken.py:score")
    assert not (tmp_path / "out").exists()


def test_a_size_limit_constrains_a_latency_study(labelled):
    report = autotune.tune(**labelled, quality="close", limit={"size": "40kB"}, trials=6)
    assert report.verdict in ("corrected", "improved")
    assert "size" in report.baseline_fault
    assert (report.bundle / "champion.onnx").stat().st_size <= 40_000


def test_a_limit_that_nothing_meets_fails(labelled):
    report = autotune.tune(**labelled, limit=["size=1kB"], trials=2, space="flags")
    assert (report.verdict, report.speedup, report.trials) == ("failed", None, {"rejected": 2})
    assert {path.stem for path in report.bundle.iterdir()} == {"report", "manifest"}


def test_throughput_is_measured_with_the_batch_that_it_reports(labelled):
    settings = labelled | {"batch_size": 1, "space": "quantization"}
    report = autotune.tune(**settings, objective="throughput", set={"batch": 16})
    assert (report.verdict, report.objective.name) == ("improved", "throughput")
    assert "x=16x128" in report.quality.other_shapes
    assert json.loads((report.bundle / "session.json").read_text())["serving"] == {"batch": 16}


def test_several_objectives_give_a_front_whose_points_export(tmp_path):
    model, inputs = save(one_hot_model(), tmp_path), save_feeds(one_hot_feeds(), tmp_path / "in")
    out, settings = tmp_path / "out", {"threads": 1, "quality": "close", "trials": 4}
    report = autotune.tune(model, inputs=inputs, out=out, objective="size,latency", **settings)
    assert [gain.name for gain in report.objectives] == ["size", "latency"]
    assert (report.verdict, report.objective.name) == ("improved", "size")
    size = (report.bundle / "champion.onnx").stat().st_size
    assert report.objective.estimate == pytest.approx(model.stat().st_size / size)
    assert "smaller" in report.summary
    study = optuna_study(out)
    assert {point.trial for point in report.front} == {trial.number for trial in study.best_trials}

    others = (t for t in study.trials if t.values and t.number != report.confirmation.trial)
    other = max(others, key=lambda trial: max(trial.values))
    exported = autotune.export(out, other.number, tmp_path / "other")
    assert (exported.verdict, exported.confirmation.trial) == ("improved", other.number)
    assert load_champion(exported.bundle).run(None, one_hot_feeds()[0])[0].shape == (1, 64, WIDTH)
    assert json.loads((report.bundle / "report.json").read_text()) == report.model_dump(mode="json")


def test_a_quantized_classifier_with_a_free_batch_survives_its_other_sizes(tmp_path):
    net = Net()
    net.mlp("x", cols=1000, out="y")
    model = net.model([tensor("x", ["n", WIDTH])], [tensor("y", ["n", 1000])])
    settings = {"quality": "close", "objective": "size", "threads": 1, "trials": 1}
    report = autotune.tune(save(model, tmp_path), out=tmp_path / "out", **settings)
    assert (report.verdict, report.disqualified) == ("improved", ())
    assert report.quality.other_shapes


def test_an_axis_that_is_pooled_is_no_batch(tmp_path):
    net = Net()
    net.op("ReduceMean", net.dense("x"), axes=[0], out="y")
    model = net.model([tensor("x", ["frames", WIDTH])], [tensor("y", [1, WIDTH])])
    settings = {"objective": "throughput", "set": {"batch": 8}, "space": "flags"}
    with pytest.raises(autotune.InputError, match="do not give what they give apart"):
        autotune.tune(save(model, tmp_path), out=tmp_path / "out", **settings)


def test_a_limit_that_a_measure_replaces_is_not_claimed(tmp_path):
    net = Net()
    net.mlp("x", out="y")
    model = save(net.model([tensor("x", [1, WIDTH])], [tensor("y", [1, WIDTH])]), tmp_path)
    autotune.tune(model, out=tmp_path / "out", measure={"y": "cosine:0.99"}, quick=True, trials=1)
    claims = json.loads((tmp_path / "out" / "promotion_handoff.json").read_text())["verified"]
    assert any("cosine" in claim for claim in claims)
    assert not any("of the reference" in claim for claim in claims)


def test_a_measure_that_cannot_fail_is_refused(tmp_path):
    net = Net()
    net.op("Sigmoid", net.dense("x", cols=1), out="y")
    model = save(net.model([tensor("x", [1, WIDTH])], [tensor("y", [1, 1])]), tmp_path)
    with pytest.raises(autotune.InputError, match="always zero"):
        autotune.tune(model, out=tmp_path / "out", quality="close", measure={"y": "cosine"})
