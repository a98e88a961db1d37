"""What an installed plugin adds, and what a broken one is told, short of a study."""

import json
import subprocess
import sys

import optuna
import pytest

from autotune import InputError
from autotune.documents import shipped
from autotune.kernels.cache import Cache, Host, Profile
from autotune.measure.paired import Pair
from autotune.objective.metrics import Reading
from autotune.objective.objective import Objective
from autotune.objective.resource_limits import show_amount
from autotune.plugins.contracts import ObjectiveContract, SamplerContract
from autotune.plugins.contracts.sampler import search
from autotune.plugins.discovery import OPTUNA_SAMPLERS
from autotune.space.catalog import read_catalog
from autotune.study.search.chosen_sampler import make_sampler
from tests.plugins.installing import edit, install, uninstall
from tests.support import run

READING = Reading((Pair("x=1", (1e-6, 5e-6), (2e-6, 2e-6)),))


@pytest.mark.parametrize("name", [n for n, d in shipped("objectives").items() if "objective" in d])
class TestOurObjectives(ObjectiveContract):
    pass


@pytest.mark.parametrize("name", OPTUNA_SAMPLERS)
class TestOptunasSamplers(SamplerContract):
    pass


def test_its_knobs_are_searched_unless_the_space_leaves_them_out(reload):
    catalog = read_catalog("acme_cpu")
    groups = {knob.name: knob.catalog for knob in catalog.knobs}
    assert (groups["unroll"], groups["acme_unpacked"]) == ("acme", "flags")
    assert "acme" in catalog.searched
    assert "acme" not in read_catalog("cpu", ["fusion"]).searched
    assert read_catalog("cpu", ["acme"]).searched == {"acme"}


def test_an_objective_computes_its_own_figure(reload):
    assert Objective.named("steady").gain([READING]) == pytest.approx((3 + 2) / (2 + 0))


def test_a_stored_amount_is_shown_without_its_plugin(site, reload):
    assert show_amount("steady", 2.5) == "2.5 us"
    uninstall(site)
    reload()
    assert show_amount("steady", 2.5) == "2.5"


def test_a_sampler_proposes_until_it_has_nothing_new_and_then_ours_does(reload):
    first, second, *_ = search("last")
    assert (first.origin, second.origin) == ("last", "step")
    assert str(first.recipe) == "a, b, wrong, depth=8, order=tiles"


def test_a_sampler_with_a_plan_of_its_own_is_told_results_and_may_stop(site, reload):
    source = """import optuna
grid = {"a": [True], "b": [True], "wrong": [False, True], "depth": [8], "order": ["tiles"]}
told = []
class Grid(optuna.samplers.GridSampler):
    def after_trial(self, study, trial, state, values):
        told.append((state, values))
        super().after_trial(study, trial, state, values)
plugin = Plugin([Sampler("grid", lambda seed: Grid(grid, seed))])"""
    install(site, "other", source=source)
    reload()
    assert [trial.origin for trial in search("grid")].count("grid") == 2
    states = optuna.trial.TrialState
    told = dict(sys.modules["other"].told[:2])
    assert told == {states.COMPLETE: pytest.approx([1.1**4]), states.PRUNED: None}


def test_an_unknown_sampler_gets_the_nearest_name():
    with pytest.raises(InputError, match="Did you mean 'random'"):
        make_sampler("randon")


def test_kernel_timings_hold_for_one_version_and_outlast_its_removal(site, reload, tmp_path):
    cache, host = Cache(tmp_path / "kernels.json"), Host("cpu", "chip", 1, "1.0")
    own, ours = (Profile(name, host, {"min_size": 9}) for name in ("halves", "im2col"))
    cache.update([own, ours])
    entries = json.loads(cache.path.read_text())["profiles"]
    assert entries[0]["plugins"] == {"plugin acme-plugin": "1.0"} and "plugins" not in entries[1]
    for change in (lambda: install(site, version="2.0"), lambda: uninstall(site)):
        change()
        reload()
        cache.update([ours])
        assert (cache.read().profiles, cache.read().diagnostics) == ((ours,), ())
    install(site)
    reload()
    assert cache.read().profile("halves", host) == own


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("__init__.py", "import optuna", "import absent", "No module named 'absent'"),
        ("__init__.py", "import optuna", "raise SystemExit(3)", "SystemExit: 3"),
        ("__init__.py", "plugin = Plugin(", "plugin = dict(", "it is a dict, not"),
        ("__init__.py", 'Sampler("last", LastChoice)', "LastChoice", "parts"),
        ("__init__.py", 'Kernel("halves"', 'Kernel("My Kernel"', "'My Kernel'"),
        ("__init__.py", '"knobs.toml"', '"lost.toml"', "Cannot read .*lost.toml"),
        ("__init__.py", '"unroll"', '"im2col"', "autotune already has the transform name"),
        ("__init__.py", '"acme_cpu"', '"cuda"', "autotune already has the target name"),
        ("__init__.py", '"steady"', '"latency"', "autotune already has the objective name"),
        ("__init__.py", '"last"', '"tpe"', "autotune already has the sampler name"),
        ("__init__.py", '"unroll"', '"rolled"', 'no knob has transform = "rolled"'),
        ("__init__.py", "return 1e6", "return 0", "objective steady: it gave 0.0"),
        ("__init__.py", "side.seconds", "side.watts", "objective steady: AttributeError"),
        ("__init__.py", '"last", LastChoice', '"last", dict', "gave a dict, not a BaseSampler"),
        ("__init__.py", "choices[-1]", "choices[9]", "sampler last: IndexError"),
        ("knobs.toml", '"unroll.most"', '"simplify"', "autotune already has the knob name"),
        ("knobs.toml", "default = 5", 'default = "five"', "knob 'unroll.most'"),
        ("knobs.toml", "{ unroll =", "{ unrol =", "Did you mean 'unroll'"),
        ("knobs.toml", "[[knob]]", "[[knob", "not valid TOML"),
        ("knobs.toml", 'parameter = "min_size"', 'parameter = "variant"', "halves"),
        ("target.toml", "provider =", "vendor =", "'provider' is missing"),
        ("target.toml", 'type = "bool"', 'type = "maybe"', "knob 'acme_unpacked'"),
    ],
)
def test_a_broken_plugin_is_named(site, reload, file, old, new, said):
    edit(site, file, old, new)
    with pytest.raises(InputError, match=f"^The plugin acme-plugin 1.0 is broken: .*{said}"):
        read_catalog("cpu")
        Objective.named("steady").gain([READING])
        search("last")


def test_a_clash_names_both_plugins(site, reload):
    install(site, "other", "3", source='plugin = Plugin([Sampler("last", print)])')
    with pytest.raises(InputError, match=r"other-plugin 3 is broken: the plugin acme-plugin 1\.0"):
        read_catalog("cpu")


def test_help_works_beside_a_broken_plugin(site):
    edit(site, "__init__.py", "import optuna", "import absent")
    assert "--sampler" in run("tune", "--help").stdout
    assert "pip uninstall acme-plugin" in run("targets", status=2).stderr


def test_discovery_imports_no_graph_library(site):
    code = """import sys
from autotune.space.catalog import read_catalog
read_catalog("acme_cpu")
assert "acme" in sys.modules and not {"onnx", "onnx_ir", "onnxruntime"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)
