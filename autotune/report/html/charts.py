"""The charts of report.html. Each is None where the report has nothing to draw."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.objective.objective import MIN_GAIN, Objective
from autotune.report.html.geometry import Axis, Chart, Line, Mark, Tick
from autotune.report.schema import Report, TrialRow
from autotune.report.wording import (
    OFFLOAD,
    baseline_name,
    duration,
    has_own_champion,
    is_real,
    small,
    times,
)
from autotune.targets.placement import percent

# Of an axis, the part set aside for trials with no value on it.
_LANE = 14
# More pairs than this cannot be told apart, and only make the file larger.
_MOST_PAIRS = 300
# Values further apart than this factor go on a log axis.
_WIDE = 30


@dataclass(frozen=True)
class Measure:
    """What trials are plotted by: a gain, or the share on the target where a gain says nothing."""

    objective: str
    title: str
    baseline: float | None

    @classmethod
    def of(cls, report: Report, index: int = 0) -> Measure:
        """Choose for one of the report's objectives."""
        objective = Objective.named(report.objectives[index].name)
        if objective.name != OFFLOAD and is_real(report, objective.metric):
            return cls(objective.name, f"times {objective.better}", 1)
        placed = report.baseline_placement
        title = f"arithmetic on {report.placement.target}"
        return cls(OFFLOAD, title, placed.offload if placed else None)

    def value(self, row: TrialRow) -> float | None:
        """Read a trial's value."""
        return row.offload if self.objective == OFFLOAD else row.gains.get(self.objective)

    def write(self, value: float) -> str:
        """Write a trial's value."""
        return percent(value) if self.objective == OFFLOAD else times(value)

    def axis(self, rows: Sequence[TrialRow]) -> tuple[Axis, list[Tick]]:
        """Span the trials, with a lane for any that have no value."""
        values = [value for row in rows if (value := self.value(row)) is not None]
        missing = "unknown" if self.objective == OFFLOAD else "no figure"
        lane = [Tick(0, missing)] if len(values) < len(rows) else []
        start = _LANE if lane else 0
        if self.objective == OFFLOAD:
            axis = Axis.linear([0, 1], start=start)
            return axis, lane + axis.ticks(lambda share: f"{share:.0%}")
        values.append(1)
        if min(values) > 0 and max(values) > _WIDE * min(values):
            axis = Axis.decades(values, start=start)
        else:
            axis = Axis.linear(values, start=start, finest=0.01)
        return axis, lane + axis.ticks(_short_times)

    def at(self, axis: Axis, row: TrialRow) -> float:
        """Place a trial."""
        value = self.value(row)
        return 0 if value is None else axis.at(value)


def interval(report: Report) -> Chart | None:
    """Draw the confirmed gain against the bar that it had to clear."""
    confirmed = report.confirmation
    if not confirmed or report.objective.name == OFFLOAD or report.objective.estimate is None:
        return None
    gain = confirmed.gain
    axis = Axis.linear([gain.low, gain.high, *confirmed.gains, 1, MIN_GAIN], finest=0.01)
    bar, same = axis.at(MIN_GAIN), axis.at(1)
    lines = [
        Line(same, 0, same, 100, "baseline", "baseline"),
        Line(bar, 0, bar, 100, "limit"),
        Line(axis.at(gain.low), 50, axis.at(gain.high), 50, "range"),
    ]
    marks = [Mark(axis.at(each), 50, "process", times(each)) for each in confirmed.gains]
    marks.append(Mark(axis.at(gain.estimate), 50, "estimate", str(gain)))
    legend = {
        "estimate": "estimate",
        "range": "95% interval",
        "process": "one pair of processes",
        "limit": f"a win must clear {times(MIN_GAIN)}",
    }
    return Chart("", "", axis.ticks(_short_times), (), marks, lines, legend)


def paired_times(report: Report) -> Chart | None:
    """Draw both sides of each pair of blocks, in the order in which they ran."""
    processes = [own for own in report.confirmation.pairs if own] if report.confirmation else []
    if not processes or report.placement.emulator:
        return None
    step = math.ceil(sum(map(len, processes)) / _MOST_PAIRS)
    processes = [own[::step] for own in processes]
    seconds = [each for own in processes for pair in own for each in pair]
    wide = min(seconds) > 0 and max(seconds) > _WIDE * min(seconds)
    axis = Axis.decades(seconds) if wide else Axis.linear([0, *seconds])
    width = 100 / len(processes)
    marks, lines = [], []
    for index, own in enumerate(processes):
        for place, (before, after) in enumerate(own):
            x = round(width * (index + 0.1 + 0.8 * (place + 0.5) / len(own)), 2)
            lines.append(Line(x, axis.at(before), x, axis.at(after), "pair"))
            marks.append(Mark(x, axis.at(before), "before", duration(before)))
            marks.append(Mark(x, axis.at(after), "measured", duration(after)))
    ticks = [Tick(round(width * (i + 0.5), 2), str(i + 1)) for i in range(len(processes))]
    candidate = "champion" if has_own_champion(report) else "best candidate"
    legend = {"before": baseline_name(report), "measured": candidate}
    title = "time of one run"
    return Chart("pair of processes", title, ticks, axis.ticks(duration), marks, lines, legend)


