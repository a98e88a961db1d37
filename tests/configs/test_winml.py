import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.configs import winml_knobs
from autotune.configs.exchange import write_config
from autotune.configs.winml_schema import PROVIDERS
from autotune.space.catalog import read_catalog
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.targets.plan import Setting
from autotune.targets.target import Target
from autotune.transforms.quantization.scheme import Scheme
from tests.configs.samples import WINML, read, spec_of
from tests.providers import need, without_network

KNOBS = {knob.name: knob for target in ("cpu", "qnn") for knob in read_catalog(target).knobs}
AS_WINML_RUNS_QNN = {
    "backend_type": "htp",
    "htp_performance_mode": "burst",
    "htp_graph_finalization_optimization_mode": "3",
}
WINML_PACKAGE = Path(__file__).parents[2] / ".venv" / "winml"
WINML_JUDGE = """
import json, sys
from winml.modelkit.config import WinMLBuildConfig
from winml.modelkit.utils.constants import EP_ALIASES

configs = [WinMLBuildConfig.from_dict(each) for each in json.load(sys.stdin)]
for config in configs:
    config.validate()
    assert config.compile.ep_config.provider in EP_ALIASES
print(json.dumps([config.to_dict() for config in configs]))
"""


def export(spec, knobs, session=(), **fields):
    recipe = Recipe(knobs=knobs, session=tuple(session), **fields)
    return write_config(spec, recipe, Target.of(spec).plan(recipe.session))


def test_a_build_config_becomes_settings(tmp_path):
    config = read(tmp_path, WINML)
    spec = spec_of(config)
    assert (config.format, config.search, config.document) == ("winml", True, WINML)
    assert (spec.ep, spec.ep_option, spec.context) == ("qnn", AS_WINML_RUNS_QNN, "external")
    assert (spec.batch_size, spec.freeze_shapes, spec.quality) == (1, True, "close")
    assert spec.set == {
        "optimizer.GeluFusionL1": True,
        "optimizer.GeluFusionL2": True,
        "fuse_gelu": True,
        "optimizer.MatMulAddFusion": False,
        "quantize": "static_qdq",
        "quantize.activation_type": "uint16",
        "quantize.weight_type": "uint8",
        "quantize.calibration": "minmax",
        "quantize.samples": 10,
        "quantize.per_channel": False,
        "quantize.symmetric": False,
        "quantize.operators": "all",
    }


def test_every_field_that_does_not_apply_is_named(tmp_path):
    config = read(
        tmp_path,
        WINML
        | {
            "optim": {"conv_bn_fusion": False, "rope_rewrite": True},
            "quant": {"mode": "dynamic", "activation_type": "int8", "task": "x"},
            "compile": {"ep_config": {"compiler": "qairt"}, "validate": False},
            "eval": {"dataset": {}},
            "owner": "me",
        },
    )
    for field in (
        *("loader.task", "export.opset_version", "optim.conv_bn_fusion", "optim.rope_rewrite"),
        *("quant.activation_type", "quant.task", "compile.ep_config.compiler"),
        *("compile.validate", "eval.dataset", "owner"),
    ):
        assert field in " ".join(config.notices)


def test_null_sections_switch_stages_off_and_absent_ones_fix_nothing(tmp_path):
    config = read(tmp_path, {"quant": None, "compile": None, "auto": False})
    assert config.settings == {"set": {"quantize": "off"}, "context": "off"}
    assert not config.search
    assert read(tmp_path, {"optim": {}}).settings == {}


@pytest.mark.parametrize("mode", winml_knobs.MODES)
def test_each_mode_pins_only_knobs_that_it_uses_and_is_written_back(tmp_path, mode):
    spec = spec_of(read(tmp_path, {"quant": {"mode": mode.upper()}}))
    assert all(KNOBS[name].active(spec.set) for name in spec.set)
    changed = {name: value for name, value in spec.set.items() if value != KNOBS[name].default}
    again = read(tmp_path, export(spec, changed).document)
    assert again.settings["set"] == spec.set


def test_every_flag_stands_for_knobs_that_exist():
    names = [name for own in winml_knobs.OPTIM.values() for name in own]
    names += [*winml_knobs.QUANT.values(), *winml_knobs.PLAIN]
    assert [n for n in names if n not in KNOBS and not n.startswith("optimizer.")] == []


