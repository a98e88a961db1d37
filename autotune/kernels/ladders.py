"""Timing a kernel's ladder, its cases of growing size, to find the size from which it wins."""

from __future__ import annotations

import math
from contextlib import suppress

from autotune.builder.child.kernel_jobs import kernel_ladder
from autotune.builder.processes import Processes
from autotune.kernels.cache import Host, Profile
from autotune.kernels.crossover import SizeResult, find_crossover
from autotune.kernels.schema import MIN_SIZE, NATIVE_THREADS, THREADED
from autotune.kernels.timer import KernelTimer
from autotune.measure.clock import OutOfTime
from autotune.model.case import Case
from autotune.space.evidence import Site

_PADS = (("pads", (1, 1, 1, 1)),)
_THREAD_CASES = {
    "threads.gemm": [Case("MatMul", (n, n), (n, n)) for n in (16, 32, 64, 128, 256, 512)],
    "threads.conv": [
        Case("Conv", (1, 32, n, n), (32, 32, 3, 3), _PADS) for n in (2, 4, 8, 16, 32, 64)
    ],
    "threads.elementwise": [Case("Sigmoid", (4**n,), ()) for n in range(5, 12)],
    NATIVE_THREADS: [Case("Softmax", (2**n, 256), ()) for n in range(6, 14)],
}
THREAD_OPERATORS = {"Conv": "threads.conv", "MatMul": "threads.gemm", "Gemm": "threads.gemm"}


def work(case: Case) -> int:
    """Count a case's multiply-adds, taking strides as 1, or its elements if it has no weights."""
    elements = math.prod(case.input_shape)
    if not case.weight_shape:
        return elements
    channels = case.input_shape[1 if "Conv" in case.op_type else -1]
    return elements // max(channels, 1) * math.prod(case.weight_shape)


def ladder(processes: Processes, kernel: str) -> list[Site]:
    """List a kernel's typical cases, by growing size."""
    if kernel in THREADED:
        return [Site(case.label, case, work(case), ("on",)) for case in _THREAD_CASES[kernel]]
    return processes.run(kernel_ladder, kernel)


def measure_crossover(timer: KernelTimer, kernel: str, host: Host) -> Profile:
    """Time growing sizes until the wins are stable, a limit is reached or a process crashes."""
    results: list[SizeResult] = []
    complete = False
    with suppress(OutOfTime):
        for site in ladder(timer.processes, kernel):
            if not timer.fits(site.case) or not (result := _time_size(timer, kernel, site)):
                break
            results.append(result)
            if find_crossover(results).threshold:
                break
        else:
            complete = True
    crossover = find_crossover(results, complete=complete)
    if crossover.threshold is None:
        return Profile(kernel, host, crossover=crossover)
    return Profile(kernel, host, {MIN_SIZE: crossover.threshold}, crossover=crossover)


def _time_size(timer: KernelTimer, kernel: str, site: Site) -> SizeResult | None:
    """Return None if a crash leaves open whether the kernel wins at this size."""
    result, crashed = SizeResult(site.size, None), False
    for variant in site.variants:
        timing = timer.time(site.case, kernel, variant)
        best = max(timing.speedup, result.speedup or 0)
        result, crashed = SizeResult(site.size, best or None, not best), crashed or timing.crashed
        if result.won:
            return result
    return None if crashed else result
