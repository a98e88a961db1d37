"""What went wrong on the target in plain words, and what to try next."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from autotune.evaluate.divergence import grossly_wrong
from autotune.evaluate.evaluator import Bench
from autotune.objective.limits import SEARCH_SHARE
from autotune.report.history import NOT_REACHED
from autotune.report.quality import LOSSY_HELD_OUT
from autotune.report.schema import Failure, Report
from autotune.spec import Spec
from autotune.store.records import Trial
from autotune.targets.placement import NONE_GIVEN, Placement, percent

_FREEZE = "Give --freeze-shapes: the model has free axes, which most compilers refuse."
_OTHERWISE = "Check the provider's options and version against these log lines."
_UNSUPPORTED = "Export the model without what the provider refuses in these lines."
# New feeds can be this much worse than the search's.
_SPREAD = 1.25


def failures(bench: Bench, spec: Spec, trials: Sequence[Trial]) -> tuple[Failure, ...]:
    """Group what did not compile or run by its reason, the baseline first."""
    baseline, found = bench.baseline, []
    if not any(placement.partitions for placement in _placements(bench, trials)):
        reason = f"the baseline: {baseline.unfit}"
        found.append(_failure(bench, spec, reason, (), baseline.log, baseline.placement))
    alike = defaultdict(list)
    for trial in trials:
        result = trial.result
        unplaced = result.placement and not result.placement.partitions
        if unplaced or result.reason.startswith("failed"):
            alike[result.reason].append(trial)
    for reason, own in alike.items():
        numbers, result = tuple(trial.number for trial in own), own[0].result
        found.append(_failure(bench, spec, reason, numbers, result.log, result.placement))
    return tuple(found)


def _failure(
    bench: Bench,
    spec: Spec,
    reason: str,
    trials: tuple[int, ...],
    log: Sequence[str],
    placement: Placement | None,
) -> Failure:
    said = [gap.reason for gap in placement.gap if gap.reason != NONE_GIVEN] if placement else []
    lines = tuple(dict.fromkeys([*said[:3], *log]))
    known = bench.processes.target.profile.advise([reason, *lines], frozen=spec.freeze_shapes)
    if placement and _has_free_axes(bench) and not spec.freeze_shapes:
        known.insert(0, _FREEZE)
    say = known[0] if known else _UNSUPPORTED if said else _OTHERWISE if lines else ""
    return Failure(reason=reason, trials=trials, advice=say, log=lines)


def advice(report: Report, spec: Spec, bench: Bench, trials: Sequence[Trial]) -> Iterator[str]:
    """Suggest what to try next, the likeliest help first."""
    target, failed = bench.processes.target, report.verdict == "failed"
    if target.offloads:
        yield from _rounding(report, bench, trials)
        if failed:
            said = dict.fromkeys(failure.advice for failure in report.failures)
            yield from filter(None, said)
        tried = _placements(bench, trials) if failed else [report.placement]
        if (best := max(tried, key=lambda each: each.offload, default=None)) and best.gap:
            yield from _gap(best, spec, bench)
    if target.profile.context and report.verdict == "tie" and report.placement.partitions:
        yield "To compile it ahead all the same: autotune build MODEL --recipe BUNDLE."
    if target.emulated and not failed:
        yield "For times, run this study on the hardware with --runner."
    if report.verdict == "unconfirmed":
        yield "Resume the study with a larger --budget."
    elif "budget" in report.stop_reasons and any(u.reason == NOT_REACHED for u in report.untried):
        yield "The budget left some knobs untried: `autotune resume` goes on with them."
    if bench.feeds.made_up:
        yield "Give real feeds with --inputs, so that quality is checked on your own data."
    elif report.quality.doubts and _too_few_held_out(report, bench) and not failed:
        yield f"Give {2 * LOSSY_HELD_OUT} or more distinct feeds, so that enough are held out."
    if spec.quality == "strict" and spec.searches and not (failed or bench.model.quantized):
        yield "If the task bears a small error, --quality close adds quantization."


def _too_few_held_out(report: Report, bench: Bench) -> bool:
    rounds = report.precision and report.precision.quantized_nodes
    needed = LOSSY_HELD_OUT if rounds or bench.processes.target.offloads else 1
    return len(bench.feeds.held_out) < needed


def _rounding(report: Report, bench: Bench, trials: Sequence[Trial]) -> Iterator[str]:
    """Name the limit that the closest model on the target would pass."""
    baseline = bench.baseline
    seen = [(t.result.errors, t.result.placement) for t in trials]
    errors = [
        errors.error
        for errors, placement in (*seen, (baseline.errors, baseline.placement))
        if errors and placement and not grossly_wrong(errors)
        # One that is right only because less of it is on the target shows nothing.
        if placement.offload > report.placement.offload or report.verdict == "failed"
        if placement.partitions
    ]
    if errors and min(errors) > SEARCH_SHARE * bench.limits.error:
        needed = min(errors) / SEARCH_SHARE * _SPREAD
        unit = 10 ** math.floor(math.log10(needed))
        yield (
            f"On {bench.processes.target.name} the rounding is more than the limit of "
            f"{bench.limits.error:.3g} allows: "
            f" the closest model had an error of {min(errors):.2g}. "
            f"--quality {math.ceil(needed / unit) * unit:.1g} would pass."
        )


def _gap(placement: Placement, spec: Spec, bench: Bench) -> Iterator[str]:
    if _has_free_axes(bench) and not spec.freeze_shapes:
        yield "--freeze-shapes may move more onto the target."
    top = placement.gap[0]
    yield (
        f"The largest gap is {top.op_type}, with {percent(top.share)} of the arithmetic (reason: "
        f"{top.reason}). If no knob closes it, export the model without that operator."
    )


def _placements(bench: Bench, trials: Sequence[Trial]) -> list[Placement]:
    return [*filter(None, [bench.baseline.placement, *(t.result.placement for t in trials)])]


def _has_free_axes(bench: Bench) -> bool:
    shapes = (port.shape for port in bench.model.inputs)
    return any(shape is None or not all(isinstance(a, int) for a in shape) for shape in shapes)
