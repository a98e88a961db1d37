"""Whole studies on the real runtime, through `autotune.tune`."""

import json
import shutil
import subprocess
import sys
from wsgiref.util import setup_testing_defaults

import numpy as np
import onnx
import onnx.reference
import onnxruntime as ort
import optuna
import optuna_dashboard
import pytest
from optuna.trial import TrialState
from pydantic import TypeAdapter

import autotune
from autotune.builder.child.build_jobs import build_recipe
from autotune.builder.processes import open_processes
from autotune.model.census import census
from autotune.report.assemble import assemble
from autotune.space.recipe import Recipe
from autotune.store.store import Store
from autotune.study.state import read_record, stage_of
from autotune.targets.target import Target
from tests.nets import plain_mlp, wide_cnn
from tests.support import (
    one_hot_feeds,
    one_hot_model,
    optuna_study,
    save,
    save_feeds,
    write_case,
)


@pytest.fixture(scope="module")
def won(tmp_path_factory):
    folder = tmp_path_factory.mktemp("won")
    model, inputs = save(one_hot_model(), folder / "m"), save_feeds(one_hot_feeds(), folder / "in")
    out = folder / ("a b%20é#" if sys.platform == "win32" else "a b%20é?#")
    return autotune.tune(model, inputs=inputs, out=out, threads=1, trials=4), model


def test_a_win_is_confirmed_and_verified(won):
    report, _ = won
    assert report.verdict == "improved"
    assert 1.02 < report.speedup.low <= report.speedup.estimate <= report.speedup.high
    assert report.confirmation.process_pairs >= 4
    assert (report.quality.status, report.quality.held_out_feeds) == ("verified", 3)
    assert report.quality.other_shapes == ("ids=2x64", "ids=5x64")
    assert report.stop_reasons == ("trials",)
    assert "one_hot_gather" in [change.knob for change in report.changes]
    assert json.loads((report.bundle / "report.json").read_text()) == report.model_dump(mode="json")


def test_nothing_is_left_beside_the_model_or_in_scratch(won):
    report, model = won
    assert [path.name for path in model.parent.iterdir()] == ["model.onnx"]
    left = {path.name for path in report.bundle.parent.iterdir()}
    assert left <= {
        "bundle",
        "promotion_handoff.json",
        "study.db",
        ".autotune-lock",
        ".study.db-lock",
    }


def test_a_moved_bundle_loads_without_autotune_at_any_batch(won, tmp_path):
    report, model = won
    shutil.copytree(report.bundle, tmp_path / "moved")
    ids = np.random.default_rng(1).integers(0, 2048, (5, 64))
    np.save(tmp_path / "ids.npy", ids)
    script = (
        "import sys; sys.modules.update(autotune=None, onnx=None); import numpy as np, load;"
        "np.save('../y.npy', load.load().run(None, {'ids': np.load('../ids.npy')})[0])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path / "moved", check=True)
    expected = ort.InferenceSession(model).run(None, {"ids": ids})[0]
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected, atol=1e-5)


def test_the_report_is_a_function_of_the_database(won):
    report, _ = won
    with Store.open(report.bundle.parent) as store:
        assert stage_of(store) == "done"
        assert assemble(read_record(store)) == report.model_copy(update={"bundle": None})


def test_model_and_recipe_rebuild_the_same_bytes(won, tmp_path):
    report, model = won
    recipe = TypeAdapter(Recipe).validate_json((report.bundle / "recipe.json").read_text())
    with open_processes(Target.named("cpu", {}, 1)) as processes:
        rebuilt = processes.run(build_recipe, census(model), recipe, tmp_path / "again.onnx")
    assert rebuilt.file.path.read_bytes() == (report.bundle / "champion.onnx").read_bytes()


def test_the_dashboard_serves_the_trials(won, tmp_path):
    shutil.copy(won[0].bundle.parent / "study.db", tmp_path)
    app = optuna_dashboard.wsgi(optuna.storages.RDBStorage(f"sqlite:///{tmp_path / 'study.db'}"))
    request = {"PATH_INFO": "/api/studies/1"}
    setup_testing_defaults(request)
    served = json.loads(b"".join(app(request, lambda status, headers, *_: None)))
    assert len(served["trials"]) == 4
    assert served["objective_names"] == ["times faster"]
    best = optuna_study(tmp_path).best_trial
    assert served["best_trials"][0]["number"] == best.number
    assert best.params["one_hot_gather"] is True
    assert best.user_attrs["result"]["readings"][0]["pairs"][0]["baseline"]


