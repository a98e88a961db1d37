"""Several targets: their plan, the choice among them, and the CPU beside the real OpenVINO."""

import signal
from types import SimpleNamespace

import pytest

import autotune
from autotune.choice.plan import Plan
from autotune.errors import InputError
from autotune.measure.stats import Interval
from autotune.report.choice import NOT_TIMED, ChoiceReport, Standing, choose
from autotune.spec import Spec
from tests.providers import openvino_runner
from tests.support import (
    one_hot_feeds,
    one_hot_model,
    run,
    run_json,
    save,
    save_feeds,
    start,
    wait_for,
)


def standing(estimate, low):
    return Standing(gain=Interval(estimate, low, 2 * estimate - low))


@pytest.mark.parametrize(
    ("verdict", "own", "other", "expected"),
    [
        ("tie", standing(1, 1), standing(1.3, 1.2), ("improved", "other")),
        ("tie", standing(1, 1), standing(1.3, 1.0), ("tie", "cpu")),
        ("tie", standing(1, 1), NOT_TIMED, ("unconfirmed", "cpu")),
        ("improved", standing(1.5, 1.4), standing(1.51, 1.45), ("improved", "cpu")),
        ("improved", standing(1.5, 1.4), standing(2, 1.8), ("improved", "other")),
        ("corrected", standing(0.6, 0.55), standing(0.95, 0.9), ("corrected", "other")),
        ("corrected", standing(0.9, 0.85), standing(0.8, 0.7), ("corrected", "cpu")),
        ("tie", Standing(reason="off", wrong=True), standing(0.8, 0.7), ("corrected", "other")),
        ("failed", Standing(reason="wrong"), standing(0.8, 0.7), ("corrected", "other")),
    ],
)
def test_another_target_has_to_be_confirmed_and_ahead(verdict, own, other, expected, monkeypatch):
    monkeypatch.setattr("autotune.report.choice.ChoiceReport", ChoiceReport.model_construct)
    reports = {"cpu": SimpleNamespace(verdict=verdict), "other": SimpleNamespace(verdict="tie")}
    report = choose("cpu", "latency", {"cpu": own, "other": other}, reports)
    assert (report.verdict, report.target) == expected
    assert report.speedup == {"cpu": own, "other": other}[report.target].gain


def test_only_tune_takes_several_and_all_have_to_be_there(tmp_path):
    model = save(one_hot_model(), tmp_path)
    with pytest.raises(InputError, match="Only `tune` compares"):
        autotune.validate(model, model, ep="auto")
    with pytest.raises(InputError, match="migraphx cannot be used: to get it"):
        autotune.tune(model, ep=["cpu", "migraphx"], out=tmp_path / "out")
    with pytest.raises(InputError, match="absent"):
        autotune.tune(model, ep="auto", inputs=tmp_path / "absent", out=tmp_path / "out")
    with pytest.raises(InputError, match="absent"):
        library = tmp_path / "absent/libonnxruntime_providers_qnn.so"
        autotune.tune(model, ep=["cpu", "qnn"], ep_library=library, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_options_and_knobs_go_to_the_targets_that_have_them():
    settings = {"model": "m", "ep": "auto", "runner": openvino_runner(), "allow": "native"}
    plan = Plan.of(Spec.parse(settings | {"ep_option": "num_streams=2", "set": "simplify=true"}))
    cpu, openvino = plan.targets.values()
    assert (cpu["ep"], cpu["allow"], cpu["ep_option"]) == ("cpu", ["native"], {})
    assert (openvino["allow"], openvino["ep_option"]) == ([], {"num_streams": "2"})
    assert cpu["set"] == openvino["set"] == {"simplify": "true"}
    with pytest.raises(InputError, match="Did you mean 'num_streams'"):
        Plan.of(Spec.parse(settings | {"ep_option": "num_stream=2"}))


@pytest.mark.slow
def test_the_cpu_and_openvino_are_held_against_one_baseline_across_an_interruption(tmp_path):
    model, inputs = save(one_hot_model(), tmp_path), save_feeds(one_hot_feeds(), tmp_path / "in")
    out = tmp_path / "out"
    given = ["--ep", "cpu", "--ep", "OpenVINO", "--runner", openvino_runner(), "--threads", 1]
    with start("tune", model, "--inputs", inputs, *given, "--trials", 1, "--out", out) as process:
        wait_for(process, "== openvino")
        assert run_json("status", out)["state"] == "running"
        process.send_signal(signal.SIGINT)
        assert f"autotune resume {out}\n" in process.communicate()[1]
    assert run_json("status", out)["state"] == "interrupted"
    report = run_json("resume", out)
    assert (report["verdict"], report["baseline"]) == ("improved", "cpu")
    assert report["standings"]["cpu"]["gain"] == report["targets"]["cpu"]["speedup"]
    assert report["standings"]["openvino"]["process_pairs"] >= 3
    assert report["speedup"] == report["standings"][report["target"]]["gain"]
    assert f"Use {report['target']}" in run("status", out).stdout
    assert "./openvino/bundle/report.html" in (out / "report.html").read_text()
    assert "holds studies already" in run("tune", model, *given, "--out", out, status=2).stderr
    assert "holds studies already" in run("tune", model, "--out", out, status=2).stderr
    assert str(out / "cpu/bundle") in run("replay", out, status=2).stderr
