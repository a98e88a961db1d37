"""Running the reference and the baseline, from which an evaluator and its conditions follow."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from autotune.builder.cache import BuildCache, Candidate
from autotune.errors import InputError
from autotune.evaluate.amplification import find_amplification
from autotune.evaluate.check import Checker, CheckTimes, compare
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.evaluate.loaded import Loader
from autotune.evaluate.placement import Placer, placer_for
from autotune.evaluate.placement_rules import PlacementRules, refusal_log
from autotune.evaluate.racing import RacingTiming
from autotune.evaluate.records import Baseline, Conditions
from autotune.evaluate.reference import Reference
from autotune.evaluate.scorer import Scorer
from autotune.evaluate.timing import PairedTiming, Timing
from autotune.measure.child import ChildError
from autotune.measure.client import WorkerClient
from autotune.model.state import find_state, named_state
from autotune.objective.errors import Errors
from autotune.objective.limits import Limits
from autotune.objective.metrics import BY_TOTAL, HOLD_WHEN_EMULATED
from autotune.objective.objective import objectives_of
from autotune.objective.resource_limits import over_resource_limit, read_resource_limits
from autotune.objective.rules import Rules
from autotune.objective.task import DROP, Task
from autotune.spec import Spec
from autotune.targets.placement import Placement
from autotune.targets.readback import error_lines, plain_error

# A step may take this many times what the baseline took, plus the target's least, or it has hung.
_TIMEOUT_FACTOR = 20


def make_evaluator(
    builds: BuildCache,
    spec: Spec,
    host: WorkerClient,
    *,
    searches: bool,
    compiled: Path | None = None,
) -> TargetEvaluator:
    """Measure what candidates are held against. The `host` worker runs the reference.

    Only an evaluator that `searches` keeps a margin below the limits. Compiled finalists are kept
    in the folder `compiled`.
    """
    processes, model, feeds = builds.processes, builds.model, builds.feeds
    target, objectives, default = processes.target, objectives_of(spec), builds.original()
    resource_limits, named = read_resource_limits(spec.limit), named_state(spec.state, model)
    for limit in resource_limits:
        if target.emulated and limit.metric not in HOLD_WHEN_EMULATED:
            raise InputError(f"A limit on {limit.metric} means nothing on {target.emulator}.")
    placer = placer_for(processes, model.file, feeds.typical)
    placement_rules = PlacementRules(target, spec, placer)
    reference = Reference(processes, host, model, feeds)
    rules = Rules.of(spec, model, reference.random)
    state = find_state(model, feeds, reference.outputs, named)
    times = CheckTimes.of(spec.budget, slow=target.emulated)

    def errors_in(worker: WorkerClient) -> Errors:
        with reference.comparable_in(worker, default) as checked:
            return compare(reference, rules, checked, times.trial)

    start, worker = time.monotonic(), processes.worker()
    worker.ready()
    start_seconds = time.monotonic() - start
    run_baseline = partial(_run_baseline, default, placer, placement_rules, errors_in)
    baseline = run_baseline(worker)
    if target.runner and not baseline.runs:
        # It may have been the connection, and every verdict rests on the baseline.
        baseline = run_baseline(worker := processes.worker())

    limits = replace(Limits.of(spec.quality, model, baseline.errors), losses=rules.allowed)
    wrong = baseline.errors and limits.violation(baseline.errors) and not placer.own_rounding
    wrong_by, amplification = baseline.errors if wrong else None, None
    if wrong_by or not model.quantized:  # That limit allows for the steps that rounding moves.
        amplification = find_amplification(processes, host, reference, rules, limits, wrong_by)
    if wrong_by and amplification and amplification.sound:
        reference.optimize(host)
        baseline = replace(baseline, errors=errors_in(worker))
    if baseline.errors:
        baseline = replace(baseline, fault=limits.violation(baseline.errors))

    scorer = None
    if task := Task.of(spec):
        unoptimized = builds.original(target.reference_plan())
        scored = unoptimized if baseline.fault else default
        scorer = Scorer(processes, task, scored, unoptimized, spec.evaluator_folder or Path.cwd())
        limits = replace(limits, losses=limits.losses | {DROP: scorer.allowed})

    opponent = default if baseline.runs else _on_cpu(builds)
    if not worker.alive:
        (worker := processes.worker()).open(opponent.file, opponent.plan.data())
    counts_offload = any(objective.metric == "offload" for objective in objectives)
    by_total = [(each.metric, each.criterion in BY_TOTAL) for each in objectives]
    only_latency = by_total == [("latency", True)] and not resource_limits
    counted, times_loads = placer if counts_offload else None, not (only_latency and target.local)
    sides = Loader(processes, model.inputs, counted, times_loads=times_loads), opponent, worker
    paired = RacingTiming if searches and only_latency else PairedTiming
    timing = (
        Timing(*sides, objectives)
        if target.emulated
        else paired(*sides, objectives, reference, placer)
    )
    final = timing.final_timer()
    if resource_limits and baseline.runs and not baseline.over:
        over = over_resource_limit(resource_limits, [next(final.fresh(default, default))])
        baseline = replace(baseline, over=over)
    step = baseline.load_seconds + final.round_seconds
    processes.clock.timeout = spec.trial_timeout or placer.min_timeout + _TIMEOUT_FACTOR * step

    own_rules = Rules.of(spec, model)
    conditions = Conditions(
        model=model,
        baseline=baseline,
        limits=limits,
        placement=Placement.trivial(target),
        offloads=target.offloads,
        resource_limits=resource_limits,
        fingerprint=default.fingerprint,
        footprint=timing.footprint,
        score=scorer.baseline if scorer else None,
        processor=processes.hardware,
        toolchain=processes.toolchain,
        cpu_notice=processes.runtime.cpu_notice(target.threads),
        made_up_feeds=feeds.made_up,
        guessed_sizes=feeds.guesses,
        held_out_feeds=len(feeds.held_out),
        ignored_outputs=tuple(sorted(rules.ignored)),
        masked_outputs=tuple(sorted(rules.masks.keys() - rules.ignored)),
        random_outputs=tuple(name for name in reference.random if not own_rules.skips(name)),
        noise_held=bool(reference.held),
        amplification=amplification,
        optimized_reference=reference.optimized,
    )
    checker = Checker(processes, model, reference, rules, limits, state, times, placer.own_rounding)
    return TargetEvaluator(
        *(spec, conditions, builds, checker, placement_rules, timing, scorer),
        searches=searches,
        compiled=compiled or processes.scratch / "compiled",
        start_seconds=start_seconds + baseline.load_seconds,
        reading_seconds=final.reading_seconds,
    )


def _run_baseline(
    default: Candidate,
    placer: Placer,
    rules: PlacementRules,
    errors_in: Callable[[WorkerClient], Errors],
    worker: WorkerClient,
) -> Baseline:
    """Leave the baseline open in the worker, or close the worker if it does not run."""
    try:
        seconds, placement = placer.open(default, worker)
        log, over = refusal_log(worker, placement), rules.objection(placement)
        errors = errors_in(worker)
        placement = placer.timed(default, worker)
        placer.make_timeable(default, worker)
    except ChildError as error:
        log = error_lines(worker.log())
        worker.close()
        return Baseline(False, f"it does not run: {plain_error(str(error))}", None, 0.0, log=log)
    return Baseline(True, "", errors, seconds, over, placement, log)


def _on_cpu(builds: BuildCache) -> Candidate:
    """Give what candidates are timed against when the baseline does not run."""
    target = builds.processes.target
    plan = target.on_cpu().plan()
    return builds.original(target.reference_plan() if plan == target.plan() else plan)
