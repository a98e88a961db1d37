"""Olive's search. Usage: python olive_search.py MODEL FEEDS OUT_DIR SECONDS

It tries its graph optimizers, then searches its quantizers' own spaces. Its metrics are
the judge's error and the latency on one thread. Of all that it evaluates, the fastest model within
each limit is kept, as OUT_DIR/strict.onnx and OUT_DIR/close.onnx.
"""

from __future__ import annotations

import math
import sys
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent))

import numpy as np
import onnx
import torch
from contender import open_session
from judge import LIMITS, worst_error
from olive.data.registry import Registry
from olive.evaluator.metric_result import MetricResult
from olive.evaluator.olive_evaluator import OliveEvaluator
from olive.evaluator.registry import Registry as Evaluators
from olive.workflows import run

FEEDS = 8
CALIBRATION_FEEDS = 16
# What autotune's search keeps to as well, so that a winner also passes on new feeds.
MARGIN = 0.8
GRAPH: list[dict[str, Any]] = [
    {"type": "OnnxPeepholeOptimizer"},
    {"type": "OrtTransformersOptimization", "model_type": "bert", "opt_level": 0},
]
DYNAMIC = {
    "type": "OnnxDynamicQuantization",
    "op_types_to_quantize": ["MatMul", "Gemm", "Attention"],
}
STATIC = {"type": "OnnxStaticQuantization", "data_config": "feeds"}


class Search:
    """Holds the reference's outputs, and the best times so far."""

    def __init__(self, model: Path, feeds: Path, out: Path) -> None:
        self._model, self._out = model, out
        self._feeds = [dict(np.load(f)) for f in sorted(feeds.glob("*.npz"))[:CALIBRATION_FEEDS]]
        reference = open_session(model, 1, optimize=False)
        self._references = [reference.run(None, feed) for feed in self._feeds[-FEEDS:]]
        self._best = dict.fromkeys(LIMITS, math.inf)
        batches = [({k: torch.from_numpy(a) for k, a in f.items()}, 0) for f in self._feeds]
        Registry.register_dataset("suite_feeds")(lambda **_: batches)
        Registry.register_dataloader("as_they_are")(lambda dataset, **_: dataset)
        # An evaluator of its own, because Olive 0.13 cannot serialize a custom metric.
        Evaluators.register("Judge")(type("Judge", (OliveEvaluator,), {"evaluate": self.evaluate}))

    def evaluate(self, model: Any, *_: object, **__: object) -> Any:
        """Measure one of Olive's candidates."""
        session, outputs, seconds = open_session(Path(model.model_path), 1), [], []
        for feed in self._feeds[-FEEDS:]:
            start = time.perf_counter()
            outputs.append(session.run(None, feed))
            seconds.append(time.perf_counter() - start)
        error, latency = worst_error(outputs, self._references), min(seconds)
        for quality, limit in LIMITS.items():
            if error <= MARGIN * limit and latency < self._best[quality]:
                self._best[quality] = latency
                onnx.save(onnx.load(model.model_path), self._out / "draft")
                (self._out / "draft").replace(self._out / f"{quality}.onnx")
        accuracy = {"value": max(1 - error, 0), "priority": 1, "higher_is_better": True}
        speed = {"value": 1000 * latency, "priority": 2, "higher_is_better": False}
        return MetricResult.model_validate({"right-accuracy_score": accuracy, "fast-avg": speed})

    def run(self, passes: list[dict[str, Any]], sampler: str, seconds: float) -> None:
        """Run one workflow, whose single step is any of these passes."""
        goal = {"type": "threshold", "value": 1 - MARGIN * LIMITS["close"]}
        right = {"name": "accuracy_score", "priority": 1, "goal": goal}
        metrics = [
            {"name": "right", "type": "accuracy", "sub_types": [right], "data_config": "feeds"},
            {"name": "fast", "type": "latency", "sub_types": [{"name": "avg", "priority": 2}]},
        ]
        data = {
            "name": "feeds",
            "load_dataset_config": {"type": "suite_feeds"},
            "dataloader_config": {"type": "as_they_are"},
        }
        strategy = {
            "execution_order": "joint",
            "sampler": sampler,
            "max_time": max(int(seconds), 1),
        }
        run(
            {
                "input_model": {"type": "ONNXModel", "model_path": str(self._model)},
                "data_configs": [data],
                "evaluators": {"judge": {"type": "Judge", "metrics": metrics}},
                "evaluator": "judge",
                "passes": {"step": passes},
                "search_strategy": strategy,
                "evaluate_input_model": False,
                "no_artifacts": True,
                "log_severity_level": 1,
            }
        )


if __name__ == "__main__":
    end = time.monotonic() + float(sys.argv[4])
    search = Search(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]))
    # Its TPE never returns once a space is used up, so the small ones are walked through.
    search.run(GRAPH, "sequential", end - time.monotonic())
    search.run([DYNAMIC], "random", (end - time.monotonic()) / 2)
    search.run([STATIC], "tpe", end - time.monotonic())
