"""Climbing a ladder of growing cases to the size from which a kernel wins."""

from __future__ import annotations

import math

from autotune.builder.child.kernel_jobs import kernel_ladder
from autotune.builder.processes import Processes
from autotune.kernels.cache import Host, Profile
from autotune.kernels.crossover import Rung, find_crossover
from autotune.kernels.schema import MIN_SIZE, THREADED
from autotune.kernels.timer import KernelTimer, Timing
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


def time_variant(timer: KernelTimer, kernel: str, case: Case, variant: str) -> Timing:
    """Time one alternative, of either kind, or with no variant what it is an alternative to."""
    if not variant:
        return timer.stock(case, threads=1 if kernel in THREADED else None)
    if kernel in THREADED:
        return timer.threads(case)
    return timer.kernel(case, kernel, variant)


def climb(timer: KernelTimer, kernel: str, host: Host) -> Profile:
    """Measure until the wins are stable, or the ladder, the time, the memory or a worker ends."""
    rungs: list[Rung] = []
    complete = False
    try:
        for site in ladder(timer.processes, kernel):
            if not timer.fits(site.case) or not (rung := _rung(timer, kernel, site)):
                break
            rungs.append(rung)
            if find_crossover(rungs).threshold:
                break
        else:
            complete = True
    except OutOfTime:
        pass
    crossover = find_crossover(rungs, complete=complete)
    if crossover.threshold is None:
        return Profile(kernel, host, crossover=crossover)
    return Profile(kernel, host, {MIN_SIZE: crossover.threshold}, crossover=crossover)


def _rung(timer: KernelTimer, kernel: str, site: Site) -> Rung | None:
    """Return None if a crash leaves open whether the kernel wins at this size."""
    rung, crashed = Rung(site.size, None), False
    for variant in site.variants:
        timing = time_variant(timer, kernel, site.case, variant)
        best = max(timing.speedup, rung.speedup or 0)
        rung, crashed = Rung(site.size, best or None, not best), crashed or timing.crashed
        if rung.won:
            return rung
    return None if crashed else rung
