"""One contender in a process of its own, which the judge drives line by line.

Usage: python contender.py KIND PATH THREADS FEEDS

KIND is onnx, reference, bundle, openvino or tvm. A line holds a feed's number, to time it, or the
name of a file, to save the outputs of every feed in. It shares no code with the product.
"""

from __future__ import annotations

import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

Run = Callable[[dict[str, Any]], list[Any]]
BLOCK_SECONDS = 0.025
_IDLE_STEP = 0.02


def open_session(model: Path, threads: int, *, optimize: bool = True) -> Any:
    """Open a model with the runtime's default settings."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options)


def open_openvino(model: Path, threads: int) -> Run:
    """Compile for latency with OpenVINO's own API, in float32."""
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(
        model, "CPU", settings | {"INFERENCE_NUM_THREADS": threads}
    )
    request = compiled.create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True).to_tuple())


def open_tvm(library: Path, threads: int) -> Run:
    """Load what tvm_search.py compiled."""
    if threads:
        os.environ["TVM_NUM_THREADS"] = str(threads)
    import tvm

    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())["main"]
    return lambda feed: [main(*map(tvm.runtime.tensor, feed.values())).numpy()]


def load(kind: str, path: Path, threads: int) -> Run:
    """Return a function from a feed to its outputs."""
    if kind == "openvino":
        return open_openvino(path, threads)
    if kind == "tvm":
        return open_tvm(path, threads)
    if kind == "bundle":
        return partial(runpy.run_path(str(path / "load.py"))["load"]().run, None)
    return partial(open_session(path, threads, optimize=kind != "reference").run, None)


def timed(run: Run, feed: dict[str, Any], threads: int) -> float:
    """Give the median of a short block, without the first run if there are several."""
    runs: list[float] = []
    while sum(runs) < BLOCK_SECONDS:
        start = time.perf_counter()
        run(feed)
        runs.append(time.perf_counter() - start)
    # Threads spin for a while after a run, and would slow the next contender.
    for _ in range(50 * (threads != 1)):
        before = time.process_time()
        time.sleep(_IDLE_STEP)
        if time.process_time() - before < _IDLE_STEP / 10:
            break
    return statistics.median(runs[1:] or runs)


def main(kind: str, path: Path, threads: int, folder: Path) -> None:
    """Answer each line of input with one number."""
    run = load(kind, path, threads)
    feeds = [dict(np.load(file)) for file in sorted(folder.glob("*.npz"))]
    for line in map(str.strip, sys.stdin):
        if line.isdigit():
            print(timed(run, feeds[int(line)], threads), flush=True)
        else:
            np.savez(line, *(output for feed in feeds for output in run(feed)))
            print(len(feeds), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
