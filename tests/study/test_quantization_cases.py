"""The cases about quantization give their stated results, whatever the processor.

Studies go for size where they need a champion: unlike speed, it is the same everywhere.
"""

from __future__ import annotations

from pathlib import Path

import onnx
import pytest

import autotune
from autotune.builder.processes import Processes, open_processes
from autotune.errors import InputError
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.model.calibration import Calibration
from autotune.space.catalog import read_catalog
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.store.records import Result
from autotune.study.prepare.probes import probe
from autotune.study.prepare.quantization import QuantizationPlanner, quantizes
from autotune.study.search.initial_recipes import initial_recipes
from autotune.targets.target import Target
from tests import quantized_cases
from tests.cases import CASES, write
from tests.support import evaluator_of

CLOSE = {"quality": "close", "threads": 1}


def stored(case: str, folder: Path) -> dict:
    made = CASES[case]()
    write(made, folder)
    return {"model": folder / "model.onnx"} | ({"inputs": folder} if made.feeds else {})


@pytest.fixture(scope="module")
def processes():
    with open_processes(Target.named("cpu", {}, 1)) as shared:
        yield shared


def prepared(processes: Processes, case: str, folder: Path) -> TargetEvaluator:
    return evaluator_of(processes, Spec.parse(stored(case, folder) | CLOSE), folder)


def checked(evaluator: TargetEvaluator, **settings) -> Result:
    """Build a quantized recipe and check it as a trial would."""
    candidate = evaluator.build(Recipe(transforms={"quantize": settings}, lossy=True))
    assert candidate.built.changes["quantize"]
    return evaluator.check(candidate)


def test_u8s8_saturation(processes: Processes, tmp_path: Path) -> None:
    evaluator = prepared(processes, "u8s8_saturation", tmp_path)
    full = checked(evaluator, mode="dynamic", reduce_range="false")
    # Whether the kernel saturates depends on the processor. If it does, that is caught.
    assert full.errors.error < 0.01 if full.status == "measured" else full.errors.error > 0.1
    for cure in ({}, {"reduce_range": "true"}, {"weight_type": "uint8", "reduce_range": "false"}):
        assert checked(evaluator, mode="dynamic", **cure).status == "measured"


def test_boxes_with_scores(processes: Processes, tmp_path: Path) -> None:
    evaluator = prepared(processes, "boxes_with_scores", tmp_path)
    result = checked(evaluator, mode="static_qdq", operators="all", min_size=0)
    assert result.status == "rejected" and "by itself" in result.reason
    assert result.errors.error < 0.04
    assert checked(evaluator, mode="static_qdq", operators="conv").status == "measured"


def test_nms_detections(processes: Processes, tmp_path: Path) -> None:
    evaluator = prepared(processes, "nms_detections", tmp_path)
    result = checked(evaluator, mode="weight_only", bits=4, min_size=0)
    assert result.status == "rejected" and "has the shape" in result.reason


def test_old_opset(tmp_path: Path) -> None:
    pins = {"quantize": "static_qdq", "quantize.min_size": 0, "quantize.keep_float": 0}
    given = stored("old_opset", tmp_path) | CLOSE | {"quality": 0.2, "space": "flags"}
    report = autotune.tune(**given, set=pins, objective="size", trials=1, out=tmp_path / "out")
    assert report.trials == {"measured": 1}
    assert report.confirmation is None or report.quality.error < 0.2


def test_already_quantized(tmp_path: Path) -> None:
    given = stored("already_quantized", tmp_path) | CLOSE
    report = autotune.tune(**given, space="quantization,flags", trials=1, out=tmp_path / "out")
    assert sum(report.trials.values()) == 1 and report.precision is None
    with pytest.raises(InputError, match="already quantized"):
        autotune.tune(**given, set="quantize=dynamic", out=tmp_path / "again")


@pytest.mark.slow
def test_unnamed_nodes(tmp_path: Path) -> None:
    given = stored("unnamed_nodes", tmp_path) | CLOSE | {"space": "quantization", "trials": 1}
    with pytest.raises(InputError, match="Did you mean 'MatMul_0'"):
        autotune.tune(**given, exclude="matmul0", out=tmp_path / "misspelt")
    pins = {"quantize": "dynamic"}
    report = autotune.tune(
        **given, set=pins, exclude="MatMul_0", objective="size", out=tmp_path / "out"
    )
    assert [(n.node, n.reason) for n in report.precision.float_nodes] == [
        ("MatMul_0", "--exclude names it")
    ]
    nodes = onnx.load(report.bundle / "champion.onnx").graph.node
    assert [node.name for node in nodes if node.op_type == "MatMul"] == ["MatMul_0"]


def planned(processes: Processes, case: str, folder: Path, **settings):
    """Prepare a study of a case that arrives optimized, and give its informed recipes."""
    write(getattr(quantized_cases, case)(), folder)
    spec = Spec.parse({"model": folder / "model.onnx", "inputs": folder} | CLOSE | settings)
    evaluator = evaluator_of(processes, spec, folder)
    space = probe(evaluator.builds, spec, read_catalog("cpu", spec.space), ()).space
    if quantizes(space):
        space = QuantizationPlanner(evaluator, space).run()
    recipes = [space.recipe(v, {}) for v in initial_recipes(space, {}, baseline_wrong=False)]
    return evaluator, [recipe for recipe in recipes if recipe.knobs]


def passing(evaluator: TargetEvaluator, recipe: Recipe) -> onnx.GraphProto:
    candidate = evaluator.build(recipe)
    assert evaluator.check(candidate).status == "measured"
    return onnx.load(candidate.file.path).graph


def test_int4_decoder(processes: Processes, tmp_path: Path) -> None:
    evaluator, recipes = planned(processes, "int4_decoder", tmp_path)
    nodes = passing(evaluator, next(recipe for recipe in recipes if recipe.lossy)).node
    levels = [a.i for node in nodes for a in node.attribute if a.name == "accuracy_level"]
    assert levels == [4] * 5


def test_dequantized_weights(processes: Processes, tmp_path: Path) -> None:
    evaluator, recipes = planned(processes, "dequantized_weights", tmp_path, quality="strict")
    assert "DequantizeLinear" not in [node.op_type for node in passing(evaluator, recipes[0]).node]


@pytest.mark.parametrize("case", ["merged_decoder", "runtime_only_norm"])
def test_float_layers_are_quantized_and_stored_once(
    processes: Processes, tmp_path: Path, case: str
) -> None:
    pins = {"quantize": "dynamic", "quantize.rotation": 32, "quantize.keep_float": 0}
    evaluator, recipes = planned(processes, case, tmp_path, set=pins)
    size = passing(evaluator, recipes[0]).ByteSize()
    assert size < 0.5 * (tmp_path / "model.onnx").stat().st_size
    ranges = Calibration.read(
        evaluator.builds.ranges_of(recipes[0]), evaluator.builds.model.file.sha256
    )
    # Values inside both branches were seen.
    assert len(ranges.ranges[recipes[0].calibration_key].channels) == (5 if "merged" in case else 2)
