"""Studies on real providers: QNN's emulator, WebGPU on any adapter, and OpenVINO."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import autotune
from autotune.bundle.loader import loader_source
from autotune.commands.inspect import inspect
from autotune.spec import Spec
from autotune.targets.target import Target
from tests.nets import WIDTH, Net, plain_mlp, rows, tensor, wide_cnn
from tests.providers import QNN, WEBGPU, gpu_python, need_target, openvino_runner
from tests.support import run, run_json, save, save_feeds

pytestmark = pytest.mark.slow

OFFLOAD = {"objective": "offload", "quality": "close", "quiet": True}


def with_operator(op_type, **attributes):
    net = Net()
    net.dense(net.op(op_type, net.dense("x"), **attributes), out="y")
    return net.model([rows("x")], [rows("y")])


def free_mlp():
    net = Net()
    net.mlp("x", out="y")
    return net.model([tensor("x", ["batch", WIDTH])], [tensor("y", ["batch", WIDTH])])


def loaded(report, name="load"):
    return runpy.run_path(str(report.bundle / "load.py"))[name]()


@pytest.mark.parametrize(
    ("target", "reason"),
    [(QNN, "`Hardmax` are not supported"), (WEBGPU, "kernel not found in registries")],
    ids=["qnn", "webgpu"],
)
def test_an_unsupported_operator_is_in_the_gap_with_the_providers_reason(target, reason, tmp_path):
    spec = {"model": save(with_operator("Hardmax"), tmp_path), "space": "flags"}
    placement = inspect(Spec.parse(spec | need_target(target))).placement
    (gap,) = placement.gap
    assert (gap.op_type, gap.count, gap.nodes) == ("Hardmax", 1, ("Hardmax_2",))
    assert reason in gap.reason
    assert placement.offload == pytest.approx(2 * WIDTH / (2 * WIDTH + 1))
    assert (placement.partitions, placement.transfers) == (2, 2)
    assert placement.device_seconds > 0


@pytest.mark.parametrize("context", ["embedded", "external"])
def test_frozen_shapes_offload_a_model_and_its_compiled_form_reloads(context, tmp_path):
    model = save(free_mlp(), tmp_path / "m")
    settings = need_target(QNN) | OFFLOAD | {"freeze_shapes": True, "batch_size": 4}
    report = autotune.tune(model, out=tmp_path / "out", context=context, **settings)
    assert (report.verdict, report.stop_reasons, report.context) == ("improved", ("goal",), context)
    assert (report.baseline_placement.offload, report.placement.offload) == (0, 1)
    assert report.speedup is None
    assert [path.name for path in model.parent.iterdir()] == ["model.onnx"]
    assert b"EPContext" in (report.bundle / "champion.onnx").read_bytes()
    assert any(report.bundle.glob("champion*.bin")) == (context == "external")
    feed = {"x": Net().normal(4, WIDTH)}
    expected = ort.InferenceSession(model).run(None, feed)[0]
    np.testing.assert_allclose(loaded(report).run(None, feed)[0], expected, atol=0.02)
    if context == "external":
        assert autotune.replay(report.bundle.rename(tmp_path / "moved")).passed


def test_a_model_that_stays_on_the_cpu_is_never_a_result(tmp_path):
    need_target(QNN)
    flags = ["--ep", "qnn", "--ep-option", "soc_model=60", "--trials", 2, "--out", tmp_path / "o"]
    report = run_json("tune", save(free_mlp(), tmp_path), *flags, "--space", "flags", status=1)
    assert (report["verdict"], report["placement"]["offload"]) == ("failed", 0)
    assert [failure["trials"] for failure in report["failures"]] == [[], [0, 1]]
    assert all("--freeze-shapes" in f["advice"] and f["log"] for f in report["failures"])
    assert (tmp_path / "o/bundle/report.html").exists()
    assert not (tmp_path / "o/bundle/champion.onnx").exists()


def test_rounding_beyond_strict_names_a_limit_that_passes(tmp_path):
    net, value = Net(), "x"
    for _ in range(6):
        value = net.mlp(value)
    net.op("Exp", value, out="y")
    model = save(net.model([rows("x")], [rows("y")]), tmp_path)
    settings = need_target(QNN) | {"objective": "offload", "space": "flags", "trials": 1}
    report = autotune.tune(model, out=tmp_path / "a", quality=1e-4, **settings)
    assert report.verdict == "failed"
    limit = report.advice[0].split("--quality ")[1].split()[0]
    assert autotune.tune(model, out=tmp_path / "b", quality=limit, **settings).verdict == "tie"


def test_an_overflow_is_located_and_kept_on_the_cpu(tmp_path):
    net = Net()
    large = net.op("Mul", net.dense("x"), net.const(400))
    net.dense(net.op("Sqrt", net.op("Mul", large, large)), out="y")
    model = save(net.model([rows("x")], [rows("y")]), tmp_path)
    settings = need_target(QNN) | OFFLOAD | {"space": "placement", "goal": "95%"}
    report = autotune.tune(model, out=tmp_path / "out", **settings)
    assert "float16 overflows" in report.divergence.text
    assert report.divergence.node == "Mul_3"
    assert (report.verdict, report.stop_reasons) == ("corrected", ("goal",))
    assert [change.knob for change in report.changes] == ["overflow_on_cpu"]
    assert 0.95 < report.placement.offload < 1
    assert report.quality.error < 0.01


def test_the_gap_calls_for_the_knob_that_closes_it(tmp_path):
    model = save(with_operator("Softsign"), tmp_path)
    settings = need_target(WEBGPU) | {"require_offload": True, "objective": "offload"}
    report = autotune.tune(model, out=tmp_path / "out", trials=3, **settings)
    assert "Softsign" in report.baseline_fault
    assert [change.knob for change in report.changes] == ["split_operators"]
    assert (report.placement.offload, report.placement.gap) == (1, ())


def test_a_tiny_partition_can_be_kept_on_the_cpu(tmp_path):
    net = Net()
    net.op("Neg", net.op("Hardmax", net.dense("x")), out="y")
    model = save(net.model([rows("x")], [rows("y")]), tmp_path)
    settings = need_target(WEBGPU) | {"space": "placement", "set": {"min_partition": 10_000}}
    report = autotune.tune(model, out=tmp_path / "out", trials=1, **settings)
    assert report.history[0].status == "measured"
    assert report.history[0].offload < report.baseline_placement.offload
    if report.placement.emulator:
        assert (report.verdict, report.speedup) == ("tie", None)
        assert report.placement.emulator in report.summary


def test_a_captured_graph_takes_new_feeds_and_sizes_through_load(tmp_path):
    model = save(free_mlp(), tmp_path)
    session = [{"place": "provider_option", "key": "enableGraphCapture", "value": True}]
    recipe = {"knobs": {"graph_capture": True}, "transforms": {}, "sites": {}, "session": session}
    (tmp_path / "r.json").write_text(json.dumps(recipe))
    report = autotune.build(model, tmp_path / "r.json", out=tmp_path / "o", **need_target(WEBGPU))
    assert report.verdict in ("built", "improved")
    assert json.loads((report.bundle / "session.json").read_text())["fixed_buffers"]
    captured, reference = loaded(report), ort.InferenceSession(model)
    sizes = [3, 3, 5, 3, 5, *range(6, 24), 23]
    feeds = [{"x": Net(seed=seed).normal(size, WIDTH)} for seed, size in enumerate(sizes)]
    with ThreadPoolExecutor(2) as pool:
        outputs = [*pool.map(lambda feed: captured.run(["y"], feed), feeds)]
    outputs[0] = loaded(report, "load_bound")(feeds[0])
    for feed, (actual,) in zip(feeds, outputs, strict=True):
        np.testing.assert_allclose(actual, reference.run(None, feed)[0], atol=1e-4)


def test_any_providers_library_is_registered_and_never_loaded_on_a_bundles_word(tmp_path):
    need_target(QNN)
    import onnxruntime_qnn

    # The target `plugin` knows nothing of QNN's catalog.
    library = onnxruntime_qnn.get_library_path()
    given = ["--ep", "plugin", "--ep-library", library, "--ep-option", "backend_type=htp"]
    given += ["--objective", "offload", "--quality", "close", "--trials", 1, "--space", "flags"]
    model = save(plain_mlp(), tmp_path)
    done = run(
        "tune", model, *given, "--ep-option", "soc_modle=60", "--out", tmp_path / "o", status=2
    )
    assert "has no option 'soc_modle'" in done.stderr
    report = run_json("tune", model, *given, "--ep-option", "soc_model=60", "--out", tmp_path / "o")
    assert (report["placement"]["target"], report["placement"]["offload"]) == ("plugin", 1)
    assert any("does not know the option 'soc_model'" in notice for notice in report["notices"])
    assert "--ep-library" in run("replay", tmp_path / "o", status=2).stderr
    command = [sys.executable, "-c", "from load import load; print(load().get_providers())"]
    assert Path(library).stem in subprocess.check_output(
        command, cwd=tmp_path / "o/bundle", text=True
    )


def test_a_file_that_is_no_provider_is_refused(tmp_path):
    (tmp_path / "lib.so").write_text("text")
    words = ["--ep-library", tmp_path / "lib.so", "--out", tmp_path / "o"]
    assert "cannot register" in run("tune", save(plain_mlp(), tmp_path), *words, status=2).stderr
    assert not (tmp_path / "o").exists()


def test_the_real_gpu_wheel_without_its_libraries_is_a_clear_error(tmp_path):
    python, model = gpu_python(), save(plain_mlp(), tmp_path)
    listed = {t["name"]: t for t in run_json("targets", "--runner", python)["targets"]}
    if listed["cuda"]["installed"]:
        pytest.skip("CUDA works on this machine")
    assert "does not start" in listed["cuda"]["problem"]
    done = run("tune", model, "--ep", "cuda", "--runner", python, "--out", tmp_path / "o", status=2)
    assert "cannot load libcu" in done.stderr and "nstall" in done.stderr.partition("libcu")[2]

    shutil.copy(model, tmp_path / "champion.onnx")
    plan = Target.named("cuda", {}, None).plan().data() | {"libraries": []}
    (tmp_path / "session.json").write_text(json.dumps(plan))
    (tmp_path / "load.py").write_text(loader_source())
    command = [python, "-c", "from load import load; load()"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "CUDAExecutionProvider did not start" in done.stderr


def test_two_runtimes_in_one_environment_are_named_with_the_repair(tmp_path, monkeypatch):
    (record,) = gpu_python().parents[1].glob("lib/*/site-packages/onnxruntime_gpu-*.dist-info")
    shutil.copytree(record, tmp_path / "site" / record.name)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    done = run(
        "tune", save(plain_mlp(), tmp_path), "--ep", "cuda", "--out", tmp_path / "o", status=2
    )
    for said in (done.stderr, run("targets").stdout):
        assert "pip uninstall -y onnxruntime onnxruntime-gpu`" in said
        assert "pip install onnxruntime-gpu`" in said


def test_a_latency_study_runs_on_openvino_through_a_runner(tmp_path):
    feeds = [{"x": Net(seed=seed).normal(1, 64, 24, 24)} for seed in range(4)]
    report = autotune.tune(
        save(wide_cnn(), tmp_path),
        inputs=save_feeds(feeds, tmp_path / "in"),
        out=tmp_path / "out",
        ep="openvino",
        runner=openvino_runner(),
        threads=1,
        space="flags",
        trials=2,
    )
    assert report.verdict in ("improved", "tie")
    assert report.toolchain["onnxruntime"] != ort.__version__
    assert (report.placement.offload, report.placement.emulator) == (1, "")
    assert report.speedup.estimate >= 1
    assert any(row.gains for row in report.history)
    assert any(Path(os.environ["AUTOTUNE_CACHE_DIR"]).glob("compiled/*/*.blob"))
    assert report.costs.before.load_seconds is None  # It was loaded beside a warm cache.


def test_a_missing_provider_is_an_error_that_says_how_to_get_it(tmp_path):
    listed = {target["name"]: target for target in run_json("targets")["targets"]}
    assert listed["cpu"]["installed"]
    assert (listed["migraphx"]["installed"], listed["migraphx"]["tested"]) == (False, "never")
    model = save(plain_mlp(), tmp_path)
    done = run("tune", model, "--ep", "migraphx", "--out", tmp_path / "out", status=2)
    assert listed["migraphx"]["install"] in done.stderr
    assert not (tmp_path / "out").exists()


def test_unnamed_nodes_are_told_apart_and_loops_count_every_turn(tmp_path):
    body = Net("body_")
    body.op("Identity", "go", out="again")
    body.op("Hardmax", body.op("MatMul", "state", body.matrix()), out="next")
    ports = [tensor("i", [], 7), tensor("go", [], 9), rows("state")]
    loop = body.graph(ports, [tensor("again", [], 9), rows("next")])
    net = Net()
    first = net.op("MatMul", "x", net.matrix())
    net.op("Loop", net.const(9, np.int64), net.const(True, bool), first, out="y", body=loop)
    model = net.model([rows("x")], [rows("y")])
    for node in (*model.graph.node, *model.graph.node[-1].attribute[0].g.node):
        node.name = ""
    spec = {"model": save(model, tmp_path), "space": "flags"} | need_target(QNN)
    placement = inspect(Spec.parse(spec)).placement
    left = sum(gap.share for gap in placement.gap if gap.op_type == "Hardmax")
    assert left == pytest.approx(9 / (10 * WIDTH + 10), rel=0.02)
    assert placement.offload > 0.09