def test_tune_never_overwrites_a_study(won):
    report, model = won
    before = (report.bundle.parent / "study.db").read_bytes()
    with pytest.raises(autotune.InputError, match="autotune resume"):
        autotune.tune(model, out=report.bundle.parent)
    assert (report.bundle.parent / "study.db").read_bytes() == before


def test_bad_input_leaves_no_study_behind(tmp_path):
    case = write_case("opset_too_new", tmp_path / "m")
    with pytest.raises(autotune.InputError, match="99"):
        autotune.tune(**case, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_crash_costs_one_trial_and_a_tie_keeps_the_original(tmp_path):
    (tmp_path / "own.toml").write_text(
        '[[knob]]\nname = "harm"\ntype = "choice"\ndefault = "none"\n'
        'values = ["crash", "refuse", "slow"]\noption = "graph_optimization_level"\n'
        'writes = { refuse = "NO_SUCH", slow = "ORT_DISABLE_ALL", crash = "ORT_ENABLE_BASIC" }\n'
    )
    (tmp_path / "score.py").write_text(
        "import os\n"
        "def score(session):\n"
        "    if 'BASIC' in str(session.get_session_options().graph_optimization_level):\n"
        "        os.abort()\n"
        "    return 1\n"
    )
    # Without constant folding, this model computes a large product on every run.
    model = plain_mlp()
    big = onnx.numpy_helper.from_array(np.full((512, 512), 1e-4, np.float32), "big")
    model.graph.initializer.append(big)
    model.graph.node[-1].output[0] = "before"
    for op, inputs, out in [
        ("MatMul", ["big"] * 2, "p"),
        ("ReduceMean", ["p"], "m"),
        ("Add", ["before", "m"], "y"),
    ]:
        model.graph.node.append(onnx.helper.make_node(op, inputs, [out]))
    path = save(model, tmp_path)
    report = autotune.tune(
        path,
        out=tmp_path / "out",
        threads=1,
        space=["quantization", tmp_path / "own.toml"],
        evaluator=f"{tmp_path / 'score.py'}:score",
    )
    trials = {trial.params["harm"]: trial for trial in optuna_study(tmp_path / "out").trials}
    states = {name: trial.state for name, trial in trials.items()}
    assert states == {
        "crash": TrialState.FAIL,
        "refuse": TrialState.PRUNED,
        "slow": TrialState.COMPLETE,
    }
    assert "died" in trials["crash"].user_attrs["reason"]
    assert trials["refuse"].constraints["quality"] > 0
    assert (report.verdict, report.stop_reasons) == ("tie", ("exhausted",))
    assert report.summary.startswith("Keep your model")
    assert report.quality.status == "provisional"
    assert (report.bundle / "champion.onnx").read_bytes() == path.read_bytes()


def test_a_budget_too_short_claims_nothing(tmp_path):
    report = autotune.tune(save(one_hot_model(), tmp_path), out=tmp_path / "out", budget=0.01)
    assert (report.verdict, report.stop_reasons) == ("unconfirmed", ("budget",))
    assert report.speedup.high == 1
    assert (report.bundle / "champion.onnx").read_bytes() == (tmp_path / "model.onnx").read_bytes()


@pytest.mark.slow
def test_a_second_study_opens_with_the_first_ones_champion(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    model, settings = save(one_hot_model(), tmp_path), {"threads": 1, "trials": 1}
    first = autotune.tune(model, out=tmp_path / "first", set={"memory_reuse": False}, **settings)
    survey = max((tmp_path / "cache" / "models").iterdir(), key=lambda file: file.stat().st_size)
    survey.write_text("damaged")
    autotune.tune(model, out=tmp_path / "second", **settings)
    (trial,) = optuna_study(tmp_path / "second").trials
    assert trial.user_attrs["recipe"]["knobs"] == first.confirmation.knobs
    assert trial.params["memory_reuse"] is False
    assert json.loads(survey.read_text())["version"] == 1


@pytest.mark.slow
def test_a_second_study_takes_its_kernel_timings_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    model, settings = (
        save(wide_cnn(), tmp_path),
        {"threads": 1, "trials": 1, "space": "quantization"},
    )
    for out in ("first", "second"):
        autotune.tune(model, out=tmp_path / out, set={"toom_cook.tile": 4}, **settings)
    first, second = (optuna_study(tmp_path / out) for out in ("first", "second"))
    assert first.user_attrs["calibration"]["measured"] > 0
    assert second.user_attrs["calibration"]["measured"] == 0
    sites = second.trials[0].user_attrs["recipe"]["sites"]
    assert [site["variant"] for site in sites.values()] == ["4", "4"]
    assert second.trials[0].state == TrialState.COMPLETE
