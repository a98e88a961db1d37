"""A report and a status, as a person reads them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from autotune.cli.output import print_table
from autotune.cli.placement import placement_rows
from autotune.commands.status import Status
from autotune.errors import quoted, resume_command
from autotune.objective.metrics import Amounts
from autotune.objective.resource_limits import show_amount
from autotune.report import wording
from autotune.report.schema import Change, Quality, Report
from autotune.report.wording import HOLDS, STOPS
from autotune.space.recipe import Recipe
from autotune.study.progress import duration_text

_FAILURES = 3


def print_report(report: Report, folder: Path) -> None:
    """Print the verdict, then what it rests on."""
    print(f"\n{report.verdict.upper()}: {report.summary}\n")
    print_table("", _rows(report, folder))


def state_text(status: Status) -> str:
    """Say whether a study is running, and at which stage."""
    left = duration_text(status.seconds_left or 0)
    return f"{status.state}: {status.stage}, {left} left" if status.stage else status.state


def print_status(status: Status, folder: Path) -> None:
    """Print where a study stands."""
    rows = [
        ("State", state_text(status)),
        ("Model", str(status.model)),
        ("Trials", _counts(status.trials)),
    ]
    if status.workers:
        rows.append(("Workers", f"{status.workers} joined"))
    if leader := status.leader:
        figure = f"about {leader.search_gain:.2f}x in the search"
        rows.append(("Best trial", f"#{leader.trial}, {figure}: {Recipe(leader.knobs)}"))
    rows.append(
        ("Gates", f"the {status.gate} gate is not passed yet" if status.gate else "all passed")
    )
    rows += [("Missing", f"{path}; `resume` takes its new place") for path in status.missing]
    if status.changed:
        what = " and ".join(status.changed)
        rows.append(("Outdated", f"the {what} changed, so no trial or result so far counts"))
    if status.state == "interrupted" or (status.gate and status.state != "running"):
        rows.append(("Go on", resume_command(folder)))
    print_table("", rows)
    if status.report:
        if status.state != "finished" or status.changed:
            print("\nThe bundle holds an earlier result:")
        print_report(status.report, folder)


def _rows(report: Report, folder: Path) -> Iterator[tuple[str, str]]:
    if wording.has_own_champion(report):
        yield from _amounts(report)
        yield from quality_rows(report.quality)
    costs = (f"{tile.label.lower()} {tile.figure}" for tile in wording.costs(report))
    if text := ", ".join(costs).replace("→", "->"):
        yield "Costs", text
    yield from (("Warning", warning) for warning in report.warnings)
    for index, change in enumerate(report.changes):
        yield "" if index else "Changes", _change(change)
    if report.precision and report.precision.quantized_nodes:
        done, left = report.precision.quantized_nodes, len(report.precision.float_nodes)
        where = "; report.json says why" if left else ""
        yield "Precision", f"{done} of {done + left} nodes quantized, {left} in float{where}"
    for index, layer in enumerate(report.hotspots.layers):
        yield "" if index else "Time goes to", wording.hot_layer(layer)
    yield from _target(report)
    for out in report.disqualified:
        yield "Dropped", f"#{out.trial}: {out.reason}"
    if stops := " and ".join(STOPS[reason] for reason in report.stop_reasons):
        yield "Search", f"{_counts(report.trials)}; stopped because {stops}"
        yield from _front(report, folder)
    bundle = folder / "bundle"
    yield from _serving(report, folder)
    if report.date:
        yield "Made", f"{report.date[:10]} by {report.command}"
    yield "Report", str(bundle / "report.html")
    if holds := " and ".join(HOLDS[part] for part in report.holds):
        same = " (it is the champion)" * (report.champion_sha256 == report.model_sha256)
        holds = holds.replace(HOLDS["model"], HOLDS["model"] + same)
        yield "Sharing", f"the bundle holds {holds}; see --leave-out"
    yield from _next_steps(report, folder)


def _serving(report: Report, folder: Path) -> Iterator[tuple[str, str]]:
    if report.changes:
        yield "Use it", f"{folder / 'bundle' / 'load.py'}: load() returns the tuned session"
    if alone := wording.replacing_the_file(report):
        yield "File alone", alone
    if report.serving and report.serving.folder:
        yield "Model folder", f"{folder / report.serving.folder}, with its config and preprocessor"
        if report.changes:
            yield "Run it", f"{quoted(['autotune', 'run', str(folder)])} -- COMMAND"


def _next_steps(report: Report, folder: Path) -> Iterator[tuple[str, str]]:
    yield from (("Try", advice) for advice in report.advice)
    if report.verdict == "unconfirmed":
        yield "Go on", f"{resume_command(folder)} --budget {max(2, round(report.seconds / 20))}m"


def _target(report: Report) -> Iterator[tuple[str, str]]:
    if report.verdict != "failed":
        yield from placement_rows(report.placement)
    if report.context:
        yield "Compiled", f"champion.onnx is an EPContext model, with its context {report.context}"
    if report.divergence:
        yield "Found", report.divergence.text
    for failure in report.failures[:_FAILURES] if report.verdict == "failed" else ():
        trials = f" ({len(failure.trials)} trials)" if len(failure.trials) > 1 else ""
        yield "Failure", failure.reason + trials
        yield from (("", f"log: {line}") for line in failure.log[:_FAILURES])
    if report.config:
        lacks = report.config.unexpressed
        yield "Config", report.config.name + (f" cannot express: {'; '.join(lacks)}" * bool(lacks))


def _amounts(report: Report) -> Iterator[tuple[str, str]]:
    for metric, shapes in report.confirmation.amounts.items() if report.confirmation else ():
        if metric != "offload" and not (metric == "compile" and report.baseline_fault):
            yield from amount_rows(metric, shapes, report.criterion)
        placed = report.baseline_placement and report.baseline_placement.partitions
        if shapes and metric in ("latency", "tail", "throughput") and not placed:
            yield (
                "",
                "the first figure is a plain CPU session's, for want of a baseline on the target",
            )
        if shapes and not wording.is_total(shapes, report.criterion):
            yield "", f"the feeds are combined by {report.criterion}"


def amount_rows(
    metric: str, strata: Sequence[Amounts], criterion: str = "sum"
) -> Iterator[tuple[str, str]]:
    """Show a metric over all feeds and on each stratum, losses included."""
    for index, (where, each) in enumerate(wording.labelled(strata, criterion)):
        before, after = (show_amount(metric, x) for x in (each.baseline, each.candidate))
        text = f"{before} -> {after} ({each.baseline / each.candidate:.2f}x) {where}"
        yield "" if index else metric.capitalize(), text.rstrip()


def _front(report: Report, folder: Path) -> Iterator[tuple[str, str]]:
    for index, point in enumerate(report.front):
        gains = ", ".join(f"{name} ~{gain:.2f}x" for name, gain in point.gains.items())
        yield "" if index else "Front", f"#{point.trial}: {gains}"
    if report.front:
        command = quoted(["autotune", "export", str(folder), "--trial", "N", "--out", "DIR"])
        yield "", f"for another point: {command}"


def quality_rows(quality: Quality) -> Iterator[tuple[str, str]]:
    """Show how right a model is, on what that rests, and on what it does not."""
    text: str = quality.status
    if quality.error is not None:
        text += f": worst error {quality.error:.1e} (limit {quality.limit:.3g})"
    own = [f"{each.measure} {each.loss:.2g} (limit {each.limit:.2g})" for each in quality.losses]
    if score := quality.score:
        own.append(f"score {score.baseline:.4g} -> {score.champion:.4g}")
    yield "Quality", "; ".join([text, *wording.agreement(quality), *own, *quality.doubts])
    yield "Checked on", ", ".join(wording.checks(quality))
    yield from (("Caveat", assumption) for assumption in quality.assumptions)
    if quality.unchecked:
        yield "Not checked", "; ".join(quality.unchecked)


def _change(change: Change) -> str:
    facts = [wording.count(change.sites, "site")] if change.sites else []
    facts += [f"worth about {change.worth:.2f}x"] if change.worth else []
    return str(Recipe({change.knob: change.value})) + (f" ({', '.join(facts)})" if facts else "")


def _counts(trials: Mapping[str, int]) -> str:
    total = sum(trials.values())
    parts = ", ".join(f"{count} {status}" for status, count in trials.items())
    return f"{wording.count(total, 'trial')} ({parts})" if trials else "no trials"
