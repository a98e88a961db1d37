import pytest

from autotune import InputError
from autotune.model.case import Case
from autotune.model.census import census
from autotune.space.assemble import assemble, check_names
from autotune.space.catalog import read_catalog
from autotune.space.evidence import Facts, Finding, Site, Survey
from autotune.space.knob import Knob, RuntimeSetting
from autotune.spec import Spec
from autotune.study.search.initial_recipes import initial_recipes
from autotune.targets.target import Target
from autotune.transforms.kernels.registry import KERNELS
from autotune.transforms.registry import STAGED
from tests.nets import wide_cnn
from tests.support import save

KNOBS = read_catalog("cpu").knobs
SITES = tuple(
    Site(f"conv{n}", Case("Conv", (1, n, 8, 8), (n, n, 3, 3)), n, ("4", "6")) for n in (16, 64, 128)
)
TIMINGS = {
    "toom_cook": {s.case.label: {"4": 1.5, "6": g} for s, g in zip(SITES[:2], (1, 2), strict=True)}
}


@pytest.fixture
def space(tmp_path):
    model = census(save(wide_cnn(), tmp_path))
    survey = Survey({"toom_cook": Finding(True, "3 sites")}, {"toom_cook": SITES})
    keys = tuple(knob.config for knob in KNOBS if knob.config)

    def build(**settings):
        spec = Spec.parse({"model": "m", **settings})
        catalog = read_catalog("cpu", spec.space)
        check_names(catalog, spec)
        facts = Facts(model, survey, ("ConvActivationFusion",), keys, 4, spec.threads)
        return assemble(catalog, facts, spec)

    return build


def variants(recipe):
    return {site: choice.variant for site, choice in recipe.sites.items()}


def test_every_knob_has_a_reason_and_a_source_and_every_transform_a_knob():
    assert all(knob.why.endswith(".") and knob.source.startswith("https://") for knob in KNOBS)
    assert {knob.kernel for knob in KNOBS} - {None} == set(KERNELS)
    assert {knob.transform for knob in (*KNOBS, *read_catalog("qnn").knobs)} >= set(STAGED)


def test_a_knob_needs_evidence(space):
    findings = space(threads=1).findings
    assert findings["optimizer.ConvActivationFusion"].holds
    reasons = {name: finding.text for name, finding in findings.items() if not finding.holds}
    assert "--threads" in reasons["threads"]
    assert "one thread" in reasons["spinning"]
    assert "no MatMul" in reasons["disable_prepacking"]
    assert "--quality" in reasons["gelu_approximation"]
    assert "--allow" in reasons["freeze_weights"]


def test_sites_follow_the_threshold_and_the_timings(space):
    recipe = space().recipe
    assert variants(recipe({"toom_cook": True}, TIMINGS)) == {"conv64": "6"}
    low = {"toom_cook": True, "toom_cook.min_size": 16}
    assert variants(recipe(low, TIMINGS)) == {"conv16": "4", "conv64": "6"}
    assert variants(recipe({"toom_cook": True, "toom_cook.tile": "all"}, TIMINGS)) == {
        "conv64": "6",
        "conv128": "4",
    }
    assert recipe({"toom_cook.tile": "4"}, TIMINGS) == recipe({}, TIMINGS)


def test_near_adds_the_sites_that_tied_and_not_those_that_lost(space):
    gains = dict(zip((site.case.label for site in SITES), (0.7, 1.5, 0.99), strict=True))
    timings = {"toom_cook": {label: {"4": gain} for label, gain in gains.items()}}
    values = {"toom_cook": True, "toom_cook.min_size": 16}
    assert variants(space().recipe(values, timings)) == {"conv64": "4"}
    near = space().recipe(values | {"toom_cook.tile": "near"}, timings)
    assert variants(near) == {"conv64": "4", "conv128": "4"}


def test_an_initial_recipe_has_the_tied_sites_that_are_smaller_than_the_winners(space):
    gains = dict(zip((site.case.label for site in SITES), (1.0, 0.7, 1.5), strict=True))
    timings = {"toom_cook": {label: {"4": gain} for label, gain in gains.items()}}
    seeds = {"toom_cook": True, "toom_cook.min_size": 128}
    initial = initial_recipes(space(), seeds, baseline_wrong=False)
    assert {"conv16": "4", "conv128": "4"} in [
        variants(space().recipe(v, timings)) for v in initial
    ]


