"""Installed plugins in real commands, and what happens when they come, change and go."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.plugins.installing import edit, install, power_model, uninstall
from tests.support import load_champion, optuna_study, reference_session, run, run_json, save

pytestmark = pytest.mark.slow

ACME = {"plugin acme-plugin": "1.0"}
INSTALL = "pip install acme-plugin==1.0"
OTHER = 'plugin = Plugin([Objective("other", len, "anything", "better")])'


@pytest.fixture
def model(tmp_path):
    return save(power_model()[0], tmp_path)


def plugins(toolchain):
    return {name: version for name, version in toolchain.items() if name.startswith("plugin ")}


def locked(study):
    return plugins(json.loads((study / "bundle" / "repro.lock.json").read_text())["toolchain"])


def contracts(site, *words):
    command = [sys.executable, "-m", "pytest", "-q", site / "acme" / "contracts.py", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_contracts_pass_a_right_plugin_and_fail_a_wrong_one(site):
    assert (right := contracts(site)).returncode == 0, right.stdout
    edit(site, "graph.py", "int(power) - 1", "int(power)")
    edit(site, "graph.py", "*products", "*products[::-1]")
    edit(site, "target.toml", "options = [", "options = [] # ")
    edit(site, "__init__.py", "return 1e6 *", "return 1e6 /")
    failed = [line for line in contracts(site).stdout.splitlines() if line.startswith("FAILED")]
    for kind in ("Rewrite", "Kernel", "Target", "Objective"):
        assert any(f"Test{kind}::" in line for line in failed), kind


def test_a_study_with_all_five_kinds_outlives_its_plugin(site, model, tmp_path):
    study, bundle = tmp_path / "study", tmp_path / "study" / "bundle"
    report = run_json(
        *("tune", model, "--out", study, "--threads", 1, "--trials", 2, "--space", "acme"),
        *("--ep", "acme_cpu", "--objective", "steady", "--sampler", "last"),
    )
    assert (report["verdict"], report["objective"]["name"]) == ("improved", "steady")
    assert "The Acme rewrite assumes fair weather." in report["quality"]["caveats"]
    assert "steadier" in (bundle / "report.html").read_text()
    drawn = optuna_study(study).trials[1].params
    assert (drawn["halves"], drawn["halves.variant"], drawn["unroll.most"]) == (True, "all", 8)
    identity = optuna_study(study).user_attrs["identity"]
    assert locked(study) == plugins(report["toolchain"]) == plugins(identity["toolchain"]) == ACME
    (kernel,) = run_json("kernels", "list", "halves", "--ep", "acme_cpu", "--threads", 1)["kernels"]
    assert kernel["timed_sites"] == 1

    uninstall(site)
    (feed,) = power_model()[1]
    expected = reference_session(model).run(None, feed)
    np.testing.assert_allclose(load_champion(bundle).run(None, feed), expected, atol=1e-5)
    recipe = shutil.copy(bundle / "recipe.json", tmp_path)
    build = ("build", model, "--recipe", recipe, "--out", tmp_path / "built")
    for words in (("replay", bundle), ("resume", study), build):
        assert INSTALL in run(*words, status=2).stderr
    run("replay", bundle, "--validate-only")
    assert run_json("status", study)["report"] == report

    install(site, version="2.0")
    replay = run_json("replay", bundle)
    assert replay["same_bytes"]
    assert replay["differences"] == ["plugin acme-plugin: 1.0 then, 2.0 now"]
    assert run_json("status", study)["changed"] == ["toolchain"]
    assert "toolchain changed" in run("resume", study, "--trials", 1).stderr
    assert locked(study) == {"plugin acme-plugin": "2.0"}


def test_only_plugins_that_took_part_count(site, model, tmp_path):
    idle, used = tmp_path / "idle", tmp_path / "used"
    tune = ("tune", model, "--threads", 1, "--trials", 1)
    run(*tune, "--out", idle, "--space", "flags")
    run(*tune, "--out", used, "--space", "acme")
    identities = [optuna_study(each).user_attrs["identity"] for each in (idle, used)]
    assert [plugins(each["toolchain"]) for each in identities] == [{}, ACME]
    assert locked(idle) == {} and "plugins" not in (idle / "bundle" / "recipe.json").read_text()

    install(site, "other", source=OTHER)
    run("resume", used)
    uninstall(site)
    run("resume", idle)
    assert [optuna_study(each).user_attrs["identity"] for each in (idle, used)] == identities


def test_targets_kernels_and_inspect_show_its_parts(site, model):
    targets = {each["name"]: each for each in run_json("targets")["targets"]}
    assert targets["acme_cpu"]["installed"]
    (kernel,) = run_json("kernels", "calibrate", "halves", "--threads", 1)["kernels"]
    assert kernel["crossover"]["rungs"]
    inspect = ("inspect", model, "--threads", 1, "--json")
    assert "unroll.most" in run(*inspect).stdout
    # A new version is surveyed again, not read from the model cache.
    install(site, version="2.0")
    edit(site, "graph.py", "range(4,", "range(6,")
    assert "no Pow has a small whole exponent" in run(*inspect).stdout


def test_a_parameter_without_unless_is_searched_too(site, model):
    edit(site, "knobs.toml", "unless = { unroll = [false] }", "")
    edit(site, "graph.py", 'settings["most"]', "5")
    knobs = {each["name"]: each for each in run_json("inspect", model, "--threads", 1)["knobs"]}
    assert knobs["unroll.most"]["included"]


def test_code_that_raises_costs_only_its_own_knobs(site, model, tmp_path):
    edit(site, "graph.py", 'settings["most"]', 'settings["least"]')
    edit(site, "graph.py", "def size(case):", "def size(case):\n    assert case.input_shape[0] < 9")
    report = run_json("tune", model, "--out", tmp_path / "study", "--threads", 1, "--trials", 1)
    notices = "\n".join(report["notices"])
    assert "the rewrite unroll of the plugin acme-plugin 1.0 raised KeyError: 'least'" in notices
    assert "the kernel halves of the plugin acme-plugin 1.0 raised AssertionError" in notices
    assert report["trials"]["measured"] == 1


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("import numpy as np", "import absent", "No module named 'absent'"),
        ("def ladder", "def stairs", "has no attribute 'ladder'"),
        ("axis=1)", "axis=5)", "loading its kernel halves from acme.graph: IndexError"),
    ],
)
def test_code_that_cannot_load_stops_the_command(site, model, old, new, said):
    edit(site, "graph.py", old, new)
    error = run("tune", model, "--threads", 1, "--trials", 1, status=2).stderr
    assert "The plugin acme-plugin 1.0 is broken" in error and said in error
