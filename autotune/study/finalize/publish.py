"""From a decision to a bundle: staged, replayed from its own files, and then put in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from autotune.builder.cache import Candidate
from autotune.builder.child.peak_rates import measure_peak_rates
from autotune.bundle import write
from autotune.bundle.contents import LOCK, json_bytes
from autotune.bundle.privacy import private_settings, scrubbed
from autotune.bundle.rebuild import fresh_builder, replay_staged
from autotune.configs.exchange import write_config
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.evaluate.roofline import HotLayer, hot_layers
from autotune.evaluate.timing import PROFILED_RUNS
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.measure.replies import NodeRun
from autotune.model.facts import file_hash
from autotune.native.layer import operator_name
from autotune.report.assemble import assemble
from autotune.report.record import Outcome, Record
from autotune.report.schema import ConfigFile, Hotspots, Report
from autotune.space.space import Space
from autotune.study.search.initial_recipes import wants_time
from autotune.targets.readback import Hotspot, hotspots

_HOTSPOTS = 8


def profile(
    evaluator: TargetEvaluator, champion: Candidate | None, space: Space | None, last: Report | None
) -> Hotspots:
    """Profile both sides or, with no time for that, take the `last` report's if it still holds.

    Where a search of the `space` kept the original, its layers are held against their limits.
    """
    if champion is None:
        return Hotspots()
    timing, default = evaluator.timing, evaluator.builds.original()
    processes = evaluator.builds.processes
    with suppress(OutOfTime, ChildError):
        events = timing.profile(default) if evaluator.conditions.baseline.runs else []
        before = _operators(events)
        if champion != default:
            shown = champion if champion.compiled else evaluator.build(champion.recipe)
            return Hotspots(before=before, after=_operators(timing.profile(shown)))
        layers: tuple[HotLayer, ...] = ()
        if space and events and processes.target.local and wants_time(evaluator.spec.aims):
            rates = processes.run(measure_peak_rates, evaluator.spec.threads)
            layers = hot_layers(events, rates, space.sites)
        return Hotspots(before=before, after=before, layers=layers)
    return last.hotspots if last and last.champion_sha256 == champion.file.sha256 else Hotspots()


def _operators(events: Sequence[NodeRun]) -> tuple[Hotspot, ...]:
    events = [replace(event, op_type=operator_name(event.op_type)) for event in events]
    return tuple(hotspots(events, by_operator=True, runs=PROFILED_RUNS)[:_HOTSPOTS])


def publication_notices(champion: Candidate | None, folder: Path) -> Iterator[str]:
    """Say what the user might not expect of the bundle in a folder."""
    if problems := write.alterations(folder):
        yield f"The earlier bundle is kept beside the new one: {problems[0]}."
    if champion and (keys := private_settings(champion.plan.data())):
        yield f"The bundle keeps {', '.join(keys)} as you gave it, paths too."


def publish(
    evaluator: TargetEvaluator, record: Record, folder: Path, replayed: Callable[[str], None]
) -> tuple[Outcome, Report]:
    """Write a bundle into a folder. `replayed` gets the lock's hash before it is put in place."""
    outcome, champion = record.outcome, record.outcome.champion
    rebuilds = champion and champion.recipe.changes_graph
    with (
        fresh_builder(evaluator.builds) if rebuilds else nullcontext() as builder,
        write.staging(folder) as staged,
    ):
        if config := champion and write_config(record.spec, champion.recipe, champion.plan):
            (staged / config.name).write_bytes(json_bytes(config.document))
            file = ConfigFile(name=config.name, unexpressed=config.unexpressed)
            outcome = replace(outcome, config=file)
        try:
            if champion:
                write.write_champion(staged, champion, record.final_check, evaluator)
                replay_staged(evaluator, staged, builder)
        finally:
            date = datetime.now(UTC).isoformat(timespec="seconds")
            seconds = round(evaluator.builds.processes.clock.spent, 1)
            outcome = replace(outcome, date=date, seconds=seconds)
            report = _without_paths(assemble(replace(record, outcome=outcome)), evaluator, folder)
            write.write_reports(staged, report)
        if champion:
            replayed(file_hash(staged / LOCK))
    return outcome, report


def _without_paths(report: Report, evaluator: TargetEvaluator, folder: Path) -> Report:
    spec, builds = evaluator.spec, evaluator.builds
    places = [folder, builds.processes.scratch.parent, spec.model.parent, Path.cwd()]
    places += [path.parent for path in (spec.inputs, spec.dataset) if path]
    private = "inputs" in spec.leave_out and not builds.feeds.made_up
    names = [feed.name for feed in builds.feeds.weights if private]
    return Report.model_validate(scrubbed(report.model_dump(mode="json"), places, names))
