"""Time single operators against this machine's limits, as they are and as they are rewritten.

Usage: python benchmarks/operators.py [NAME ...]

Prints the Markdown table of docs/operators.md, for the operators with one of the NAMEs or for all.
An operator's limit is the longer of two times: its arithmetic at the rate of a large MatMul, and a
plain copy that moves as many bytes as it reads and writes. All times are the least of several runs
at one thread, less the cost of an empty call.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper
from operator_cases import MICROSOFT, Array, Case, Fed, case, cases, x

from autotune.builder.child.peak_rates import PeakRates, measure_peak_rates
from autotune.plugins.contracts.graphs import normalized
from autotune.transforms.graph.nodes import fixed_shape
from autotune.transforms.kernels.cases import case_of
from autotune.transforms.kernels.registry import KERNELS
from autotune.transforms.operators.registry import TRANSFORMS
from autotune.transforms.pipeline import replace_sites

# The runtime has no kernel for GroupNormalization before opset 21.
OPSETS = {"GroupNormalization": 21}
SECONDS_A_TIMING = 0.04
FEWEST_RUNS = 3
SLOW = 3

Call = Callable[[], Any]


def model_of(timed: Case) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Build the model of one node, and its feed."""
    named = [("" if given is None else f"x{i}", given) for i, given in enumerate(timed.inputs)]
    feed = {name: given.values for name, given in named if isinstance(given, Fed)}
    results = [f"y{i}" for i in range(timed.outputs)]
    graph = helper.make_graph(
        [helper.make_node(timed.op_type, [name for name, _ in named], results, **timed.attributes)],
        timed.op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(a, name) for name, a in named if isinstance(a, np.ndarray)],
    )
    imports = [("", OPSETS.get(timed.op_type, 18)), (MICROSOFT, 1)]
    opsets = [helper.make_opsetid(*each) for each in imports]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def call_of(model: onnx.ModelProto, feed: dict[str, Array]) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feed)


def least_times(*calls: Call) -> list[float]:
    """Time the calls in turns, so that a busy moment of the machine costs all of them."""
    least, runs, start = [np.inf] * len(calls), 0, time.thread_time()
    while runs < FEWEST_RUNS or time.thread_time() < start + SECONDS_A_TIMING * len(calls):
        for index, call in enumerate(calls):
            # The first run brings the data back into the cache.
            call()
            before = time.perf_counter()
            call()
            least[index] = min(least[index], time.perf_counter() - before)
        runs += 1
    return least


@cache
def empty_call() -> float:
    return least_times(call_of(*model_of(case("Relu", "", x(1)))))[0]


@cache
def rates() -> PeakRates:
    return measure_peak_rates(1)


def limit(timed: Case, results: Sequence[Array]) -> tuple[float, str]:
    """Give the least time that the operator could take, and what sets it."""
    given = [a.values if isinstance(a, Fed) else a for a in timed.inputs if a is not None]
    written = sum(y.nbytes for y in results)
    moved = written + (written if timed.selects else sum(a.nbytes for a in given))
    return rates().least_seconds(timed.work * results[0].size / 2, moved)


def rewritten(original: onnx.ModelProto) -> tuple[onnx.ModelProto, list[str]]:
    """Apply the rewrites of slow operators, and name those that acted."""
    model = normalized(original)
    acted = [name for name, transform in TRANSFORMS.items() if transform(model, {}).sites]
    return ir.to_proto(model), acted


def kernel_forms(original: onnx.ModelProto) -> Iterator[tuple[onnx.ModelProto, list[str]]]:
    """Apply each kernel that takes the node, in its likeliest variant."""
    for name, kernel in KERNELS.items():
        model = normalized(original)
        node = model.graph[0]
        site = case_of(node, fixed_shape(node.inputs[0]) or ())
        if site is not None and not kernel.decline(site):
            choice = name, kernel.variants(site)[0], site.input_shape
            replace_sites(model, {str(node.name): choice})
            yield ir.to_proto(model), [name]


def row(timed: Case) -> Iterator[str]:
    original, feed = model_of(timed)
    forms = [form for form in [rewritten(original)] if form[1]]
    calls = [call_of(original, feed)]
    results = calls[0]()
    least, bound = limit(timed, results)
    if not forms and least_times(*calls)[0] > SLOW * least:
        forms = list(kernel_forms(original))
    calls += [call_of(model, feed) for model, _ in forms]
    for call in calls[1:]:
        for expected, got in zip(results, call(), strict=True):
            peak = np.abs(expected).max()
            np.testing.assert_allclose(got, expected, atol=1e-3 * peak, strict=True)
    stock, *after = (seconds - empty_call() for seconds in least_times(*calls))
    acted = forms[int(np.argmin(after))][1] if forms else []
    yield from (timed.op_type, str(list(next(iter(feed.values())).shape)), timed.note)
    yield from (f"{stock * 1e6:.0f}", f"{least * 1e6:.0f} {bound}", f"{stock / least:.1f}")
    yield ", ".join(f"`{name}`" for name in acted)
    yield f"{stock / min(after):.1f}x" if after else ""


def main() -> None:
    parser = argparse.ArgumentParser(description="Time single operators against their limits.")
    parser.add_argument("names", nargs="*", metavar="NAME", help="an operator, such as Softmax")
    names = {name.lower() for name in parser.parse_args().names}
    chosen = [each for each in cases() if not names or each.op_type.lower() in names]
    if unknown := names - {each.op_type.lower() for each in chosen}:
        parser.error(f"no case has the operator {', '.join(sorted(unknown))}")
    copies = ", ".join(f"{rate / 1e9:.0f} GB/s at {n // 1024} kB" for n, rate in rates().copies)
    flops = 2 * rates().multiply_adds / 1e9
    print(f"onnxruntime {onnxruntime.__version__}: {flops:.0f} GFLOP/s; {copies}.\n")
    print("| Operator | Input | Case | Time, µs | Limit, µs | Time / limit | Rewrite | Gain |")
    print("|---|---|---|--:|--:|--:|---|--:|")
    for each in chosen:
        print(f"| {' | '.join(row(each))} |", flush=True)


if __name__ == "__main__":
    main()
