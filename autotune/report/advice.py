"""What went wrong on the target in plain words, and what to try next."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from autotune.errors import quoted
from autotune.evaluate.divergence import grossly_wrong
from autotune.evaluate.roofline import HotLayer
from autotune.native.settings import NATIVE
from autotune.objective.limits import SEARCH_SHARE
from autotune.objective.objective import MAX_PROCESS_PAIRS, MIN_GAIN
from autotune.report.history import NOT_REACHED
from autotune.report.quality import LOSSY_HELD_OUT
from autotune.report.record import Record
from autotune.report.schema import Agreement, Failure, Report
from autotune.space.potential import worth_trying
from autotune.store.ranking import best_trial
from autotune.store.records import Trial
from autotune.targets.placement import NONE_GIVEN, Placement, percent
from autotune.targets.profile import Profile, profiles
from autotune.targets.readback import Hotspot

_FREEZE = "Give --freeze-shapes: the model has free axes, which most compilers refuse."
_OTHERWISE = "Check the provider's options and version against these log lines."
_UNSUPPORTED = "Export the model without what the provider refuses in these lines."
# New feeds can be this much worse than the search's.
_SPREAD = 1.25
_NAMED = 3
_MANY_LABELS = 0.03
# Shares of the speed that the processor allows, and shares of a run.
_FAR_FROM_LIMIT, _NEAR_LIMIT = 1 / 3, 0.6
_HOT, _MOST = 0.1, 0.4
_NATIVE_OPERATORS = (
    *("Conv", "FusedConv", "ConvTranspose", "MatMul", "FusedMatMul", "Gemm", "FusedGemm"),
    *("Attention", "MultiHeadAttention"),
)


def failures(record: Record) -> tuple[Failure, ...]:
    """Group what did not compile or run by its reason, the baseline first."""
    baseline, found = record.conditions.baseline, []
    if not any(placement.partitions for placement in _placements(record)):
        reason = f"the baseline: {baseline.unfit}"
        found.append(_failure(record, reason, (), baseline.log, baseline.placement))
    alike = defaultdict(list)
    for trial in record.trials:
        result = trial.result
        unplaced = result.placement and not result.placement.partitions
        if unplaced or result.failed_in:
            alike[result.reason].append(trial)
    for reason, own in alike.items():
        numbers, result = tuple(trial.number for trial in own), own[0].result
        found.append(_failure(record, reason, numbers, result.log, result.placement))
    return tuple(found)


def _failure(
    record: Record,
    reason: str,
    trials: tuple[int, ...],
    log: Sequence[str],
    placement: Placement | None,
) -> Failure:
    said = [gap.reason for gap in placement.gap if gap.reason != NONE_GIVEN] if placement else []
    lines = tuple(dict.fromkeys([*said[:3], *log]))
    known = _profile(record).advise([reason, *lines], frozen=record.spec.freeze_shapes)
    if placement and _has_free_axes(record) and not record.spec.freeze_shapes:
        known.insert(0, _FREEZE)
    say = known[0] if known else _UNSUPPORTED if said else _OTHERWISE if lines else ""
    return Failure(reason=reason, trials=trials, advice=say, log=lines)


def advice(report: Report, record: Record) -> Iterator[str]:
    """Suggest what to try next, the likeliest help first."""
    conditions, failed = record.conditions, report.verdict == "failed"
    if conditions.offloads:
        yield from _rounding(report, record)
        if failed:
            said = dict.fromkeys(failure.advice for failure in report.failures)
            yield from filter(None, said)
        tried = _placements(record) if failed else [report.placement]
        if (best := max(tried, key=lambda each: each.offload, default=None)) and best.gap:
            yield from _gap(best, record)
    if _profile(record).context and report.verdict == "tie" and report.placement.partitions:
        yield "To compile it ahead all the same: autotune build MODEL --recipe BUNDLE."
    if not conditions.measures("latency") and not failed:
        yield "For times, run this study on the hardware with --runner."
    if not (record.spec.measure or record.spec.evaluator):
        yield from of_labels(report.quality.agreement)
    yield from _of_search(report, record)
    yield from _of_native(report, record)
    if conditions.made_up_feeds:
        yield "Give real feeds with --inputs, so that quality is checked on your own data."
    elif report.quality.doubts and _too_few_held_out(record) and not failed:
        what = "distinct feeds"
        if record.spec.samples:
            what = "batches, by more --samples or a smaller --batch-size"
        yield f"Give {2 * LOSSY_HELD_OUT} or more {what}, so that enough are held out."
    if (
        not record.spec.lossy
        and record.spec.searches
        and not (failed or record.conditions.model.quantized)
    ):
        yield "If the task tolerates a small error, --quality close adds quantization."


def of_labels(agreement: Sequence[Agreement]) -> Iterator[str]:
    """Scores that share a large offset can change their order within a small relative error."""
    many = (each for each in agreement if each.same < (1 - _MANY_LABELS) * each.total)
    if worst := min(many, key=lambda each: each.same / each.total, default=None):
        yield (
            f"{1 - worst.same / worst.total:.0%} of the labels in '{worst.output}' change, "
            "though its error is within the limit. If they matter, tune again with "
            f"{quoted(['--measure', f'{worst.output}=+top1'])}."
        )


def _of_search(report: Report, record: Record) -> Iterator[str]:
    if report.verdict == "unconfirmed":
        yield "Resume the study with a larger --budget."
    elif report.verdict == "tie" and _cut_short(report):
        yield "The budget cut the confirmation short: `autotune resume` goes on with it."
    elif faster := _faster_unconfirmed(report, record):
        yield (
            f"#{faster.number} passed its checks and had about {faster.gain:.2f}x in the search, "
            "but the budget ended before it was confirmed: `autotune resume` goes on with it."
        )
    elif record.spec.quick:
        yield "--quick left the rest of the search out: `autotune resume` goes on with it."
    elif "budget" in report.stop_reasons and (left := _left_to_try(report, record)):
        names = ", ".join(left[:_NAMED]) + " and others" * (len(left) > _NAMED)
        yield f"The budget left {names} untried: `autotune resume` goes on from there."
    if report.verdict == "tie":
        yield from _of_layers(report.hotspots.layers)


def _of_native(report: Report, record: Record) -> Iterator[str]:
    spec = record.spec
    timed = spec.searches and "latency" in spec.aims and not record.conditions.offloads
    share = product_share(report.hotspots.before)
    in_float = not (record.conditions.model.quantized or record.conditions.model.float16)
    if timed and in_float and NATIVE not in spec.allow and share >= _MOST:
        yield (
            f"{share:.0%} of the original's run is in products, convolutions and attention, where "
            "compiled kernels usually gain 1.3 to 2.5 times: give --allow native, which needs the "
            "extra `native`."
        )


def product_share(operators: Iterable[Hotspot]) -> float:
    """Give the share of a run that is in products, convolutions and attention."""
    return sum(spot.share for spot in operators if spot.name in _NATIVE_OPERATORS)


def _cut_short(report: Report) -> bool:
    found = report.confirmation
    return bool(
        found and found.gain.estimate > MIN_GAIN and found.process_pairs < MAX_PROCESS_PAIRS
    )


def _faster_unconfirmed(report: Report, record: Record) -> Trial | None:
    waiting = {each.trial for each in record.finalists if each.vetting}
    waiting -= {each.trial for each in record.finalists if each.confirmed or each.breach}
    best = best_trial((trial for trial in record.trials if trial.number in waiting), pruned=True)
    return best if best and best.gain > MIN_GAIN * (report.objective.estimate or 1) else None


def _left_to_try(report: Report, record: Record) -> list[str]:
    """Name the untried knobs that touch enough of the run to win, the likeliest first."""
    untried = {each.knob for each in report.untried if each.reason == NOT_REACHED}
    return [name for name in worth_trying(record.space) if name in untried] if record.space else []


def _of_layers(layers: Sequence[HotLayer]) -> Iterator[str]:
    for layer in layers:
        far = layer.of_limit is not None and layer.of_limit < _FAR_FROM_LIMIT
        if far and not layer.kernels and layer.share >= _HOT:
            yield (
                f"{layer.name} takes {layer.share:.0%} of the run, far below this processor's "
                "limit, and has no kernel: export it in other operators, or add one as a plugin."
            )
    near = sum(layer.share for layer in layers if (layer.of_limit or 0) >= _NEAR_LIMIT)
    if near >= _MOST:
        yield (
            f"At least {near:.0%} of the run is in layers near this processor's limit in float, so "
            "only less work helps much: lower precision, smaller inputs or a smaller model."
        )


def _too_few_held_out(record: Record) -> bool:
    rounds = record.finalist and record.finalist.recipe.lossy
    needed = LOSSY_HELD_OUT if rounds or record.conditions.offloads else 1
    return record.conditions.held_out_feeds < needed


def _rounding(report: Report, record: Record) -> Iterator[str]:
    """Name the limit that the closest model on the target would pass."""
    baseline = record.conditions.baseline
    seen = [(t.result.errors, t.result.placement) for t in record.trials]
    errors = [
        errors.error
        for errors, placement in (*seen, (baseline.errors, baseline.placement))
        if errors and placement and not grossly_wrong(errors)
        # One that is right only because less of it is on the target shows nothing.
        if placement.offload > report.placement.offload or report.verdict == "failed"
        if placement.partitions
    ]
    if errors and min(errors) > SEARCH_SHARE * record.conditions.limits.error:
        needed = min(errors) / SEARCH_SHARE * _SPREAD
        unit = 10 ** math.floor(math.log10(needed))
        yield (
            f"On {record.placement.target} the rounding is more than the limit of "
            f"{record.conditions.limits.error:.3g} allows: "
            f"the closest model had an error of {min(errors):.2g}. "
            f"--quality {math.ceil(needed / unit) * unit:.1g} would pass."
        )


def _gap(placement: Placement, record: Record) -> Iterator[str]:
    if _has_free_axes(record) and not record.spec.freeze_shapes:
        yield "--freeze-shapes may move more onto the target."
    top = placement.gap[0]
    yield (
        f"The largest gap is {top.op_type}, with {percent(top.share)} of the arithmetic (reason: "
        f"{top.reason}). If no knob closes it, export the model without that operator."
    )


def _placements(record: Record) -> list[Placement]:
    return [
        *filter(
            None,
            [record.conditions.baseline.placement, *(t.result.placement for t in record.trials)],
        )
    ]


def _has_free_axes(record: Record) -> bool:
    shapes = (port.shape for port in record.conditions.model.inputs)
    return any(shape is None or not all(isinstance(a, int) for a in shape) for shape in shapes)


def _profile(record: Record) -> Profile:
    return profiles()[record.placement.target]
