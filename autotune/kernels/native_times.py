"""Timing the schedules of native layers inside the whole model.

A task is all layers of one kind and size. In each profiled model every task takes its next
schedule. A few such models take turns with one that has the usual schedules, which sets the scale.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from autotune.builder.child.kernel_jobs import layer_owners
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.kernels.layer_times import Profiler, by_group
from autotune.measure.replies import ProfiledRun
from autotune.native.choices import algorithms, more_exact, paired, variations
from autotune.native.layer import Layer
from autotune.native.schedule import INTEGER_FORMATS, LOSSY_FORMATS, STOCK, Schedule, usual_schedule
from autotune.native.settings import NATIVE, NativeSettings, Schedules
from autotune.space.recipe import Recipe

# The models that take turns beside the usual one, as far as their weights fit these bytes.
_TOGETHER, _BYTES_TOGETHER = 4, 2 << 30
# A detail has to gain this much to be kept, and the stock kernel this much to be tried.
_DETAIL_GAIN, _STOCK_GAIN = 1.02, 1.1
# Weights in 4 bits have to gain this much over all other formats.
_FOUR_BIT_GAIN = 1.2
# So many schedules of a task are also timed in pairs.
_PAIRED = 5
# A task with less of the run than this keeps the usual details.
_MIN_SHARE = 0.005

# A schedule, or STOCK, for each of some sites.
Choices = dict[str, str]


@dataclass
class Task:
    """The `seconds` of all of its `sites` under each schedule, and under the stock kernel."""

    label: str
    layer: Layer
    sites: list[str]
    rows: int
    usual: Schedule
    rounds: bool
    seconds: dict[Schedule, float] = field(default_factory=dict)
    stock: float = math.inf

    def options(self, *, lossy: bool) -> dict[Schedule, float]:
        """Give the timed schedules that it may take.

        Sensitivities are measured at the fastest. The error of 4 bits is mostly so large that it
        says little of 8, so they have to save much to count.
        """
        own = {s: t for s, t in self.seconds.items() if lossy or s.format not in LOSSY_FORMATS}
        bar = min(t for s, t in own.items() if s.format != "w4") / _FOUR_BIT_GAIN
        return {s: t for s, t in own.items() if s.format != "w4" or t < bar}

    def frontier(self) -> list[Schedule]:
        """List the unpaired schedules that are more exact than all faster ones, fastest first."""
        found: list[Schedule] = []
        for each in sorted(self.seconds, key=self.seconds.__getitem__):
            if not each.paired and all(each.error(self.layer) < s.error(self.layer) for s in found):
                found.append(each)
        return found

    def fastest(self, *, lossy: bool) -> Schedule:
        """Give the fastest of those."""
        options = self.options(lossy=lossy)
        return min(options, key=options.__getitem__)


def with_choices(
    base: Recipe, layers: Mapping[str, Layer], choices: Choices, *, centered: bool = False
) -> Recipe:
    """Give the base recipe these schedules."""
    own = base.transforms[NATIVE] | by_label(layers, choices, centered=centered).model_dump()
    return replace(base, transforms=base.transforms | {NATIVE: own})


def by_label(layers: Mapping[str, Layer], choices: Choices, *, centered: bool = False) -> Schedules:
    """Store each label's commonest choice once."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for site, choice in choices.items():
        counts[layers[site].label][choice] += 1
    common = {label: own.most_common(1)[0][0] for label, own in counts.items()}
    others = {site: c for site, c in choices.items() if c != common[layers[site].label]}
    rounds = any(choice.startswith(INTEGER_FORMATS) for choice in choices.values())
    return Schedules(layers=common, sites=others, centered=centered and rounds)


