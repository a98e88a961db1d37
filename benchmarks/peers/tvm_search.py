"""TVM's MetaSchedule, for one core. Usage: python tvm_search.py MODEL FEEDS OUT_DIR SECONDS

The model is fixed at the first feed's shapes. The search has no limit on time, so it runs in a
process that is ended at the budget. Compiling with the best schedules so far comes on top of that.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.ir.utils import derived_object
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.builder import BuilderResult, PyBuilder, local_builder
from tvm.s_tir.meta_schedule.runner import EvaluatorConfig, LocalRunner

# Few, so that every task gets a schedule within minutes.
TRIALS_A_ROUND = 4
POPULATION = 64
TRIAL_MS = 30
ANY_NUMBER_OF_TRIALS = 100_000


@derived_object
class Builder(PyBuilder):  # type: ignore[misc]
    """Builds in this process. TVM's own starts new ones for each round, which takes 25 s."""

    def build(self, build_inputs: list[Any]) -> list[Any]:
        results = []
        for each in build_inputs:
            try:
                module = local_builder.default_build(each.mod, each.target, None)
                results.append(BuilderResult(local_builder.default_export(module), None))
            except Exception as error:  # noqa: BLE001 - the search passes over this schedule
                results.append(BuilderResult(None, str(error)))
        return results


def lowered(model: Path, feeds: Path) -> tuple[Any, Any]:
    """Give the model as fused loops, and this processor as a target."""
    shapes = {name: list(array.shape) for name, array in np.load(min(feeds.glob("*.npz"))).items()}
    processor = str(tvm.get_global_func("target.llvm_get_system_cpu")())
    with (target := tvm.target.Target({"kind": "llvm", "mcpu": processor, "num-cores": 1})):
        module = relax.transform.DecomposeOpsForInference()(from_onnx(onnx.load(model), shapes))
        return relax.get_pipeline("zero")(relax.transform.CanonicalizeBindings()(module)), target


def search(model: Path, feeds: Path, out: Path) -> None:
    """Write measured schedules into `out`, until this process's group is ended."""
    os.setsid()
    module, target = lowered(model, feeds)
    meta_schedule.relax_integration.tune_relax(
        module,
        {},
        target,
        str(out),
        ANY_NUMBER_OF_TRIALS,
        num_trials_per_iter=TRIALS_A_ROUND,
        builder=Builder(),
        runner=LocalRunner(evaluator_config=EvaluatorConfig(number=1, min_repeat_ms=TRIAL_MS)),
        strategy=meta_schedule.search_strategy.EvolutionarySearch(
            population_size=POPULATION, init_min_unmeasured=2 * TRIALS_A_ROUND
        ),
        seed=1,
    )


def main(model: Path, feeds: Path, out: Path, seconds: float) -> None:
    """Search, and write OUT_DIR/model.so."""
    child = multiprocessing.get_context("spawn").Process(target=search, args=(model, feeds, out))
    child.start()
    child.join(seconds)
    assert child.pid
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    if not (out / "database_tuning_record.json").stat().st_size:
        sys.exit("The budget ended before MetaSchedule had stored a schedule.")
    module, target = lowered(model, feeds)
    with target:
        module = relax.transform.MetaScheduleApplyDatabase(str(out))(module)
    tvm.compile(module, target=target).export_library(str(out / "model.so"))


if __name__ == "__main__":
    os.environ["TVM_NUM_THREADS"] = "1"
    main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), float(sys.argv[4]))
