"""What every target's catalog must hold to, whether or not its provider is installed."""

import re

import pytest

from autotune.plugins.contracts import TargetContract
from autotune.plugins.contracts.target import own_knobs
from autotune.targets.document import lookup
from autotune.targets.profile import profiles
from autotune.targets.target import Target

RUN = ("qnn", "webgpu", "openvino")
NEVER_RUN = ("cuda", "tensorrt", "dml", "migraphx", "coreml", "vitisai", "tensorrt_rtx", "xnnpack")
each_target = pytest.mark.parametrize("name", [*RUN, *NEVER_RUN])


@each_target
class TestTargets(TargetContract):
    def test_it_has_a_knob_for_several_of_its_options(self, name):
        assert len(own_knobs(name)) >= min(4, len(profiles()[name].options))


@each_target
def test_a_target_says_whether_it_was_ever_run(name):
    assert (profiles()[name].tested == "never") == (name in NEVER_RUN)


@pytest.mark.parametrize("name", ["tensorrt", "dml", "openvino"])
def test_providers_that_refuse_numbers_for_switches_get_words(name):
    for knob in own_knobs(name):
        if knob.type == "bool" and knob.provider_option:
            plan = Target.named(name, {}, None).plan([knob.setting(not knob.default)])
            assert not plan.provider_options[knob.provider_option].isdecimal(), knob.name
    assert Target.named(name, {"switch": True}, None).plan().provider_options["switch"] == "True"


def test_directml_gets_the_session_that_it_requires():
    options = Target.named("dml", {}, None).plan().options
    assert options == {"enable_mem_pattern": False, "execution_mode": "ORT_SEQUENTIAL"}


def test_the_vitis_ai_document_is_whole_but_for_the_device():
    document = profiles()["vitisai"].document
    steps = lookup(document, f"targets.{document['target']}.pass")
    assert steps == [entry["name"] for entry in document["passes"]]
    assert lookup(document, "passes.vaiml_partition.vaiml_config.device") is None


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
