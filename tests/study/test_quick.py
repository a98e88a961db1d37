"""`--quick`, and the timing of layers that a resume goes on with."""

from dataclasses import replace

import optuna
import pytest

import autotune
from autotune.evaluate.check import Checker
from autotune.evaluate.records import Findings
from tests.nets import wide_cnn
from tests.support import one_hot_feeds, one_hot_model, save, save_feeds


@pytest.mark.slow
def test_quick_confirms_the_first_recipe_and_a_resume_searches_on(tmp_path):
    model, inputs = save(one_hot_model(), tmp_path), save_feeds(one_hot_feeds(), tmp_path / "in")
    out = tmp_path / "study"
    quick = autotune.tune(model, inputs=inputs, out=out, threads=1, quick=True, quiet=True)
    assert (quick.verdict, quick.trials) == ("improved", {"measured": 1})
    assert quick.stop_reasons == ("quick",)
    assert quick.quality.status == "verified"
    assert "autotune resume" in quick.advice[0]

    later = autotune.resume(out, trials=2, quiet=True)
    assert (later.verdict, sum(later.trials.values())) == ("improved", 2)
    assert not any("--quick" in advice for advice in later.advice)


@pytest.mark.slow
def test_each_task_is_an_optuna_study_of_its_choices(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", str(tmp_path / "cache"))
    out, model = tmp_path / "study", save(wide_cnn(), tmp_path)
    autotune.tune(model, out=out, threads=1, space=["kernels"], trials=1, quiet=True)

    storage = f"sqlite:///{out / 'study.db'}"
    (name,) = set(optuna.get_all_study_names(storage)) - {"autotune"}
    assert name.startswith("autotune/Conv 1x64x24x24")
    trials = optuna.load_study(study_name=name, storage=storage).trials
    speedups = {trial.params["choice"]: trial.value for trial in trials}
    assert speedups["stock"] == 1
    assert any(choice.startswith("toom_cook") and gain > 0 for choice, gain in speedups.items())
    # They are no trials of the study, which has none at all if every kernel lost.
    assert len(autotune.trials(out)) <= 1 < len(trials)


@pytest.mark.slow
def test_a_rewrite_that_fails_under_stress_is_left_out_of_the_search(tmp_path, monkeypatch):
    final_check, failed = Checker.final_check, []

    def failing(checker, candidate, **options):
        if "one_hot_gather" not in candidate.recipe.knobs:
            return final_check(checker, candidate, **options)
        failed.append(candidate.recipe)
        findings = Findings(failure="wrong under stress")
        return replace(final_check(checker, candidate), findings=findings, failed_under_stress=True)

    monkeypatch.setattr(Checker, "final_check", failing)
    monkeypatch.setattr(Checker, "survives", lambda _, c: "one_hot_gather" not in c.recipe.knobs)
    model = one_hot_model()
    inputs, out = save_feeds(one_hot_feeds(), tmp_path / "in"), tmp_path / "study"
    autotune.tune(save(model, tmp_path), inputs=inputs, out=out, threads=1, quick=True, quiet=True)
    history = autotune.resume(out, trials=4, quiet=True).history
    assert ["one_hot_gather" in row.knobs for row in history] == [True, False, False, False]
    assert len(failed) == 1