def test_shapes_are_fixed_unless_axes_are_dynamic(tmp_path):
    tensors = [{"name": "x", "shape": [1, 8]}, {"name": "y", "shape": ["batch", -1]}]
    fixed = read(tmp_path, {"export": {"input_tensors": tensors}})
    assert fixed.settings == {"shape": {"x": [1, 8]}, "freeze_shapes": True}
    assert "input_tensors.1.shape" in fixed.notices[0]
    free = read(tmp_path, {"export": {"batch_size": 2, "dynamic_axes": {"x": {"0": "n"}}}})
    assert free.settings == {"batch_size": 2}


def test_paths_start_at_the_file(tmp_path):
    quant = {"calibration_save_path": "out\\ranges.json", "nodes_to_exclude": ["/a/Conv"]}
    spec = spec_of(read(tmp_path, {"quant": quant}))
    assert spec.save_calibration == tmp_path.resolve() / "out" / "ranges.json"
    assert spec.exclude == ("/a/Conv",)


def test_operator_types_choose_families(tmp_path):
    config = read(tmp_path, {"quant": {"op_types_to_quantize": ["MatMul", "Gather", "Add"]}})
    assert config.settings["set"]["quantize.operators"] == "matmul"
    assert config.settings["set"]["quantize.embeddings"]
    assert all(name in " ".join(config.notices) for name in ("Gemm", "Add"))


def test_the_flat_compile_section_of_winmls_commands_keeps_its_form(tmp_path):
    flat = {"execution_provider": "QNN", "provider_options": {"device_type": "GPU"}}
    spec = spec_of(read(tmp_path, {"compile": flat}))
    assert (spec.ep, spec.ep_option) == ("qnn", {"backend_type": "gpu"})
    written = export(spec, {}).document["compile"]
    assert (written["execution_provider"], written["device"]) == ("qnn", "gpu")
    assert "ep_config" not in written


def test_the_champion_is_written_over_the_users_file(tmp_path):
    config = read(tmp_path, WINML)
    before = copy.deepcopy(config.document)
    knobs = {
        "quantize": "static_qdq",
        "quantize.activation_type": "int16",
        "quantize.keep_float": 1,
        "fuse_norm": True,
        "optimizer.ConstantFolding": False,
        "toom_cook": True,
        "htp_performance": "burst",
    }
    burst = Setting("provider_option", "htp_performance_mode", "burst")
    written = export(spec_of(config), knobs, [burst], float_nodes={"/head/Gemm": "fragile"})
    assert written.name == "winml_config.json"
    assert written.unexpressed == (
        "the knob toom_cook=true",
        "the knob quantize.reduce_range=pairs",
        "the knob quantize.smoothing=50",
    )
    assert config.document == before
    assert written.document["loader"] == WINML["loader"]
    assert written.document["quant"]["dataset_name"] == "pets"

    again = read(tmp_path, written.document)
    spec = spec_of(again)
    assert not again.search
    assert spec.ep_option == AS_WINML_RUNS_QNN
    assert spec.exclude == ("/head/Gemm",)
    for name in ("quantize.activation_type", "fuse_norm", "optimizer.ConstantFolding"):
        assert spec.set[name] == knobs[name]


def test_a_champion_in_float_has_no_quant_section(tmp_path):
    assert export(spec_of(read(tmp_path, WINML)), {}).document["quant"] is None


def test_a_provider_that_winml_lacks_is_unexpressed(tmp_path):
    written = export(spec_of(read(tmp_path, {"optim": {}}), ep="webgpu"), {})
    assert written.document["compile"] is None
    assert "webgpu" in written.unexpressed[0]


def test_no_absolute_path_is_written(tmp_path):
    options = {"op_packages": "MyOp:/home/ann/lib/ops.so:Symbol"}
    document = {
        "loader": {"user_script": "C:\\Users\\ann\\My Models\\net.py", "task": "org/name"},
        "compile": {"ep_config": {"provider_options": options, "qnn_sdk_root": "/home/ann/sdk"}},
        "eval": {"model_path": {"encoder": "/home/ann/e.onnx"}},
    }
    written = export(spec_of(read(tmp_path, document)), {})
    assert "ann" not in json.dumps(written.document)
    assert written.document["loader"] == {"user_script": "net.py", "task": "org/name"}
    assert len(written.unexpressed) == 4


