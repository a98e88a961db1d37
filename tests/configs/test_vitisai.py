import json

import pytest

from autotune.configs.exchange import write_config
from autotune.plugins.contracts.target import own_knobs
from autotune.space.assemble import wanted
from autotune.space.catalog import read_catalog
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.study.launch import check_settings
from autotune.targets.document import lookup
from autotune.targets.target import Target
from tests.configs.samples import read, ryzen_int8, spec_of, vitisai

OPTIONS = "passes.vaiml_partition.vaiml_config"


def options_of(config):
    return lookup(config.settings["ep_document"], OPTIONS)


def test_a_whole_file_is_kept_as_it_is(tmp_path):
    document = vitisai(optimize_level=3, tp_size=9, keep_outputs=False)
    config = read(tmp_path, document)
    assert config.settings == {"ep": "vitisai", "ep_document": document}
    assert (config.format, config.notices) == ("vitisai", ())


@pytest.mark.parametrize(
    "part",
    [
        {"passes": vitisai()["passes"]},
        {"passes": vitisai()["passes"][1:], "target": "VAIML"},
        {"passes": vitisai()["passes"], "targets": vitisai()["targets"]},
        {"vaiml_config": {"device": "ve2-xc2ve3858"}},
        json.loads(json.dumps(vitisai()).replace('"vaiml_partition"', '"mine"')),
    ],
)
def test_a_part_is_completed(tmp_path, part):
    config = read(tmp_path, part)
    assert config.settings["ep_document"] == vitisai()
    assert config.notices and config.document == part


def test_aliases_and_letter_case_are_resolved(tmp_path):
    given = vitisai(fe_experiment="a=1", experiments=["b"], preferred_data_storage="Vectorized")
    whole = vitisai(fe_args="a=1", group_args=["b"], preferred_data_storage="vectorized")
    assert read(tmp_path, given).settings["ep_document"] == whole


def test_unknown_options_pass_through_and_are_named(tmp_path):
    config = read(tmp_path, vitisai(aiecompiler_args="--x"))
    assert options_of(config)["aiecompiler_args"] == "--x"
    assert "aiecompiler_args" in config.notices[0]


def test_flags_that_need_consent_or_oppose_offload_are_named(tmp_path):
    flags = "indices-are-positive=1 force-c4-in-rt=false small-tensor-threshold-unwrapping=64"
    consent, against = read(tmp_path, vitisai(fe_args=flags)).notices
    assert "indices-are-positive" in consent and "needs consent" in consent
    assert "--objective offload" in against


def test_custom_ops_are_found_beside_the_file(tmp_path):
    (tmp_path / "op.yaml").touch()
    ops = {"my.Here": {"op_config": "op.yaml"}, "my.There": {"op_config": "board.yaml"}}
    config = read(tmp_path, vitisai() | {"custom_ops": ops})
    found = {"op_config": str(tmp_path.resolve() / "op.yaml")}
    assert options_of(config)["custom_ops"] == ops | {"my.Here": found}
    assert ["board.yaml" in notice for notice in config.notices] == [True]


def searched(spec):
    """Name the provider's own knobs that the settings leave to the search."""
    catalog = read_catalog("vitisai")
    return {knob.name for knob in own_knobs("vitisai") if wanted(knob, catalog, spec)}


def test_ryzen_ais_bf16_file_names_no_device_and_is_searched(tmp_path):
    document = vitisai(optimize_level=4, enable_f32_to_bf16_conversion=True)
    del lookup(document, OPTIONS)["device"]
    spec = spec_of(config := read(tmp_path, document))
    check_settings(spec)
    assert Target.of(spec).plan().documents == {"config_file": document}
    assert "Versal part needs one" in config.notices[-1]
    assert {"data_storage", "threshold_gops_percent"} <= searched(spec)
    assert not {"optimize_level", "int8_opt_level"} & searched(spec)


@pytest.mark.parametrize("with_targets", [False, True])
def test_ryzen_ais_int8_file_is_kept_whole_and_the_options_are_searched(tmp_path, with_targets):
    spec = spec_of(read(tmp_path, ryzen_int8(with_targets)))
    check_settings(spec)
    assert Target.of(spec).plan().documents == {"config_file": ryzen_int8(with_targets)}
    assert searched(spec) == {"int8_opt_level"}
    assert write_config(spec, Recipe(), Target.of(spec).plan()).document == ryzen_int8(with_targets)


def test_a_release_file_is_tuned_where_its_target_runs_the_bf16_compiler(tmp_path):
    document = ryzen_int8(with_targets=True) | {"target": "VAIML"}
    assert "optimize_level" in searched(spec_of(read(tmp_path, document)))


def test_the_int8_flow_with_target_and_xclbin_gets_no_file():
    options = {"target": "X1", "xclbin": "4x4.xclbin"}
    spec = Spec.parse({"model": "m.onnx", "ep": "vitisai", "ep_option": options})
    check_settings(spec)
    plan = Target.of(spec).plan()
    assert (plan.provider_options, plan.documents) == (options, {})
    assert searched(spec) == {"int8_opt_level"}


def test_the_champion_reads_back(tmp_path):
    (tmp_path / "op.yaml").touch()
    ops = {"my.Op": {"op_config": "op.yaml"}}
    spec = spec_of(read(tmp_path, vitisai(dp_size=2, custom_ops=ops)))
    knobs = {knob.name: knob for knob in read_catalog("vitisai").knobs}
    values = {"tp_size": 4, "quantize_on_npu": True}
    session = tuple(knobs[name].setting(value) for name, value in values.items())
    recipe = Recipe(knobs=values | {"simplify": True}, session=session)
    written = write_config(spec, recipe, Target.of(spec).plan(session))
    flag = "match-power-of-two-quant-kernel=1"
    assert written.name == "vitisai_config.json"
    assert written.document == vitisai(dp_size=2, custom_ops=ops, tp_size=4, fe_args=flag)
    assert written.unexpressed[0] == "the knob simplify=true"
    assert options_of(read(tmp_path, written.document))["tp_size"] == 4


def test_a_study_without_config_gets_one_too():
    spec = Spec.parse({"model": "m.onnx", "ep": "vitisai", "ep_document": vitisai()})
    assert write_config(spec, Recipe(), Target.of(spec).plan()).document == vitisai()
