"""What a champion costs beside the original: file, memory, load time and runtime."""

from __future__ import annotations

from collections.abc import Sequence

from autotune.builder.cache import Candidate
from autotune.evaluate.records import Conditions
from autotune.objective.metrics import Reading, pooled
from autotune.report.schema import Cost, Costs

_MUCH_MORE_MEMORY = 1.5


def costs(conditions: Conditions, champion: Candidate, readings: Sequence[Reading]) -> Costs:
    """Take memory and load times from a confirmation's `readings`, where there are any."""
    model, built, installed = conditions.model, champion.built, conditions.toolchain["onnxruntime"]
    own = [*readings] or [Reading((), conditions.footprint, conditions.footprint)]
    loads = [each for each in own if each.baseline.compile and each.candidate.compile]
    (memory,), load = pooled("memory", own), pooled("compile", loads)[0] if loads else None
    known = conditions.measures("memory") and conditions.baseline.runs
    before = Cost(
        size=model.file.size,
        memory=round(memory.baseline) if known else None,
        load_seconds=load.baseline if known and load else None,
        opset=model.opset,
        oldest_runtime=model.oldest_runtime or installed,
    )
    if champion.fingerprint == conditions.fingerprint and not champion.compiled:
        return Costs(before=before, after=before)
    oldest = (built.oldest_runtime or installed) if built.opset else before.oldest_runtime
    known = conditions.measures("memory") and bool(readings)
    after = Cost(
        size=champion.file.size,
        memory=round(memory.candidate) if known else None,
        load_seconds=load.candidate if known and load else None,
        opset=built.opset or model.opset,
        oldest_runtime=installed if champion.compiled else oldest,
    )
    return Costs(before=before, after=after)


def memory_warning(found: Costs | None) -> str:
    """Say that the champion needs much more memory, if it does."""
    before, after = (found.before.memory, found.after.memory) if found else (None, None)
    if not (before and after and after > _MUCH_MORE_MEMORY * before):
        return ""
    return f"The champion needs {after / before:.1f}x the memory; --limit can hold it to less."