def progress(report: Report) -> Chart | None:
    """Draw every trial in order, and the best so far."""
    rows, measure = report.history, Measure.of(report)
    if len(rows) < 2:
        return None
    across = Axis.linear([0, rows[-1].trial], finest=1)
    up, ticks = measure.axis(rows)
    marks = [_mark(report, measure, row, across.at(row.trial), measure.at(up, row)) for row in rows]
    right = [(across.at(r.trial), measure.at(up, r)) for r in rows if r.status == "measured"]
    lines = [*_baseline(report, measure, up), *_steps(right, across.at(rows[-1].trial))]
    legend = _legend(marks) | ({"best": "best so far"} if right else {})
    numbers = across.ticks(lambda number: f"{number:.0f}")
    return Chart("trial", measure.title, numbers, ticks, _layered(marks), lines, legend)


def against_error(report: Report) -> Chart | None:
    """Draw what each trial gained against the error that it made."""
    measure, limit = Measure.of(report), report.quality.limit
    rows = [row for row in report.history if row.error is not None]
    if len(rows) < 2:
        return None
    # Garbage can be off by any amount, and would squeeze the errors that matter into a corner.
    cap = 10 * max(1, limit)
    capped = [min(row.error or 0, cap) for row in rows]
    errors = [error for error in (*capped, limit) if error] or [1.0]
    lane = [] if limit and all(capped) else [Tick(0, "0")]
    # The margin keeps a limit that is a power of ten off the chart's edge.
    across = Axis.decades([*errors, limit * 1.5 or errors[0]], start=_LANE if lane else 0)
    up, ticks = measure.axis(rows)
    marks = [
        _mark(report, measure, row, across.at(error) if error else 0, measure.at(up, row))
        for row, error in zip(rows, capped, strict=True)
    ]
    bar = across.at(limit) if limit else 0
    lines = [*_baseline(report, measure, up), Line(bar, 0, bar, 100, "limit")]
    legend = _legend(marks) | {"limit": f"the limit, {small(limit)}"}
    powers = lane + across.ticks(lambda error: f"1e{round(math.log10(error))}")
    title = f"worst error on the search feeds (log{f', capped at {cap:g}' * (cap in capped)})"
    return Chart(title, measure.title, powers, ticks, _layered(marks), lines, legend)


def front(report: Report) -> Chart | None:
    """Draw the first two objectives against each other."""
    rows = [row for row in report.history if row.gains]
    if len(report.objectives) < 2 or len(rows) < 2:
        return None
    first, second = Measure.of(report), Measure.of(report, 1)
    if first == second:
        return None
    (across, x_ticks), (up, y_ticks) = second.axis(rows), first.axis(rows)
    best = {point.trial for point in report.front}
    marks = [
        Mark(
            second.at(across, row),
            first.at(up, row),
            "measured" if row.trial in best else "before",
            f"#{row.trial}",
        )
        for row in sorted(rows, key=lambda row: row.trial in best)
    ]
    legend = {"measured": "on the front", "before": "other trials"}
    return Chart(second.title, first.title, x_ticks, y_ticks, marks, (), legend)


CHARTS = (interval, paired_times, progress, against_error, front)


def _short_times(gain: float) -> str:
    return f"{gain:.4g}x"


def _mark(report: Report, measure: Measure, row: TrialRow, x: float, y: float) -> Mark:
    kind = "measured" if row.status == "measured" else "rejected"
    if report.confirmation and row.trial == report.confirmation.trial:
        kind = "finalist"
    value = measure.value(row)
    facts = [row.status, *([] if value is None else [measure.write(value)])]
    facts += [] if row.error is None else [f"error {small(row.error)}"]
    return Mark(x, y, kind, f"#{row.trial}: {', '.join(facts)}")


def _layered(marks: Sequence[Mark]) -> list[Mark]:
    return sorted(marks, key=lambda mark: mark.kind == "finalist")


def _legend(marks: Sequence[Mark]) -> dict[str, str]:
    names = {"measured": "right and measured", "rejected": "not accepted", "finalist": "finalist"}
    drawn = {mark.kind for mark in marks}
    return {kind: name for kind, name in names.items() if kind in drawn}


def _baseline(report: Report, measure: Measure, up: Axis) -> Iterator[Line]:
    if measure.baseline is not None:
        y = up.at(measure.baseline)
        yield Line(0, y, 100, y, "baseline", baseline_name(report))


def _steps(points: Sequence[tuple[float, float]], end: float) -> Iterator[Line]:
    if not points:
        return
    since, best = points[0]
    for x, y in points:
        if y > best:
            yield from (Line(since, best, x, best, "best"), Line(x, best, x, y, "best"))
            since, best = x, y
    yield Line(since, best, end, best, "best")