class ScheduleTimer:
    """Fills in its `tasks`, which stay valid if time runs out. `fixed` sites are not timed."""

    def __init__(
        self,
        evaluator: TargetEvaluator,
        profiler: Profiler,
        base: Recipe,
        layers: Mapping[str, Layer],
        fixed: Choices,
    ) -> None:
        self._evaluator = evaluator
        self._profiler = profiler
        self._base = base
        self._layers = layers
        self._fixed = fixed
        self._settings = NativeSettings(**base.transforms[NATIVE])
        size = evaluator.builds.model.file.size
        self._together = max(1, min(_TOGETHER, _BYTES_TOGETHER // (2 * size)))
        self.tasks: list[Task] = []

    def find_tasks(self, unrounded: Iterable[str]) -> None:
        """Profile the usual schedules beside the stock kernels, and group the layers that ran."""
        builds = self._evaluator.builds
        without = {name: own for name, own in self._base.transforms.items() if name != NATIVE}
        plain = replace(self._base, transforms=without)
        native, stock = self._profiler.profile([self._recipe({}), plain])
        tasks, exact = dict[str, Task](), set(unrounded)
        for node in native[0].nodes:
            if (layer := self._layers.get(node.name)) is None or node.name in self._fixed:
                continue
            shape, rounds = node.outputs[0][:-1] if node.outputs else (), node.name not in exact
            label = f"{layer.label} at {'x'.join(map(str, shape))}" + " in float" * (not rounds)
            usual = self._usual(layer)
            task = tasks.setdefault(label, Task(label, layer, [], math.prod(shape), usual, rounds))
            task.sites += [node.name] * (node.name not in task.sites)
        groups = {site: task.label for task in tasks.values() for site in task.sites}
        owners = builds.processes.run(layer_owners, builds.model.file, without, groups)
        turns, seconds = [by_group(run.nodes, owners) for run in stock], _least(native)
        for task in tasks.values():
            task.seconds[task.usual] = sum(seconds[site] for site in task.sites)
            # The runtime spreads these over other nodes, so its profile cannot tell.
            if task.layer.kind not in ("elementwise", "transpose"):
                task.stock = min(turn.get(task.label, 0) for turn in turns) or math.inf
        self.tasks = [task for task in tasks.values() if task.seconds[task.usual] > 0]

    def time_algorithms(self, *, lossy: bool) -> None:
        """Time each task's formats and transforms."""

        def listed(task: Task) -> Iterable[Schedule]:
            known = task.layer, task.rows, self._settings.machine.isa, self._settings.threads
            return (
                s
                for s in algorithms(*known, lossy=lossy)
                if task.rounds or not s.rounds(task.layer)
            )

        self._time(listed)

    def time_pairs(self) -> None:
        """Time the fastest schedules in pairs, and others too if this processor gains from that."""
        isa = self._settings.machine.isa

        def listed(task: Task, count: int) -> list[Schedule]:
            forms = (paired(task.layer, task.rows, isa, each) for each in task.frontier())
            allowed = (s for s in forms if s and (task.rounds or not s.rounds(task.layer)))
            return [*dict.fromkeys(allowed)][:count]

        self._time(lambda task: listed(task, 1))
        both = [
            (task.seconds[s], task.seconds[pair])
            for task in self.tasks
            for s in task.frontier()
            if (pair := paired(task.layer, task.rows, isa, s)) in task.seconds and pair
        ]
        if sum(map(min, both)) * _DETAIL_GAIN < sum(plain for plain, _ in both):
            self._time(lambda task: listed(task, _PAIRED))

    def time_shorter_blocks(self, *, lossy: bool) -> None:
        """Time what lies between each task's fastest schedule and a more exact algorithm."""
        self._time(lambda task: more_exact(task.layer, task.fastest(lossy=lossy)))

    def time_details(self, chosen: Mapping[str, Schedule]) -> None:
        """Vary the schedule that each task has `chosen`, and join the changes that gain."""
        whole, isa = (
            sum(task.seconds[task.usual] for task in self.tasks),
            self._settings.machine.isa,
        )
        tried = {
            task.label: variations(task.layer, task.rows, isa, chosen[task.label])
            for task in self.tasks
            if task.layer.multiplies and task.seconds[task.usual] > _MIN_SHARE * whole
        }
        # The start is timed again beside them, since it may have been chosen by luck.
        self._time(lambda task: [chosen[task.label], *tried.get(task.label, ())], again=True)
        joined = {
            task.label: replace(chosen[task.label], **details)  # type: ignore[arg-type]
            for task in self.tasks
            if (details := _take_gains(task, chosen[task.label], tried.get(task.label, ())))
        }
        if not (tasks := [task for task in self.tasks if task.label in joined]):
            return
        # Details may lose together, or have won beside a disturbed run of the usual schedules.
        recipes = [
            self._recipe({site: str(side[task.label]) for task in tasks for site in task.sites})
            for side in (joined, chosen)
        ]
        sides = [*map(_least, self._profiler.profile(recipes))]
        for task in tasks:
            after, before = (sum(side[site] for site in task.sites) for side in sides)
            if 0 < after * _DETAIL_GAIN < before:
                _add_details(task, chosen[task.label], joined[task.label], after / before)

    def untuned(self) -> dict[str, Schedule]:
        """Give the schedules of a recipe that may round, and has none of its own."""
        isa, threads = self._settings.machine.isa, self._settings.threads
        return {
            site: usual_schedule(task.layer, isa, threads, rounds=task.rounds)
            for task in self.tasks
            for site in task.sites
        }

    def stock_sites(self, choices: Choices) -> Choices:
        """Leave to the stock kernels what they do faster, if that holds with the layouts' cost."""
        losers = (t for t in self.tasks if t.stock * _STOCK_GAIN < min(t.seconds.values()))
        if not (stock := {site: STOCK for task in losers for site in task.sites}):
            return {}
        runs = self._profiler.profile([self._recipe(choices), self._recipe(choices | stock)])
        before, after = (sum(_least(each).values()) for each in runs)
        return stock if after < before else {}

    def _time(self, listed: Callable[[Task], Iterable[Schedule]], *, again: bool = False) -> None:
        waiting = [
            [s for s in listed(task) if again or s not in task.seconds] for task in self.tasks
        ]
        while any(waiting):
            rounds = [
                {i: own.pop(0) for i, own in enumerate(waiting) if own}
                for _ in range(self._together)
            ]
            rounds = [each for each in rounds if each]
            recipes = [
                self._recipe(
                    {site: str(s) for i, s in each.items() for site in self.tasks[i].sites}
                )
                for each in ({}, *rounds)
            ]
            usual, *others = map(_least, self._profiler.profile(recipes))
            for each, seconds in zip(rounds, others, strict=True):
                for index, schedule in each.items():
                    task = self.tasks[index]
                    now, then = (
                        sum(side[site] for site in task.sites) for side in (seconds, usual)
                    )
                    if now > 0 and then > 0 and schedule != task.usual:
                        task.seconds[schedule] = task.seconds[task.usual] * now / then

    def _usual(self, layer: Layer) -> Schedule:
        settings = self._settings
        return usual_schedule(layer, settings.machine.isa, settings.threads, rounds=False)

    def _recipe(self, choices: Choices) -> Recipe:
        usual = {site: str(self._usual(layer)) for site, layer in self._layers.items()}
        return with_choices(self._base, self._layers, usual | choices | self._fixed)


def _take_gains(task: Task, start: Schedule, varied: Sequence[Schedule]) -> dict[str, int]:
    """Take the varied schedules out of a task, and give each gaining detail's best value."""
    best: dict[str, tuple[float, int]] = {}
    for schedule in varied:
        ((name, value),) = vars(schedule).items() - vars(start).items()
        if name != "block" and schedule in task.seconds and schedule != task.usual:
            best[name] = min(best.get(name, (math.inf, 0)), (task.seconds.pop(schedule), value))
    bar = task.seconds[start] / _DETAIL_GAIN
    return {name: value for name, (seconds, value) in best.items() if seconds < bar}


def _add_details(task: Task, start: Schedule, joined: Schedule, factor: float) -> None:
    """Give the start's algorithm these details, with each of its block sizes."""
    for schedule in [s for s in task.seconds if replace(s, block=start.block) == start]:
        detailed = replace(joined, block=schedule.block)
        task.seconds.setdefault(detailed, task.seconds[schedule] * factor)


def _least(runs: Sequence[ProfiledRun]) -> dict[str, float]:
    """Give each node's least time in any run, since load only ever adds time."""
    turns = [by_group(run.nodes, {node.name: node.name for node in run.nodes}) for run in runs]
    return defaultdict(float, {name: min(turn.get(name, 0) for turn in turns) for name in turns[0]})
