"""A champion stays right on inputs unlike its feeds, and its figures are true."""

import os
import subprocess

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import autotune
from autotune.objective.metrics import overall
from tests import later_cases as cases
from tests.study.test_cases import agree
from tests.support import COMMAND, load_champion, reference_session, save, save_feeds

pytestmark = pytest.mark.slow


def tune(case, folder, **settings):
    inputs = save_feeds(case.feeds, folder / "feeds")
    settings = {"threads": 1, "trials": 1, "out": folder / "out"} | settings
    report = autotune.tune(save(case.model, folder), inputs=inputs, quiet=True, **settings)
    return report, load_champion(report.bundle), reference_session(folder / "model.onnx")


@pytest.mark.parametrize("make", [cases.two_towers, cases.same_axis_name, cases.shrinking_resize])
def test_the_champion_is_right_on_later_inputs(tmp_path, make):
    case = make()
    report, champion, reference = tune(case, tmp_path)
    assert (report.verdict, report.quality.status) == ("improved", "verified")
    assert not any("taken out" in notice for notice in report.notices)
    for feed in case.later:
        agree(reference.run(None, feed), champion.run(None, feed), 1e-3)
    if make is cases.shrinking_resize:
        assert (report.costs.before.opset, report.costs.after.opset) == (10, 18)
        assert "The graph was upgraded from opset 10 to 18." in report.notices


def test_a_nan_stays_where_it_was_or_the_report_says_otherwise(tmp_path):
    case = cases.nan_pixel()
    report, champion, reference = tune(case, tmp_path)
    far = np.ones((48, 48), bool)
    far[20:23, 20:23] = False
    outputs = [[s.run(None, f)[0][..., far] for s in (reference, champion)] for f in case.later]
    unchanged = all(np.allclose(*pair, atol=1e-2) for pair in outputs)
    said = any("NaN" in caveat and "tile" in caveat for caveat in report.quality.caveats)
    assert unchanged or (said and "NaN" in (report.bundle / "report.html").read_text())


def test_skewed_padding_counts_every_feed_by_its_time(tmp_path):
    report = tune(cases.skewed_padding(), tmp_path)[0]
    for gain, strata in (
        (report.speedup, report.confirmation.amounts["latency"]),
        ((again := autotune.replay(report.bundle, quiet=True).validation).speedup, again.latency),
    ):
        # A quarter of the feeds has nothing to trim, which bounds the gain on any machine.
        assert 1.5 < gain.estimate < 4.4
        mean = overall(strata)
        assert (mean.feeds, mean.baseline / mean.candidate) == (36, pytest.approx(gain.estimate))
    assert max(report.importance, key=report.importance.get) == "trim_padding"
    assert report.costs.after.memory and report.costs.after.load_seconds
    assert report.command == "autotune tune model.onnx --threads 1 --inputs feeds --trials 1"


def test_a_model_that_is_slower_on_its_rare_heavy_feeds_is_slower(tmp_path):
    case, other = cases.early_exit(), tmp_path / "other.onnx"
    onnx.save(cases.early_exit(other=True).model, other)
    inputs = save_feeds(case.feeds, tmp_path / "feeds")
    found = autotune.validate(save(case.model, tmp_path), other, inputs=inputs, threads=1)
    assert found.verdict == "slower"
    assert "slower on 5 of the 36 feeds" in found.summary


def test_the_layers_after_a_sensitive_phase_are_tuned(tmp_path):
    case = cases.sensitive_phase()
    report, champion, _ = tune(case, tmp_path, set={"toom_cook": True, "toom_cook.tile": "all"})
    assert report.verdict in ("improved", "tie") and not report.baseline_fault
    assert report.amplification.node == "Sin_6" and "'Sin_6'" in report.warnings[0]
    assert report.history[0].status == "measured" and report.history[0].error > 0
    default = ort.InferenceSession(tmp_path / "model.onnx")
    agree(default.run(None, case.feeds[0]), champion.run(None, case.feeds[0]), 1e-3)


def test_a_stream_stays_within_the_limit_on_its_own_state(tmp_path):
    case = cases.streaming_state()
    report, *sessions = tune(case, tmp_path, quality="close", trials=4, space="quantization")
    assert report.quality.state.pairs == {"h_out": "h", "c_out": "c"}
    assert any("quantize" in row.knobs for row in report.history)
    rng, states = np.random.default_rng(7), [case.feeds[0]] * 2
    for _ in range(500):
        x = rng.standard_normal((1, 80), np.float32)
        runs = [s.run(None, state | {"x": x}) for s, state in zip(sessions, states, strict=True)]
        states = [{"h": h, "c": c} for _, h, c in runs]
        agree(runs[1][:1], runs[0][:1], 0.05)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or os.cpu_count() < 2, reason="taskset")
def test_a_limit_on_cpus_is_beside_the_verdict(tmp_path):
    model, cpu = save(cases.nan_pixel().model, tmp_path), min(os.sched_getaffinity(0))
    words = ["tune", model, "--budget", "1s", "--out", tmp_path / "out"]
    done = subprocess.run(
        ["taskset", "-c", str(cpu), *COMMAND, *words], capture_output=True, text=True
    )
    assert "Warning Only 1 of this machine's" in " ".join(done.stdout.split())
    assert "UNCONFIRMED" in done.stdout and "Quality" not in done.stdout
