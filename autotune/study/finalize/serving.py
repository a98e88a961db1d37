"""What a champion is worth where only its file can be replaced, and its folder for the hub."""

from __future__ import annotations

import itertools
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
from autotune.space.recipe import FREEZE
from autotune.targets.readback import plain_error


def serving(
    evaluator: TargetEvaluator, champion: Candidate, check: FinalCheck | None, last: Report | None
) -> Serving:
    """Time the champion's file in the baseline's session, unless that is how it was confirmed."""
    original = evaluator.builds.original()
    if FREEZE in champion.built.changes:
        return Serving(unfit="it takes only the sizes that were frozen")
    if champion.compiled:
        return Serving(unfit="it is compiled for its target")
    if champion.plan == original.plan and not champion.file.library:
        return Serving(drop_in=True)
    if champion.file.sha256 == original.file.sha256:
        return Serving(file_alone=NO_CHANGE)
    known = last.serving if last and last.champion_sha256 == champion.file.sha256 else None
    if known and known.file_alone:
        return Serving(file_alone=known.file_alone)
    if not evaluator.conditions.baseline.runs:
        return Serving(unfit="it needs its own session, as the original does not run in yours")
    built = replace(champion.built, file=replace(champion.file, library=None))
    alone = replace(champion, built=built, plan=original.plan)
    try:
        if reason := evaluator.check(alone).reason:
            return Serving(unfit=f"it needs its own session. In yours: {reason}")
        readings = [*itertools.islice(evaluator.confirm(alone, check), MIN_PROCESS_PAIRS)]
    except ChildError as error:
        return Serving(unfit=f"it needs its own session. In yours: {plain_error(str(error))}")
    except OutOfTime:
        return Serving()
    latency = Objective.named("latency", evaluator.spec.criterion)
    return Serving(file_alone=latency.confirmed(readings))


def hub_folder(evaluator: TargetEvaluator, champion: Candidate) -> Path | None:
    """Find the config and tokenizer of a champion that is worth writing back beside them."""
    spec, original = evaluator.spec, evaluator.builds.model.file
    if champion.file.sha256 == original.sha256 and not spec.samples:
        return None
    source = spec.hub_folder or layout.folder_of(spec.model)
    return source if source and source.is_dir() else None
