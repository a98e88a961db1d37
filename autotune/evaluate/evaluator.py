"""One trial: compile on the target, check, and time against the baseline."""

from __future__ import annotations

import itertools
import math
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from autotune.builder.child.amplification_job import Amplification
from autotune.builder.processes import Candidate, Processes
from autotune.errors import InputError
from autotune.evaluate.amplification import find_amplification
from autotune.evaluate.check import DRIFT, NOISE_HELD, Checker
from autotune.evaluate.loaded import Loaded, Loader
from autotune.evaluate.long_run import STEPS
from autotune.evaluate.placement import Placer
from autotune.evaluate.placement_rules import PlacementRules, refusal_log
from autotune.evaluate.records import FinalCheck
from autotune.evaluate.scorer import Scorer
from autotune.evaluate.timer import MIN_PROCESS_PAIRS, Timer
from autotune.evaluate.workload import Workload
from autotune.measure.child import ChildError, Crashed
from autotune.measure.client import WorkerClient
from autotune.model.facts import ModelFacts
from autotune.model.feeds import Feeds
from autotune.objective.errors import Errors
from autotune.objective.limits import Limits
from autotune.objective.metrics import HOLD_WHEN_EMULATED, Reading
from autotune.objective.objective import objectives_of
from autotune.objective.resource_limits import over_resource_limit, read_resource_limits
from autotune.objective.task import DROP, Task
from autotune.spec import Spec
from autotune.store.records import Result
from autotune.targets.placement import Placement
from autotune.targets.readback import plain_error, telling_lines

# A step may take this many times what the baseline took, plus the floor, before it is a hang.
_LIMIT_FACTOR = 20
_LIMIT_FLOOR = 30.0
# A baseline that fell back to the CPU says nothing of how long the provider compiles.
_COMPILER_FLOOR = 600.0
_HOPELESS = 1.25


@dataclass(frozen=True)
class Baseline:
    """What the user has today.

    `fault` says why it is wrong or does not run, and `over` which `--limit` it breaks, or
    that it is not on the target as far as it has to be.
    """

    runs: bool
    fault: str
    errors: Errors | None
    load_seconds: float
    over: str = ""
    placement: Placement | None = None
    log: tuple[str, ...] = ()

    @property
    def unfit(self) -> str:
        """Why it cannot be the champion, if so."""
        return self.fault or self.over


