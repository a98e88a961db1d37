"""Timing layers in context: whole models take turns under the profiler.

Alone, a layer has its weights in the cache and no neighbour to change its layout for. Here its
time includes the cheap operators that the runtime may fuse into it, and the nearest changes of
layout, so a kernel pays for both.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Self

from autotune.builder.child.kernel_jobs import layer_owners
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.kernels.timer import NO_SPIN_AFTER_RUN
from autotune.measure.child import RequestFailed
from autotune.measure.client import WorkerClient
from autotune.measure.paired import Slot
from autotune.measure.replies import NodeRun, ProfiledRun
from autotune.objective.errors import ErrorTracker
from autotune.space.recipe import Recipe
from autotune.targets.readback import CONTROL_FLOW

# The turns that fit these seconds a side, within bounds.
_SECONDS, _FEWEST_TURNS, _MOST_TURNS = 0.4, 4, 9
# A turn has the runs that fit these seconds. Beside a busy process, a single short run can lose its
# time slice at the same point in every turn.
_TURN_SECONDS, _MOST_RUNS = 0.02, 5
# Rounding is for whole-model trials to judge. An error like this is a fault.
_WRONG = 0.1
_SEPARATOR = re.compile(r"[/_]")


@dataclass(frozen=True)
class LayerTimes:
    """The seconds of each group of layers in each turn, on both sides, and of a whole run."""

    before: Sequence[Mapping[str, float]]
    after: Sequence[Mapping[str, float]]
    run: float

    def speedup(self, group: str) -> float | None:
        """Give the ratio of a group's least times; None if the profiler did not see it.

        Both sides met the same load, which only ever adds time.
        """
        before, after = (min(t.get(group, 0) for t in side) for side in (self.before, self.after))
        return before / after if before > 0 and after > 0 else None

    def seconds(self, group: str) -> float:
        """Give the time that a group took before."""
        return median(turn.get(group, 0) for turn in self.before)

    def share(self, group: str) -> float:
        """Give that as a share of the run."""
        return self.seconds(group) / self.run


class Profiler:
    """Profiles recipes in turns, in workers that it keeps."""

    def __init__(self, evaluator: TargetEvaluator) -> None:
        self._evaluator = evaluator
        self._workers: list[WorkerClient] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close()

    def profile(
        self, recipes: Sequence[Recipe], *, compares: bool = False
    ) -> list[list[ProfiledRun]]:
        """Give each recipe's runs. If it `compares`, outputs unlike the first's are an error."""
        evaluator = self._evaluator
        reference, processes = evaluator.checker.reference, evaluator.builds.processes
        feed = reference.feeds.typical
        self._workers = [worker for worker in self._workers if worker.alive]
        self._workers += [processes.worker() for _ in range(len(recipes) - len(self._workers))]
        workers, outputs = self._workers[: len(recipes)], []
        for worker, recipe in zip(workers, recipes, strict=True):
            plan = processes.target.plan([*recipe.session, NO_SPIN_AFTER_RUN])
            plan = replace(plan, options=plan.options | {"enable_profiling": True})
            worker.open(reference.comparable(evaluator.build(recipe)), plan.data())
            outputs += [worker.run(feed)] if compares else []
            seconds = worker.keep(0, feed, 1)[0]
        for other in outputs[1:]:
            (tracker := ErrorTracker(evaluator.checker.rules)).add(feed, outputs[0], other)
            if (errors := tracker.errors()).fault or errors.error > _WRONG:
                raise RequestFailed("its outputs are wrong", "")
        warm_up = Slot.sized("", seconds).warm_up
        turns = max(_FEWEST_TURNS, min(_MOST_TURNS, int(_SECONDS / seconds / (1 + warm_up))))
        runs = max(1, min(_MOST_RUNS, int(_TURN_SECONDS / seconds)))
        with processes.timing_lock.take():
            for turn in range(turns):
                for worker in workers[:: -1 if turn % 2 else 1]:
                    worker.block(0, runs, warm_up)
        profiles = (worker.end_profile()[1 + compares :] for worker in workers)
        each = warm_up + runs
        return [[run for i, run in enumerate(own) if i % each >= warm_up] for own in profiles]


class LayerTimer(Profiler):
    """Times recipes against a `base`. `groups` gives each layer's name the name of its group."""

    def __init__(self, evaluator: TargetEvaluator, base: Recipe, groups: Mapping[str, str]) -> None:
        super().__init__(evaluator)
        self._base = base
        builds = evaluator.builds
        self._owners = builds.processes.run(
            layer_owners, builds.model.file, base.transforms, dict(groups)
        )

    def time(self, recipe: Recipe) -> LayerTimes:
        """Profile a recipe in turns with the base. Wrong outputs are an error."""
        timed = self.profile([self._base, recipe], compares=True)
        before, after = ([by_group(run.nodes, self._owners) for run in runs] for runs in timed)
        return LayerTimes(before, after, median(sum(turn.values()) for turn in before))


def by_group(events: Sequence[NodeRun], owners: Mapping[str, str]) -> dict[str, float]:
    """Add up one run's times by the `owners` of nodes and values, less the profiler's own.

    The runtime and the kernels name a new node after one that it replaces. One with a name of its
    own, as a change of layout has, goes to the nearest layer in the order of execution.
    """
    events = [event for event in events if event.op_type not in CONTROL_FLOW]
    named = [_owner(event.name, owners) for event in events]
    overhead = min((event.seconds for event in events), default=0) / 2
    seconds: dict[str, float] = defaultdict(float)
    for index, (event, owner) in enumerate(zip(events, named, strict=True)):
        ahead = 1 if event.op_type == "ReorderInput" else -1
        near = (index + ahead * step for step in (1, -1, 2, -2) if owner is None)
        group = owner or next((named[i] for i in near if 0 <= i < len(named) and named[i]), None)
        seconds[group or ""] += event.seconds - overhead
    return seconds


def _owner(name: str, owners: Mapping[str, str]) -> str | None:
    name = name.removeprefix("fused ")
    ends = [len(name), *reversed([found.start() for found in _SEPARATOR.finditer(name)])]
    return next((owners[name[:end]] for end in ends if name[:end] in owners), None)
