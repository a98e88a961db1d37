"""Tuning a model's native layers: their times, then their errors, then the details."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from autotune.builder.child.native_jobs import native_layers
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.kernels.layer_times import Profiler
from autotune.kernels.native_errors import ErrorBudget
from autotune.kernels.native_probe import ErrorProbe
from autotune.kernels.native_times import Choices, ScheduleTimer, by_label, with_choices
from autotune.kernels.study_calibration import KernelCalibration
from autotune.measure.child import HUGE_PAGES, ChildError
from autotune.measure.client import WorkerClient
from autotune.measure.clock import OutOfTime
from autotune.native.schedule import STOCK, Schedule
from autotune.native.settings import LOSSY, MARGIN, NATIVE, WHOLE_MARGIN, Schedules, schedules_key
from autotune.objective.limits import Limits
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.targets.readback import plain_error

_MAX_REFINEMENTS, _MAX_CHECKS = 20, 3
# Of the time that is left after the algorithms are timed.
_ERROR_SHARE = 0.5
# Layers are centered once the fastest schedules take this much of the error that is allowed.
# On held-out feeds the worst error is often twice that of the search feeds.
_WORTH_CENTERING = 0.5
# With a tail of so many mean errors, a rare input may break the limit whatever the feeds show.
# Then 16 bits have to save this share of the layers' time.
_LONG_TAIL, _LEAST_SAVING = 3.5, 0.1


def tune_native(evaluator: TargetEvaluator, space: Space, base: Recipe) -> KernelCalibration:
    """Find the schedules for each margin, as well as the time allows."""
    processes = evaluator.builds.processes
    tuner, notices, complete = None, list[str](), False
    with (
        suppress(OutOfTime),
        Profiler(evaluator) as profiler,
        processes.worker(allocator=HUGE_PAGES) as worker,
    ):
        try:
            (tuner := _Tuner(evaluator, space, base, profiler, worker)).run()
        except ChildError as error:
            notices.append(f"The native layers could not all be tuned: {plain_error(str(error))}.")
        complete = True
    tasks = tuner.timer.tasks if tuner else []
    if complete and not (tasks or notices):
        notices.append("No native kernel was seen to run, so none was tuned.")
    layers = {
        task.label: {f"native {s}": task.stock / seconds for s, seconds in task.seconds.items()}
        | {STOCK: 1.0}
        for task in tasks
        if task.layer.multiplies and task.stock < float("inf")
    }
    schedules = tuner.schedules() if tuner else {}
    return KernelCalibration(
        measured=sum(len(task.seconds) for task in tasks),
        # A resume would do no better in the same time, and would change what its trials stand for.
        complete=complete or bool(schedules),
        notices=tuple(notices),
        # Kernels of standard operators would only take layers away from the native ones.
        shares={knob.kernel: 0.0 for knob in space.knobs if knob.kernel},
        layers=layers,
        schedules=schedules,
    )


class _Tuner:
    def __init__(
        self,
        evaluator: TargetEvaluator,
        space: Space,
        base: Recipe,
        profiler: Profiler,
        worker: WorkerClient,
    ) -> None:
        builds = evaluator.builds
        self._base = base
        self._probe = ErrorProbe(evaluator, worker)
        self._clock = builds.processes.clock
        self._found = builds.processes.run(native_layers, builds.model.file, base.transforms)
        self._stock: Choices = {
            site: STOCK for site in space.excluded if site in self._found.layers
        }
        self.timer = ScheduleTimer(evaluator, profiler, base, self._found.layers, dict(self._stock))
        own = {knob.name: knob for knob in space.knobs if knob.transform == NATIVE}
        self._margins = {WHOLE_MARGIN, *map(int, own[MARGIN].choices if MARGIN in own else ())}
        self._first = int(
            space.pinned.get(MARGIN, own[MARGIN].first or 0) if MARGIN in own else WHOLE_MARGIN
        )
        self._lossy = LOSSY in own and space.pinned.get(LOSSY) is not False
        # All by whether lossy formats are allowed.
        self._budgets: dict[bool, ErrorBudget] = {}
        self._centered: dict[bool, bool] = {}
        self._bounds: dict[bool, dict[str, float]] = {}
        limits, conditions = evaluator.conditions.limits, evaluator.conditions
        strict = Limits.of("strict", conditions.model, conditions.baseline.errors)
        self._shares = {True: 1.0, False: min(1.0, strict.error / limits.error)}

    def run(self) -> None:
        timer, lossy = self.timer, self._lossy
        timer.find_tasks(self._found.unrounded)
        timer.time_algorithms(lossy=lossy)
        timer.time_pairs()
        self._learn(lossy=lossy, seconds=_ERROR_SHARE * self._clock.remaining())
        chosen = self._chosen(self._first, lossy=lossy)
        most = {
            t.label: Counter(chosen[site] for site in t.sites).most_common(1)[0][0]
            for t in timer.tasks
        }
        timer.time_details(most)
        self._correct(lossy=lossy)
        if not lossy:
            worst = partial(self._worst, centered=self._centered[False])
            allowed = self._allowed(self._first, lossy=False)
            self._budgets[False].check_known(timer.untuned(), allowed, worst)
        chosen = self._chosen(self._first, lossy=lossy)
        self._stock |= timer.stock_sites({site: str(each) for site, each in chosen.items()})
        if lossy:  # Exact schedules are then only a fallback.
            self._learn(lossy=False, seconds=0)

    def schedules(self) -> dict[str, Schedules]:
        """Give the schedules for each margin, as far as errors were measured."""
        found = {}
        for lossy in self._budgets:
            for margin in sorted({*self._margins, self._first}):
                chosen, layers = self._chosen(margin, lossy=lossy), self._found.layers
                choices = {site: str(each) for site, each in chosen.items()} | self._stock
                own = by_label(layers, choices, centered=self._centered[lossy])
                if any(each.rounds(layers[site]) for site, each in chosen.items()):
                    own = own.model_copy(update={"bounds": self._bounds[lossy]})
                found[schedules_key(margin, lossy=lossy)] = own
        return found

    def _choose_inputs(self, *, lossy: bool) -> float:
        """Give the worst error of the fastest schedules."""
        fastest = {site: t.fastest(lossy=lossy) for t in self.timer.tasks for site in t.sites}
        return self._probe.choose_inputs(self._recipe({}), self._recipe(fastest), lossy=lossy)

    def _chosen(self, margin: int, *, lossy: bool) -> dict[str, Schedule]:
        return self._budgets[lossy].within(self._allowed(margin, lossy=lossy))

    def _allowed(self, margin: int, *, lossy: bool) -> float:
        return self._shares[lossy] * (1 - margin / WHOLE_MARGIN)

    def _learn(self, *, lossy: bool, seconds: float) -> None:
        """Measure sensitivities for some seconds, unless the fastest schedules fit anyway."""
        worst = self._choose_inputs(lossy=lossy)
        self._bounds[lossy] = self._probe.bounds
        end = self._clock.spent + seconds
        least = _LEAST_SAVING * (self._probe.spread > _LONG_TAIL and not lossy)
        budget = ErrorBudget(self.timer.tasks, self._found.layers, lossy=lossy, least_saving=least)
        allowed = self._allowed(self._first, lossy=lossy)
        measure = partial(self._typical, centered=False)
        budget.start(measure)
        self._budgets[lossy], self._centered[lossy] = budget, False
        # Where errors differ much between feeds, the typical ones understate what a check finds.
        tail = max(1, worst / (budget.fastest_error() or 1))
        if tail * budget.fastest_error(inner=True) > _WORTH_CENTERING * allowed:
            budget.measure_inner(measure := partial(self._typical, centered=True))
            self._centered[lossy] = True
        budget.expect_tail(tail)
        if tail * budget.fastest_error() > allowed / 2 and seconds:
            self.timer.time_shorter_blocks(lossy=lossy)
            for _ in range(_MAX_REFINEMENTS):
                if self._clock.spent > end or not budget.refine(measure):
                    break
        self._correct(lossy=lossy)

    def _correct(self, *, lossy: bool) -> None:
        allowed = self._allowed(self._first, lossy=lossy)
        budget, worst = self._budgets[lossy], partial(self._worst, centered=self._centered[lossy])
        for count in range(2 * _MAX_CHECKS):
            if (budget.passed and count >= _MAX_CHECKS) or not budget.check(allowed, worst):
                break

    def _worst(self, schedules: Mapping[str, Schedule], *, centered: bool) -> float:
        return self._probe.worst(self._recipe(schedules, centered=centered))

    def _typical(self, schedules: Mapping[str, Schedule], *, centered: bool) -> float:
        return self._probe.typical(self._recipe(schedules, centered=centered))

    def _recipe(self, schedules: Mapping[str, Schedule], *, centered: bool = False) -> Recipe:
        usual = {site: task.usual for task in self.timer.tasks for site in task.sites}
        choices = {site: str(each) for site, each in (usual | dict(schedules)).items()}
        return with_choices(
            self._base, self._found.layers, choices | self._stock, centered=centered
        )
