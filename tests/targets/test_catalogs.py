"""What every target's catalog must hold to, whether or not its provider is installed."""

import itertools
import json
import re

import pytest

from autotune.documents import shipped
from autotune.space.catalog import GROUPS, read_catalog
from autotune.space.recipe import show
from autotune.targets.document import lookup
from autotune.targets.profile import profiles
from autotune.targets.target import Target

RUN = ("qnn", "webgpu", "openvino")
NEVER_RUN = ("cuda", "tensorrt", "dml", "migraphx", "coreml", "vitisai")
each_target = pytest.mark.parametrize("name", [*RUN, *NEVER_RUN])


def own_knobs(name):
    own = {entry["name"] for entry in shipped("search_spaces")[name]["knob"]}
    return [knob for knob in read_catalog(name).knobs if knob.name in own]


def others(knob):
    return [value for value in knob.choices if value != knob.default]


@each_target
def test_a_target_says_whether_it_was_ever_run(name):
    assert (profiles()[name].tested == "never") == (name in NEVER_RUN)


@each_target
def test_every_knob_has_a_reason_a_source_and_something_to_try(name):
    assert len(own_knobs(name)) >= 4
    for knob in own_knobs(name):
        assert knob.why.endswith(".") and knob.source.startswith("https://"), knob.name
        assert others(knob), knob.name
        assert set(knob.model_dump()["writes"]) <= {show(value) for value in others(knob)}, (
            knob.name
        )
        assert all(knob.parse(value) == value for value in knob.choices), knob.name
        assert set(knob.against) <= {*shipped("objectives"), "offload"}, knob.name


@each_target
def test_no_knob_hides_a_shared_one(name):
    shared = {knob["name"] for group in GROUPS for knob in shipped("search_spaces")[group]["knob"]}
    assert not shared & {knob.name for knob in own_knobs(name)}


@each_target
def test_every_option_that_the_catalog_uses_is_one_of_the_providers(name):
    profile = profiles()[name]
    used = {
        *(knob.provider_option for knob in own_knobs(name)),
        *profile.defaults,
        *profile.replaces,
        *profile.reasons.options,
        *(profile.probe.options if profile.probe else ()),
        *itertools.chain(*profile.devices.values()),
        profile.keep_on_cpu and profile.keep_on_cpu.option,
        profile.threads_option,
        profile.document_option,
    }
    assert set(filter(None, used)) <= set(profile.options)


@each_target
def test_every_value_changes_the_plan_in_a_way_of_its_own(name):
    target = Target.named(name, {}, None)
    plans = [target.plan([k.setting(value)]) for k in own_knobs(name) for value in others(k)]
    texts = [json.dumps(plan.data()) for plan in [target.plan(), *plans]]
    assert len(set(texts)) == len(texts)


@each_target
def test_knobs_that_write_to_one_place_exclude_each_other(name):
    for first, second in itertools.combinations(own_knobs(name), 2):
        if first.setting(others(first)[0]).key == second.setting(others(second)[0]).key:
            assert not any(second.active({first.name: value}) for value in others(first))


@each_target
def test_first_values_belong_to_knobs(name):
    knobs = {knob.name: knob for knob in read_catalog(name).knobs}
    for knob, value in profiles()[name].first.items():
        assert value in knobs[knob].choices


@pytest.mark.parametrize("name", ["tensorrt", "dml", "openvino"])
def test_providers_that_refuse_numbers_for_switches_get_words(name):
    for knob in own_knobs(name):
        if knob.type == "bool" and knob.provider_option:
            assert isinstance(knob.setting(not knob.default).value, str), knob.name


def test_directml_gets_the_session_that_it_requires():
    options = Target.named("dml", {}, None).plan().options
    assert options == {"enable_mem_pattern": False, "execution_mode": "ORT_SEQUENTIAL"}


def test_the_vitis_ai_document_is_whole_but_for_the_device():
    document = profiles()["vitisai"].document
    steps = lookup(document, f"targets.{document['target']}.pass")
    assert steps == [entry["name"] for entry in document["passes"]]
    assert lookup(document, "passes.vaiml_partition.vaiml_config.device") is None


@each_target
def test_advice_does_not_match_an_empty_log(name):
    assert not any(re.search(advice.match, "") for advice in profiles()[name].advice)


@pytest.mark.parametrize(
    ("name", "logged", "said"),
    [
        ("qnn", "Error: QNN_DEVICE_ERROR_INVALID_CONFIG: Invalid config values", "soc_model"),
        ("qnn", "Unrecognized soc_model 'abc'. Expected a numeric ID", "soc_model"),
        ("qnn", "FP16 precision mode is enabled but soc_model is not specified.", "soc_model=60"),
        ("qnn", "BF16 mode is enabled but SoC model is 60 (expected 88 and above).", "88"),
        ("qnn", "Unable to load backend, error:  libQnnCpu.so: cannot open", "--runner"),
        ("qnn", "EP_FAIL : Failed to compose Qnn graph.", "could not compile"),
        ("webgpu", "Warning: vkCreateInstance: Found no drivers!", "Vulkan driver"),
        ("webgpu", "This session cannot use the graph capture feature as", "every node"),
        ("webgpu", "Required limit (999) is greater than the supported limit (128).", "lower"),
        ("openvino", "[ERROR] [OpenVINO] Device GPU is not available", "device_type=CPU"),
        ("openvino", "Unsupported inference precision is selected. CPU only", "FP32"),
        ("openvino", "Wrong value badfor property key PERFORMANCE_HINT.", "load_config"),
    ],
)
def test_a_providers_real_message_gets_one_piece_of_advice(name, logged, said):
    (advice,) = [a.say for a in profiles()[name].advice if re.search(a.match, logged)]
    assert said in advice


def test_advice_to_freeze_shapes_is_marked_and_left_out_once_they_are_frozen():
    for profile in profiles().values():
        assert all(a.suggests_freezing == ("--freeze-shapes" in a.say) for a in profile.advice)
    assert profiles()["qnn"].advise(["Cannot get shape"])
    assert not profiles()["qnn"].advise(["Cannot get shape"], frozen=True)
