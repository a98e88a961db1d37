"""What a champion costs beside the original: file, memory, load time and runtime."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from autotune.builder.processes import Candidate
from autotune.evaluate.evaluator import Bench
from autotune.objective.metrics import Footprint, Reading
from autotune.report.schema import Cost, Costs


def costs(bench: Bench, champion: Candidate, readings: Sequence[Reading]) -> Costs:
    """Take memory and load times from a confirmation's `readings`, where there are any."""
    model, built, installed = bench.model, champion.built, bench.processes.runtime.version
    measured = not bench.processes.target.emulated
    earlier = [reading.baseline for reading in readings] or [bench.footprint]
    before = _cost(
        model.file.size,
        earlier * (measured and bench.baseline.runs),
        model.opset,
        model.oldest_runtime or installed,
    )
    if champion is bench.default:
        return Costs(before=before, after=before)
    oldest = (built.oldest_runtime or installed) if built.opset else before.oldest_runtime
    after = _cost(
        champion.file.size,
        [reading.candidate for reading in readings] * measured,
        built.opset or model.opset,
        installed if champion.compiled else oldest,
    )
    return Costs(before=before, after=after)


def _cost(size: int, footprints: Sequence[Footprint], opset: int, runtime: str) -> Cost:
    return Cost(
        size=size,
        memory=round(fmean(each.memory for each in footprints)) if footprints else None,
        load_seconds=fmean(each.compile for each in footprints) if footprints else None,
        opset=opset,
        oldest_runtime=runtime,
    )
