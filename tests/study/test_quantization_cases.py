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
from autotune.space.recipe import Recipe
from autotune.spec import Spec
from autotune.store.records import Result
from autotune.targets.target import Target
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
    assert result.status == "rejected" and "wiped out" in result.reason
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
