"""What GPU and plugin providers are told, which can be checked without their hardware."""

import json
import os
import sys
from dataclasses import replace

import numpy as np
import pytest

from autotune.errors import InputError
from autotune.measure import host, worker_cache
from autotune.model.facts import Port
from autotune.model.feeds import Feed, Feeds
from autotune.model.resize import shape_profile
from autotune.plugins.contracts.target import own_knobs
from autotune.space.assemble import wanted
from autotune.space.catalog import read_catalog
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.study.search.initial_recipes import initial_recipes
from autotune.study.state import Identity
from autotune.study.study_file import make_spec
from autotune.targets.caches import ProviderCaches
from autotune.targets.observation import compiling, observed
from autotune.targets.placement import Work, place, read_reasons
from autotune.targets.plan import Setting
from autotune.targets.target import Target

TENSORRT, CUDA = Target.named("tensorrt", {}, None), Target.named("cuda", {}, None)


def test_cuda_stands_behind_tensorrt_and_does_not_count_as_it():
    assert TENSORRT.plan().data()["behind"] == ("CUDAExecutionProvider",)
    assert "behind" not in CUDA.plan().data()  # Stored hashes cover a plan's data.
    graph, nodes = [Work("a", "Relu", 1, ("x",), ("y",))], (("a", "Relu"),)
    assert place(TENSORRT, graph, [("CUDAExecutionProvider", nodes)], {})[0].partitions == 0
    assert place(TENSORRT, graph, [("TensorrtExecutionProvider", nodes)], {})[0].offload == 1


def test_cudas_reason_for_a_node_on_the_cpu_is_read():
    log = "[I:] CUDA kernel not found in registries for Op type: Det node name: /a/Det\n"
    assert "not found" in read_reasons(CUDA.profile.reasons, log, ())["/a/Det"]


def test_a_shape_profile_spans_the_feeds():
    inputs = [Port("ids", "int64", ("batch", "length")), Port("fixed", "float32", (2,))]
    own = [
        Feed(str(shape), {"ids": np.zeros(shape, np.int64), "fixed": np.zeros(2, "f")})
        for shape in [(1, 30), (2, 20), (4, 7)]
    ]
    feeds = Feeds(tuple(own[:2]), tuple(own[2:]), dict.fromkeys(own, 1), False, "", ())
    plan = TENSORRT.plan(
        [Setting("shape_profile", "trt_profile_*_shapes", shape_profile(inputs, feeds))]
    )
    assert plan.provider_options == {
        "trt_profile_min_shapes": "ids:1x7",
        "trt_profile_opt_shapes": "ids:{}x{}".format(*feeds.typical.shapes["ids"]),
        "trt_profile_max_shapes": "ids:4x30",
    }
    assert shape_profile(inputs[1:], feeds) == ""


def test_an_engine_cache_is_for_one_model_and_plan_and_the_timings_are_shared():
    caches, plain = ProviderCaches(TENSORRT, "driver 1"), TENSORRT.plan()
    options, first = caches("model", plain.data())
    assert options == {"trt_engine_cache_enable": "True", "trt_timing_cache_enable": "True"}
    assert caches("model", observed(plain, TENSORRT.profile).data())[1] == first
    level = TENSORRT.plan([Setting("provider_option", "trt_builder_optimization_level", 5)])
    for other in (caches("other", plain.data())[1], caches("model", level.data())[1]):
        assert [other[key] == first[key] for key in sorted(first)] == [False, True]
    assert not {*first.values()} & {*replace(caches, setup="2")("model", plain.data())[1].values()}
    context = compiling(plain, TENSORRT.profile, "champion.onnx", embedded=True)
    assert context.provider_options["trt_ep_context_file_path"] == "champion.onnx"
    own = Target.named("tensorrt", {"trt_engine_cache_path": "mine"}, None).plan()
    for plan in (context, own, TENSORRT.reference_plan()):
        assert caches("model", plan.data()) == ({}, {})


def test_a_cache_that_a_failed_session_left_is_emptied():
    def write(name):
        with worker_cache.provider_folders({"dir": "key"}) as folders:
            found = sorted(os.listdir(folders["dir"]))  # noqa: PTH208
            open(f"{folders['dir']}/{name}", "w").close()  # noqa: PTH123
            if name == "half":
                raise RuntimeError
        return found

    assert (write("engine"), write("engine")) == ([], ["engine"])
    with pytest.raises(RuntimeError):
        write("half")
    assert write("engine") == []


def test_a_wrong_baseline_on_cuda_first_tries_without_tf32():
    space = Space(tuple(k for k in own_knobs("cuda") if not k.consent), {}, {}, {})
    first, second, *_ = initial_recipes(space, {}, baseline_wrong=True, placing=True)
    assert (first, second) == ({"tf32": False}, {"tf32": False, "prefer_nhwc": True})
    assert all("tf32" not in each for each in initial_recipes(space, {}, baseline_wrong=False))


@pytest.mark.parametrize(("ep", "searched"), [("dml", False), ("cuda", True)])
def test_directml_gets_no_concurrent_runs(ep, searched):
    spec, catalog = (
        Spec.parse({"model": "m", "ep": ep, "objective": "throughput"}),
        read_catalog(ep),
    )
    (streams,) = (knob for knob in catalog.knobs if knob.name == "streams")
    assert wanted(streams, catalog, spec) == searched


@pytest.mark.skipif(sys.platform == "win32", reason="the tool is a shell script")
def test_nvidias_tool_gives_the_gpu_its_driver_and_this_processs_memory(tmp_path, monkeypatch):
    (tool := tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\ncase "$1" in *gpu=*) echo "NVIDIA A2, 570.1";;\n'
        f'*) echo "1, 900"; echo "{os.getpid()}, 3";; esac\n'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "NVIDIA A2, driver 570.1" in host.accelerators()
    assert host.device_memory() == 3 << 20


def test_another_driver_is_another_identity_unless_the_study_never_knew_its_own():
    old, one, two = (Identity("m", "f", {}, f"Xeon{d}") for d in ("", " [A2, 1]", " [A2, 2]"))
    assert (old.changed(one), one.changed(two)) == ([], ["processor"])


def test_openvino_as_a_plugin_gets_its_options_as_properties():
    options = {"precision": "FP32", "load_config": '{"CPU": {"ENABLE_CPU_PINNING": "NO"}}'}
    target = replace(Target.named("openvino", options, 2), as_plugin=True)
    plan = target.plan()
    assert (plan.device, plan.plugin) == ("cpu", "onnxruntime_ep_openvino")
    assert [*plan.provider_options] == ["load_config"]
    assert json.loads(plan.provider_options["load_config"])["CPU"] == {
        "INFERENCE_NUM_THREADS": "2",
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": "NO",
    }
    assert Target.named("openvino", {}, 2).plan().plugin == ""
    with pytest.raises(InputError, match="load_config takes JSON"):
        replace(target, provider_options={"load_config": "{"}).plan()


@pytest.mark.parametrize(
    ("library", "given", "target"),
    [
        ("onnxruntime_providers_nv_tensorrt_rtx.dll", None, "tensorrt_rtx"),
        ("onnxruntime_providers_openvino_plugin.dll", None, "openvino"),
        ("onnxruntime_vitisai_ep.dll", None, "vitisai"),
        ("acme.dll", "AcmeExecutionProvider", "plugin"),
        ("acme.dll", "qnn", "qnn"),
    ],
)
def test_a_providers_library_chooses_its_target(library, given, target):
    assert make_spec("m.onnx", {"ep_library": library, "ep": given}).ep == target