def test_the_first_sites_can_keep_to_small_tiles(space):
    timings = {"toom_cook": {site.case.label: {"4": 1.5, "6": 2} for site in SITES}}
    recipe = space().recipe({"toom_cook": True, "toom_cook.small_tiles": 50}, timings)
    assert variants(recipe) == {"conv64": "4", "conv128": "6"}


def test_a_pin_holds_in_every_recipe_and_wakes_its_parent(space):
    pinned = space(set=["toom_cook.tile=4", "memory_arena=off"])
    recipe = pinned.recipe({"toom_cook": False, "memory_arena": True}, TIMINGS)
    assert variants(recipe) == {"conv64": "4", "conv128": "4"}
    assert recipe.knobs["memory_arena"] is False
    assert not {"toom_cook", "memory_arena"} & {knob.name for knob in pinned.free}


def test_knobs_become_a_session_plan(space):
    values = {"threads": 2, "spinning": False, "optimization_level": "basic"}
    recipe = space().recipe(values | {"optimizer.ConvActivationFusion": False}, {})
    plan = Target.named("cpu", {}, None).plan(recipe.session)
    assert plan.options == {
        "intra_op_num_threads": 2,
        "graph_optimization_level": "ORT_ENABLE_BASIC",
    }
    assert plan.config == {
        "session.intra_op.allow_spinning": "0",
        "optimization.disable_specified_optimizers": "ConvActivationFusion",
    }


def test_names_narrow_the_space_and_files_widen_it(space, tmp_path):
    own = tmp_path / "own.toml"
    own.write_text(
        '[[knob]]\nname = "steady"\ntype = "bool"\ndefault = false\n'
        'option = "use_deterministic_compute"\n'
        '[[knob]]\nname = "turbo"\ntype = "bool"\ndefault = false\nconfig = "session.turbo"\n'
    )
    narrowed = space(space=["kernels", own])
    assert {knob.name.split(".")[0] for knob in narrowed.knobs} == {"toom_cook", "steady"}
    assert "no key session.turbo" in narrowed.findings["turbo"].text


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"space": "kernel"}, "Did you mean 'kernels'"),
        ({"set": ["tom_cook=1"]}, "Did you mean 'toom_cook'"),
        ({"set": ["optimizer.ConvActivation=0"]}, "Did you mean 'optimizer.ConvActivationFusion'"),
        ({"set": ["optimization_level=basik"]}, "Did you mean 'basic'"),
        ({"set": ["spinning=maybe"]}, "true or false"),
        ({"set": ["gelu_approximation=1"]}, "--quality"),
        ({"set": ["threads=2"], "threads": 1}, "--threads"),
        ({"set": ["toom_cook=0", "toom_cook.tile=4"]}, "no effect"),
    ],
)
def test_bad_names_and_values(space, settings, named):
    with pytest.raises(InputError, match=named):
        space(**settings)


def test_a_bad_catalog_names_its_file_and_field(tmp_path):
    (tmp_path / "own.toml").write_text('[[knob]]\nname = "a"\ndefualt = 1\n')
    with pytest.raises(InputError, match=r"own\.toml.*Did you mean 'default'"):
        read_catalog("cpu", [str(tmp_path / "own.toml")])


def test_a_kernel_parameter_that_would_do_nothing_is_refused(tmp_path):
    knob = 'name = "a"\ntype = "int"\ndefault = 1\nkernel = "im2col"\nparameter = "minsize"'
    (tmp_path / "own.toml").write_text(f"[[knob]]\n{knob}")
    with pytest.raises(InputError, match=r"own\.toml.*knob a, 'minsize'. Did you mean 'min_size'"):
        read_catalog("cpu", [str(tmp_path / "own.toml")])


def test_a_knob_has_one_action_and_is_stored_flat():
    flat = {"name": "a", "type": "bool", "default": False, "config": "k", "writes": {"true": "x"}}
    knob = Knob.model_validate(flat)
    assert knob.action == RuntimeSetting("config", "k", {"true": "x"})
    stored = knob.model_dump()
    assert stored.items() >= (flat | {"kernel": None, "parameter": ""}).items()
    assert "action" not in stored
    assert Knob.model_validate(stored) == knob
    with pytest.raises(ValueError, match="exactly one of"):
        Knob.model_validate(flat | {"kernel": "im2col"})
