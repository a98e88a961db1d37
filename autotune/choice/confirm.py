"""Timing each target's champion against the one baseline, in fresh processes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from autotune.builder.cache import Candidate
from autotune.builder.processes import open_processes
from autotune.bundle.contents import BUNDLE
from autotune.bundle.manifest import check_manifest
from autotune.bundle.rebuild import as_shipped, rebuild
from autotune.errors import InputError
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.evaluate.setup import make_evaluator
from autotune.measure.child import ChildError
from autotune.measure.clock import Clock, OutOfTime
from autotune.objective.objective import MIN_PROCESS_PAIRS, objectives_of
from autotune.report.choice import Standing
from autotune.spec import Spec
from autotune.study.prepare.baseline import read_inputs
from autotune.study.progress import Progress
from autotune.targets.readback import plain_error
from autotune.targets.target import Target

_MAX_PAIRS = 8
_TAIL = 0.025
# What a reading may take beyond its estimate, which knows only the baseline's load.
_MARGIN = 2


def against_baseline(
    baseline: Spec, others: Mapping[str, Spec], folder: Path, clock: Clock, progress: Progress
) -> Iterator[tuple[str, Standing]]:
    """Yield how the champion of each of the `others` stands, for as long as there is time.

    Each was found right in its own study, against the same reference.
    """
    with (
        suppress(OutOfTime),
        clock.within(clock.left),
        open_processes(Target.of(baseline), clock) as processes,
    ):
        progress.stage(f"Running the baseline on {baseline.ep}", clock.left)
        builds = read_inputs(processes, baseline, None)[0]
        with processes.host_worker() as host:
            evaluator = make_evaluator(builds, baseline, host, searches=False)
        clock.timeout = math.inf  # Another provider may compile for much longer than this one.
        for index, (name, spec) in enumerate(others.items()):
            progress.stage(f"Confirming the champion of {name} against it", clock.left)
            try:
                champion = _champion(evaluator, spec, folder / name / BUNDLE)
                seconds = clock.left / (len(others) - index)
                yield name, _timed(evaluator, champion, seconds, _TAIL / len(others))
            except ChildError as error:
                yield name, Standing(reason=f"it did not run again: {plain_error(str(error))}")


def _champion(evaluator: TargetEvaluator, spec: Spec, bundle: Path) -> Candidate:
    if problems := check_manifest(bundle):
        raise InputError(f"In the bundle {bundle}, {problems[0]}. Resume its study, or restore it.")
    shipped = as_shipped(rebuild(evaluator.builds, bundle), bundle)
    return replace(shipped, plan=replace(shipped.plan, provider_library=str(spec.ep_library or "")))


def _timed(
    evaluator: TargetEvaluator, champion: Candidate, seconds: float, tail: float
) -> Standing:
    """The pairs are counted beforehand, and the chance of error is shared among the targets."""
    affordable = int(seconds / (_MARGIN * evaluator.durations(None).reading))
    count = max(MIN_PROCESS_PAIRS, min(_MAX_PAIRS, affordable))
    readings = [*islice(evaluator.confirm(champion, None), count)]
    objective = objectives_of(evaluator.spec)[0]
    return Standing(gain=objective.interval(readings, tail), process_pairs=count)