class Bench:
    """The reference, the baseline and the limits that every candidate is held against.

    `default` is the baseline. `opponent` is what candidates are timed against, which is the
    same unless the baseline does not run. `timer` times trials.
    Only a bench that `searches` keeps a margin below the limits.
    """

    _standing: Loaded

    def __init__(
        self,
        processes: Processes,
        worker: WorkerClient,
        spec: Spec,
        model: ModelFacts,
        feeds: Feeds,
        *,
        searches: bool = True,
    ) -> None:
        self.processes = processes
        self.model = model
        self.feeds = feeds
        self.resource_limits = read_resource_limits(spec.limit)
        self._objectives = objectives_of(spec)
        self._searches = searches
        for resource_limit in self.resource_limits:
            if (
                emulator := processes.target.emulator
            ) and resource_limit.metric not in HOLD_WHEN_EMULATED:
                raise InputError(f"A limit on {resource_limit.metric} means nothing on {emulator}.")
        self.placer = Placer(processes, model.file, feeds.typical)
        self._admission = PlacementRules(processes.target, spec, self.placer)
        counts_offload = any(objective.metric == "offload" for objective in self._objectives)
        self._loader = Loader(processes, model.inputs, self.placer if counts_offload else None)
        self.checker = Checker(processes, worker, spec, model, feeds)

        self.default = self.opponent = processes.original(model, processes.target.plan())
        start = time.monotonic()
        standing = processes.worker()
        standing.ready()
        self.start_seconds = time.monotonic() - start
        self.baseline = self._try_baseline(standing)
        if processes.target.runner and not self.baseline.runs:
            # It may have been the connection, and every verdict rests on the baseline.
            self.opponent, standing = self.default, processes.worker()
            self.baseline = self._try_baseline(standing)

        self.limits = replace(
            Limits.of(spec.quality, model, self.baseline.errors), losses=self.checker.rules.allowed
        )
        self.amplification = self._amplification(worker, standing)
        if self.baseline.errors:
            self.baseline = replace(self.baseline, fault=self.limits.breach(self.baseline.errors))
        self.scorer = self._scorer(Task.of(spec), spec.evaluator_folder or Path.cwd())

        if not standing.alive:
            standing = processes.worker()
            standing.open(self.opponent.file, self.opponent.plan.data())
        searched = Workload.for_search(feeds, self.checker.reference.seconds)
        (self._timed,) = searched.draws(1)
        self.timer = self._stand(standing, searched)
        self.footprint = self._standing.footprint()
        if self.resource_limits and self.baseline.runs and not self.baseline.over:
            readings = self.final_timer().fresh(self.default, self.default)
            self.baseline = replace(
                self.baseline, over=over_resource_limit(self.resource_limits, readings)
            )

        final = self.final_timer()
        self.final_reading_seconds = final.reading_seconds
        step = self.baseline.load_seconds + final.round_seconds
        floor = _COMPILER_FLOOR if processes.target.offloads else _LIMIT_FLOOR
        processes.limit = spec.trial_timeout or floor + _LIMIT_FACTOR * step

    @property
    def notices(self) -> list[str]:
        """What every result on this bench has to be read with."""
        noise = NOISE_HELD * self.checker.noise_held
        return [*filter(None, [noise, self.amplification_notice, self.cpu_notice])]

    @property
    def amplification_notice(self) -> str:
        """That the model amplifies rounding, if it does."""
        optimized = self.checker.reference.optimized
        return self.amplification.notice(against_default=optimized) if self.amplification else ""

    @property
    def cpu_notice(self) -> str:
        """That fewer CPUs are allowed than the machine has, if so."""
        return self.processes.runtime.cpu_notice(self.processes.target.threads)

    def trial(self, candidate: Candidate, worker: WorkerClient, bar: float) -> Result:
        """Check a candidate and, only if it is right, time it. `bar` is the leader's gain."""
        result = self.check(candidate, worker, bar)
        if result.status != "measured":
            return result
        try:
            readings = self._read(candidate, worker, bar)
        except ChildError as error:
            return failure(error, "while it was timed", candidate.fingerprint)
        if reason := over_resource_limit(self.resource_limits, readings):
            result = replace(result, status="rejected", reason=reason, excess=1.0)
        return replace(result, readings=readings)

    def check(self, candidate: Candidate, worker: WorkerClient, bar: float = 0.0) -> Result:
        """Compile a candidate in the worker and hold it to the search's limits."""
        for resource_limit in self.resource_limits:
            if resource_limit.metric == "size" and (
                reason := resource_limit.breach(candidate.file.size)
            ):
                return Result("rejected", reason, candidate.fingerprint)
        limits = self.limits.for_search() if self._searches else self.limits
        # Other trials differ by rounding, and their finalists' long run is enough.
        drift = self._searches and candidate.recipe.lossy and self.checker.sees_drift
        if drift:
            limits = replace(limits, losses=limits.losses | {DRIFT: limits.error})
        try:
            seconds, placement, reason = self._admission.open(candidate, worker, self.opponent, bar)
            if reason:
                log = refusal_log(worker, placement)
                return Result(
                    "rejected", reason, candidate.fingerprint, placement=placement, log=log
                )
            start = time.monotonic()
            # Elsewhere the whole error is wanted, to name a limit that would pass.
            hasty = self._searches and not self.processes.target.offloads
            hopeless = _HOPELESS * limits.error if hasty else math.inf
            errors = self.checker.search(candidate, worker, hopeless, drift=drift)
            feed_seconds = (time.monotonic() - start) / (errors.feeds + STEPS * drift)
            placement = self.placer.timed(candidate, worker)
        except ChildError as error:
            result = failure(error, "on the target", candidate.fingerprint)
            return replace(result, log=telling_lines(worker.log()))
        if self.scorer and not limits.breach(errors):
            try:
                score, drop = self.scorer.score(candidate)
            except ChildError as error:
                return failure(error, "in the evaluator", candidate.fingerprint)
            errors = replace(errors, score=score, losses=errors.losses | {DROP: drop})
        reason = limits.breach(errors)
        return Result(
            status="rejected" if reason else "measured",
            reason=reason,
            fingerprint=candidate.fingerprint,
            errors=errors,
            excess=limits.excess(errors),
            load_seconds=seconds,
            feed_seconds=feed_seconds,
            placement=placement,
        )

    def look(self, candidate: Candidate, opponent: Candidate | None = None) -> tuple[Reading, ...]:
        """Take the fewest readings in fresh processes, by default against the baseline."""
        count = max(1, *(objective.fresh_pairs for objective in self._objectives))
        return self.timer.fresh(opponent or self.opponent, candidate, count)

    def workload(self, vetting: FinalCheck | None) -> Workload:
        """Group all feeds by what they cost in a candidate's vetting, or else by their size."""
        return Workload.of(self.feeds.weights, vetting.seconds if vetting else ())

    def final_timer(
        self, vetting: FinalCheck | None = None, count: int = MIN_PROCESS_PAIRS
    ) -> Timer[Candidate]:
        """Make the timer of a confirmation, whose `count` readings together stand for all feeds."""
        if self.processes.target.emulated:
            return self.timer
        workload, known = self.workload(vetting), self.checker.reference.seconds
        draws = workload.draws(count)
        # The reference's single runs, scaled to the baseline's warm ones.
        scale = sum(self._standing.warm_seconds) / sum(known[feed] for feed in self._timed)
        seconds = [scale * self.checker.reference.estimate(feed) for feed in draws[0]]
        return replace(
            self.timer,
            load=partial(self._loader.fresh_next, itertools.cycle(draws)),
            slots=workload.slots(seconds),
            round_seconds=max(self.timer.round_seconds, 4 * sum(seconds) / len(seconds)),
        )

    def _read(self, candidate: Candidate, worker: WorkerClient, bar: float) -> tuple[Reading, ...]:
        if any(objective.fresh_pairs for objective in self._objectives):
            worker.close()
            return self.look(candidate)
        if not self._standing.worker.alive:  # A deadline or a hang has ended it.
            self._standing.worker.close()
            self._standing = self._loader.open(self.processes.worker(), self.opponent, self._timed)
        by_latency = [objective.metric for objective in self._objectives] == ["latency"]
        if not self.processes.target.emulated:
            self.placer.make_timeable(candidate, worker)
        loaded = self._loader.hold(worker, candidate, self._timed)
        return (self.timer.read(self._standing, loaded, bar * by_latency),)

    def _try_baseline(self, worker: WorkerClient) -> Baseline:
        try:
            seconds, placement = self.placer.open(self.default, worker)
            log, over = refusal_log(worker, placement), self._admission.objection(placement)
            errors = self.checker.search(self.default, worker)
            placement = self.placer.timed(self.default, worker)
            self.placer.make_timeable(self.default, worker)
            return Baseline(True, "", errors, seconds, over, placement, log)
        except ChildError as error:
            log = telling_lines(worker.log())
            worker.close()
            target = self.processes.target
            on_cpu = target.on_cpu().plan()
            plan = target.reference_plan() if on_cpu == self.default.plan else on_cpu
            self.opponent = self.processes.original(self.model, plan)
            fault = f"it does not run: {plain_error(str(error))}"
            return Baseline(False, fault, None, 0.0, log=log)

    def _amplification(self, worker: WorkerClient, standing: WorkerClient) -> Amplification | None:
        """Before the baseline is blamed, find out whether any rounding at all breaks the limit."""
        checker, errors = self.checker, self.baseline.errors
        blamed = errors if errors and self.limits.breach(errors) else None
        blamed = None if self.processes.target.offloads else blamed
        if (
            self.model.quantized and not blamed
        ):  # Its limit allows for the steps that rounding moves.
            return None
        found = find_amplification(
            self.processes,
            worker,
            checker.reference,
            self.feeds,
            checker.rules,
            self.limits,
            blamed,
        )
        if found and found.sound and blamed:
            checker.reference.optimize(worker)
            self.baseline = replace(self.baseline, errors=checker.search(self.default, standing))
        return found

    def _scorer(self, task: Task | None, folder: Path) -> Scorer | None:
        if task is None:
            return None
        reference = self.processes.original(self.model, self.processes.target.reference_plan())
        scorer = Scorer(
            self.processes, task, reference if self.baseline.fault else self.default, folder
        )
        self.limits = replace(self.limits, losses=self.limits.losses | {DROP: scorer.allowed})
        return scorer

    def _stand(self, worker: WorkerClient, workload: Workload) -> Timer[Candidate]:
        """Make the worker the opponent of all trials, and size a timer by its runs."""
        feeds = self._timed
        self._standing = self._loader.hold(worker, self.opponent, feeds)
        if self.processes.target.emulated:
            return Timer(partial(self._loader.fresh, feeds), (), 0.0)
        slots = workload.slots(self._standing.warm_seconds)
        start = time.monotonic()
        for index, slot in enumerate(slots):
            self._standing.block(index, slot.runs, slot.warm_up)
        round_seconds = 4 * (time.monotonic() - start) / len(slots)
        min_runs = max(objective.min_runs for objective in self._objectives)
        bursts = any(objective.metric == "throughput" for objective in self._objectives)
        turn = self.processes.timing_lock.take
        return Timer(
            partial(self._loader.fresh, feeds), slots, round_seconds, min_runs, bursts, turn
        )


def failure(error: ChildError, where: str, fingerprint: str = "") -> Result:
    """Turn a child's error into the result of a trial."""
    reason = f"failed {where}: {plain_error(str(error))}"
    return Result("crashed" if isinstance(error, Crashed) else "rejected", reason, fingerprint)
