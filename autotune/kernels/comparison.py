"""Comparing explicit values of a kernel's parameters over its cases. No cache is changed."""

from __future__ import annotations

import csv
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from autotune.errors import InputError
from autotune.kernels.cache import Cache, Host
from autotune.kernels.host import kernel_processes
from autotune.kernels.ladders import ladder
from autotune.kernels.schema import MIN_SIZE, MIN_TASKS, VARIANT, schema, variant_of
from autotune.kernels.timer import KernelTimer, Timing
from autotune.measure.clock import OutOfTime
from autotune.measure.criteria import Scores, analyze_latencies, check_criterion
from autotune.space.evidence import Site
from autotune.space.sites import LEAST_GAINS
from autotune.spec import Value, seconds

MAX_SETS = 256
_DEFAULT = "default"
_TIMED_OUT = Timing(failure="timed out")


@dataclass(frozen=True)
class ParameterSet:
    """One combination of values, with its seconds on each case; None where it has none."""

    parameters: dict[str, Value]
    latencies: tuple[float | None, ...]
    timeouts: int
    scores: Scores
    selected: bool


@dataclass(frozen=True)
class Comparison:
    """The first set holds the active values, and is the baseline of the speed-ups."""

    kernel: str
    host: Host
    criterion: str
    cases: tuple[str, ...]
    sets: tuple[ParameterSet, ...]
    selected_index: int | None
    diagnostics: tuple[str, ...]

    def write_csv(self, path: Path | str) -> None:
        """Write a row for each set, with latencies in seconds."""
        figures = [field.name for field in fields(Scores)]
        try:
            with Path(path).open("w", newline="", encoding="utf-8") as file:
                writer = csv.writer(file)
                writer.writerow([*self.sets[0].parameters, "selected", "timeouts", *figures])
                for each in self.sets:
                    values, scores = each.parameters.values(), asdict(each.scores).values()
                    writer.writerow([*values, each.selected, each.timeouts, *scores])
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def compare(
    kernel: str,
    parameters: Mapping[str, Sequence[Value]],
    *,
    cases: str,
    criterion: str,
    ep: str = "cpu",
    threads: int | None = None,
    cache: Path | str | None = None,
    timeout: float | str = 20,
    progress: Callable[[str], None] | None = None,
) -> Comparison:
    """Time every combination of values on the kernel's cases whose label matches a regex.

    Each list of values begins with "default", the active value. `timeout` is for one case.
    """
    criterion, limit = check_criterion(criterion), seconds("timeout", timeout)
    alternatives = _alternatives(kernel, parameters)
    contents = Cache(cache).read()
    diagnostics = list(contents.diagnostics)

    @functools.cache  # Sets that take the same path get the same figure.
    def measure(site: Site, variant: str) -> Timing:
        timer.ready()
        timing = _TIMED_OUT
        with suppress(OutOfTime), processes.clock.within(limit):
            timing = timer.time(site.case, kernel, variant)
        if timing.failure:
            diagnostics.append(f"{site.case.label}, {variant or 'stock'}: {timing.failure}")
        return timing

    with (
        kernel_processes(ep, threads) as (processes, host),
        KernelTimer(processes, host.threads) as timer,
    ):
        sites = _matching(ladder(processes, kernel), cases)
        active = contents.profile(kernel, host).active
        columns = [dict.fromkeys([active[name], *more]) for name, more in alternatives.items()]
        sets = [
            active | dict(zip(alternatives, v, strict=True)) for v in itertools.product(*columns)
        ]
        rows = []
        for number, values in enumerate(sets, 1):
            rows.append([_with_values(site, values, measure) for site in sites])
            if progress:
                progress(f"Timed {number} of {len(sets)} parameter sets")
    latencies = [tuple(None if t.failure else t.seconds for t in row) for row in rows]
    analysis = analyze_latencies(latencies, criterion)
    results = (
        ParameterSet(values, times, row.count(_TIMED_OUT), scores, i == analysis.selected_index)
        for i, (values, times, row, scores) in enumerate(
            zip(sets, latencies, rows, analysis.values, strict=True)
        )
    )
    labels = tuple(site.case.label for site in sites)
    return Comparison(
        kernel, host, criterion, labels, tuple(results), analysis.selected_index, tuple(diagnostics)
    )


def _with_values(
    site: Site, values: Mapping[str, Value], measure: Callable[[Site, str], Timing]
) -> Timing:
    """Give what a set of values takes on a case, on the scale of one stock timing."""
    stock, variant = measure(site, ""), variant_of(values)
    if stock.failure or site.size < int(values[MIN_SIZE]):
        return stock
    variants = site.variants if variant in LEAST_GAINS else [variant]
    best = max((measure(site, each) for each in variants), key=lambda timing: timing.speedup)
    if best.failure:
        return best
    lost = best.speedup < LEAST_GAINS.get(str(values.get(VARIANT)), 0)
    return stock if lost else Timing(stock.stock_seconds, best.speedup)


def _alternatives(kernel: str, parameters: Mapping[str, Sequence[Value]]) -> dict[str, list[Value]]:
    own, alternatives = schema(kernel), {}
    for name, values in parameters.items():
        if len(values) < 2 or values[0] != _DEFAULT:
            raise InputError(f"Give '{name}' the baseline first, then others: {name}=default,a,b.")
        parsed = [own.parse(name, value) for value in values[1:]]
        if parsed[0][0] == MIN_TASKS:
            raise InputError(f"The cases do not depend on '{name}', so it cannot be compared.")
        if parsed[0][0] in alternatives:
            raise InputError(f"The parameter '{name}' is given twice.")
        alternatives[parsed[0][0]] = [value for _, value in parsed]
    if not alternatives:
        raise InputError(f"Give a parameter to compare, such as {MIN_SIZE}=default,16,64.")
    if (count := math.prod(len(values) + 1 for values in alternatives.values())) > MAX_SETS:
        raise InputError(f"These parameters make {count} sets; the limit is {MAX_SETS}.")
    return alternatives


def _matching(sites: Sequence[Site], pattern: str) -> list[Site]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"'{pattern}' is not a regular expression: {error}.") from None
    if matching := [site for site in sites if expression.search(site.case.label)]:
        return matching
    labels = "\n  ".join(site.case.label for site in sites)
    raise InputError(f"No case matches '{pattern}'. The kernel's cases are:\n  {labels}")