def test_a_study_without_a_config_writes_none():
    assert export(Spec.parse({"model": "m.onnx"}), {}) is None


def test_a_backend_path_takes_the_place_of_the_default_backend(tmp_path):
    provider = {"device": "npu", "provider_options": {"backend_path": "QnnHtp.dll"}}
    plan = Target.of(spec_of(read(tmp_path, {"compile": {"ep_config": provider}}))).plan()
    assert not plan.provider_options.get("backend_type")


@pytest.mark.parametrize(("shape", "fixed"), [([1, 8], {"x": [1, 8]}), ([1, None], None)])
def test_frozen_shapes_are_written_only_if_no_axis_stays_free(tmp_path, shape, fixed):
    spec = spec_of(read(tmp_path, {"loader": {"task": "fill-mask"}}), freeze_shapes=True)
    written = export(spec, {"freeze_shapes": True}, transforms={"freeze_shapes": {"x": shape}})
    assert read(tmp_path, written.document).settings.get("shape") == fixed
    assert bool(written.unexpressed) == (fixed is None)


@pytest.mark.parametrize("name", ["nvtensorrtrtx", "nv_tensorrt_rtx", "cuda"])
def test_winmls_names_of_nvidias_providers_are_read_and_written(tmp_path, name):
    config = read(tmp_path, {"compile": {"execution_provider": name, "compiler": "ort_session"}})
    assert config.notices == ()
    written = export(spec_of(config), {}).document["compile"]
    assert written["execution_provider"] == name.replace("_", "")


@pytest.mark.parametrize(
    ("quant", "activations", "weights"),
    [
        ({"weight_symmetric": True}, False, True),
        ({"activation_symmetric": True}, True, False),
        ({"weight_type": "int8", "weight_symmetric": False}, False, False),
        ({"symmetric": True, "activation_symmetric": False}, False, True),
    ],
)
def test_each_side_has_its_own_symmetry(tmp_path, quant, activations, weights):
    spec = spec_of(read(tmp_path, {"quant": quant | {"calibration_samples": 7}}))
    scheme = Scheme.of({name.removeprefix("quantize."): v for name, v in spec.set.items()})
    assert (scheme.symmetric, scheme.symmetric_weights) == (activations, weights)
    written = export(spec, spec.set).document["quant"]
    assert (written["activation_symmetric"], written["weight_symmetric"]) == (activations, weights)
    assert written["samples"] == 7


def test_winmls_own_classes_load_and_validate_every_export(tmp_path):
    need((WINML_PACKAGE / "winml").is_dir(), "winml-cli")
    named = WINML | {"quant": WINML["quant"] | {"model_name": "microsoft/resnet-50"}}
    static = {"quantize": "static_qdq", "quantize.activation_type": "uint16"}
    cases = [
        (file, {}, static) for file in (WINML, named, {"quant": {"mode": "QDQ"}, "compile": {}})
    ]
    cases += [(WINML, {}, {"quantize": mode}) for mode in ("dynamic", "weight_only", "float16")]
    cases += [
        ({"compile": {"validate": True}}, {"ep": name, "ep_option": {}}, {}) for name in PROVIDERS
    ]
    written = [export(spec_of(read(tmp_path, f), **flags), k).document for f, flags, k in cases]
    done = subprocess.run(
        [*without_network(), sys.executable, "-c", WINML_JUDGE],
        input=json.dumps(written),
        env=os.environ | {"PYTHONPATH": str(WINML_PACKAGE)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for ours, theirs in zip(written, json.loads(done.stdout), strict=True):
        for key in ("execution_provider", "provider_options", "device", "enable_ep_context"):
            assert theirs["compile"][key] == ours["compile"][key]
        for key in (ours["quant"] or {}).keys() & {*winml_knobs.QUANT, "weight_symmetric"}:
            assert theirs["quant"].get(key, ours["quant"][key]) == ours["quant"][key]
    assert [bool(each["export"]) for each in written[:3]] == [False, True, False]
