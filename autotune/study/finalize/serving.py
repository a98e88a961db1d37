"""What a champion is worth where only its file can be replaced, and its folder for the hub."""

from __future__ import annotations

import itertools
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.builder.cache import Candidate
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.evaluate.records import FinalCheck
from autotune.hub import layout
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.measure.stats import NO_CHANGE
from autotune.objective.objective import MIN_PROCESS_PAIRS, Objective
from autotune.report.schema import Report, Serving


def serving(
    evaluator: TargetEvaluator, champion: Candidate, check: FinalCheck | None, last: Report | None
) -> Serving:
    """Time the champion's file in the baseline's session, unless that is how it was confirmed."""
    original = evaluator.builds.original()
    if champion.plan == original.plan and not champion.file.library:
        return Serving(drop_in=True)
    if champion.file.sha256 == original.file.sha256:
        return Serving(file_alone=NO_CHANGE)
    known = last.serving if last and last.champion_sha256 == champion.file.sha256 else None
    if known and known.file_alone:
        return Serving(file_alone=known.file_alone)
    if champion.compiled or not evaluator.conditions.baseline.runs:
        return Serving()
    built = replace(champion.built, file=replace(champion.file, library=None))
    alone = replace(champion, built=built, plan=original.plan)
    with suppress(OutOfTime, ChildError):
        if reason := evaluator.check(alone).reason:
            return Serving(file_alone_fault=reason)
        readings = [*itertools.islice(evaluator.confirm(alone, check), MIN_PROCESS_PAIRS)]
        latency = Objective.named("latency", evaluator.spec.criterion)
        return Serving(file_alone=latency.confirmed(readings))
    return Serving()


def hub_folder(evaluator: TargetEvaluator, champion: Candidate) -> Path | None:
    """Find the config and tokenizer of a champion that is worth writing back beside them."""
    spec, original = evaluator.spec, evaluator.builds.model.file
    if champion.compiled or (champion.file.sha256 == original.sha256 and not spec.samples):
        return None
    source = spec.hub_folder or layout.folder_of(spec.model)
    return source if source and source.is_dir() else None
