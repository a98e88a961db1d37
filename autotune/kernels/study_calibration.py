"""Choosing each layer's kernel for one study, from its time inside the whole model.

A task is all layers of one case. In each profiled model every task takes its next choice, and one
that has none left takes its best so far.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from autotune.errors import InputError
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.kernels.cache import Cache, Host, Profile
from autotune.kernels.crossover import SizeResult, find_crossover
from autotune.kernels.ladders import THREAD_OPERATORS, work
from autotune.kernels.layer_times import LayerTimer
from autotune.kernels.schema import MIN_SIZE, THREADED, VARIANT, variant_of
from autotune.kernels.timer import KernelTimer
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.model.case import Case
from autotune.native.settings import Schedules
from autotune.space.evidence import Site
from autotune.space.recipe import Recipe, SiteChoice
from autotune.space.sites import WIN
from autotune.space.space import Space
from autotune.spec import Value

# Sites that together take less of a run than this cannot change the result.
_MIN_SHARE = 0.004
# Variants differ by less than this, so a kernel whose first loses by more has lost.
_CLEAR_LOSS = 0.8
# The profiler counts whole microseconds, and adds one or two to each node. So a task shorter
# than these seconds is timed alone, if it is this share of a run. Such a model fits the cache.
_TOO_SHORT, _WORTH_TIMING_ALONE = 25e-6, 0.03
_THREADS_KNOB = "intra_op_num_threads"

# A kernel and a variant, for each of some tasks.
Choices = dict[Case, tuple[str, str]]


@dataclass(frozen=True)
class KernelCalibration:
    """The result for the search: knob values to start from, and each site's speed-ups."""

    values: dict[str, Value] = field(default_factory=dict)
    timings: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    measured: int = 0
    cached: int = 0
    complete: bool = True
    notices: tuple[str, ...] = ()
    # The share of the run in the layers where each kernel has not lost.
    shares: dict[str, float] = field(default_factory=dict)
    # The speed-ups that were measured, by case label and then by kernel and variant.
    layers: dict[str, dict[str, float]] = field(default_factory=dict)
    # The tuned schedules of native layers, by `schedules_key`.
    schedules: dict[str, Schedules] = field(default_factory=dict)


class KernelCalibrator:
    """Measures what the cache lacks for a model after its `base` recipe, while there is time."""

    def __init__(
        self, evaluator: TargetEvaluator, space: Space, shares: Mapping[str, float], base: Recipe
    ) -> None:
        processes = evaluator.builds.processes
        self._evaluator = evaluator
        self._space = space
        self._base = base
        self._host = host = Host.here(processes.target, processes.runtime)
        self._cache = Cache()
        contents = self._cache.read()
        self._notices = [*contents.diagnostics, *contents.stale(host)]
        off = {name for name, value in space.pinned.items() if value is False}
        switches = [k for k in space.knobs if k.kernel and not k.parameter and k.name not in off]
        self._kernels = [str(knob.kernel) for knob in switches]
        self._profiles = {
            k: contents.profile(k, host).without_failures() for k in (*self._kernels, *THREADED)
        }
        self._updates: list[Profile] = []
        self._shares: dict[Case, float] = defaultdict(float)
        self._layers = {site.id: site.case for sites in space.sites.values() for site in sites}
        for name, case in self._layers.items():
            self._shares[case] += shares.get(name, 0)

    def run(self) -> KernelCalibration:
        """Calibrate, save what was measured, and return the result."""
        cached, complete = sum(len(known) for _, _, known in self._tasks()), False
        try:
            with suppress(OutOfTime):
                # A provider's profile has partitions, not layers: there whole trials decide.
                if not self._evaluator.conditions.offloads and self._next_choices():
                    self._time_layers()
                complete = True
        finally:
            measured = len(self._updates)
            self._find_thresholds()
            self._save()
        timings = {kernel: self._timings(kernel) for kernel in self._kernels}
        values, shares = self._initial_threads(), dict.fromkeys(self._kernels, 0.0)
        for kernel in self._kernels:
            values |= self._initial_values(kernel, timings[kernel])
        layers: dict[str, dict[str, float]] = defaultdict(lambda: {"stock": 1.0})
        for kernel, site, known in self._tasks():
            for variant, speedup in known.items():
                layers[site.case.label][f"{kernel} {variant}"] = speedup
            shares[kernel] += self._shares[site.case] * (max(known.values(), default=1) >= 1)
        notices = tuple(self._notices)
        return KernelCalibration(
            values, timings, measured, cached, complete, notices, shares, dict(layers)
        )

    def _time_layers(self) -> None:
        groups = {name: case.label for name, case in self._layers.items()}
        try:
            with (
                LayerTimer(self._evaluator, self._base, groups) as timer,
                KernelTimer(self._evaluator.builds.processes, self._host.threads) as alone,
            ):
                while choices := self._next_choices():
                    self._time(timer, alone, choices)
        except ChildError:
            self._notices.append("The layers could not be timed, so whole trials decide.")

    def _next_choices(self) -> Choices:
        """Choose what to time next. Neighbours share a layout, so a kernel goes to all at once."""
        rounds: dict[tuple[int, str], Choices] = defaultdict(dict)
        for kernel, site, known in self._tasks():
            left = [variant for variant in site.variants if variant not in known]
            if left and known.get(site.variants[0], 1) >= _CLEAR_LOSS:
                rounds[len(known), kernel][site.case] = kernel, left[0]
        choices: Choices = {}
        for key in sorted(
            rounds, key=lambda k: (k[0], -sum(map(self._shares.__getitem__, rounds[k])))
        ):
            if not choices.keys() & rounds[key].keys():
                choices |= rounds[key]
        return choices

    def _time(self, timer: LayerTimer, alone: KernelTimer, choices: Choices) -> None:
        """Time some choices among the other tasks' best. A failure counts for this study only."""
        measured = [(s, t.case, k, v) for k, t, known in self._tasks() for v, s in known.items()]
        winners = sorted((each for each in measured if each[0] >= WIN), key=lambda each: each[0])
        every = {case: (kernel, variant) for _, case, kernel, variant in winners} | choices
        layers = ((name, case) for name, case in self._layers.items() if case in every)
        sites = {
            name: SiteChoice(*every[case], case.input_shape)
            for name, case in layers
            if any(site.id == name for site in self._space.sites[every[case][0]])
        }
        times, kernels = None, {kernel for kernel, _ in choices.values()}
        with suppress(ChildError):
            times = timer.time(replace(self._base, sites=sites))
        if times is None and len(kernels) > 1:
            for kernel in sorted(kernels):
                self._time(timer, alone, {k: c for k, c in choices.items() if c[0] == kernel})
            return
        if times:
            self._shares |= {case: times.share(case.label) for case in self._shares}
        for case, (kernel, variant) in choices.items():
            speedup = round((times and times.speedup(case.label)) or 0, 3)
            short = times and speedup and times.seconds(case.label) < _TOO_SHORT
            if short and self._shares[case] >= _WORTH_TIMING_ALONE:
                speedup = alone.time(case, kernel, variant).speedup or speedup
            update = Profile(kernel, self._host, sites={case.label: {variant: speedup}})
            self._record(update, save=bool(speedup))

    def _tasks(self) -> Iterator[tuple[str, Site, Mapping[str, float]]]:
        """Yield each kernel with a site of each of its tasks, and the speed-ups known there."""
        for kernel in self._kernels:
            for site in self._sites(kernel):
                yield kernel, site, self._profiles[kernel].sites.get(site.case.label, {})

    def _find_thresholds(self) -> None:
        """Give a kernel that has no threshold the size from which it won in this model."""
        for kernel in {update.kernel for update in self._updates}:
            own = [
                (s.size, max(known.values()))
                for k, s, known in self._tasks()
                if k == kernel and known
            ]
            results = [SizeResult(*each) for each in sorted(own) if each[1]]
            crossover = find_crossover(results)
            if crossover.threshold and not self._profiles[kernel].calibrated:
                values: dict[str, Value] = {MIN_SIZE: crossover.threshold}
                self._record(Profile(kernel, self._host, values, crossover=crossover))

    def _sites(self, kernel: str) -> list[Site]:
        """One site for each case that takes enough time to matter."""
        distinct = {site.case: site for site in self._space.sites[kernel]}
        return [site for case, site in distinct.items() if self._shares[case] >= _MIN_SHARE]

    def _record(self, update: Profile, *, save: bool = True) -> None:
        if save:
            self._updates.append(update)
        self._profiles[update.kernel] = self._profiles[update.kernel].merged(update)

    def _save(self) -> None:
        try:
            if self._updates:
                self._notices += self._cache.update(self._updates)
        except InputError as error:
            self._notices.append(f"{error} The next study will calibrate again.")

    def _timings(self, kernel: str) -> dict[str, dict[str, float]]:
        """Give the measured speed-ups, and judge unmeasured sites by the threshold."""
        profile = self._profiles[kernel]
        threshold = int(profile.active[MIN_SIZE])
        return {
            site.case.label: profile.sites.get(site.case.label)
            or {site.variants[0]: WIN if site.size >= threshold else 0}
            for site in self._sites(kernel)
        }

    def _initial_values(
        self, kernel: str, timings: Mapping[str, Mapping[str, float]]
    ) -> dict[str, Value]:
        profile = self._profiles[kernel]
        sizes = [s.size for s in self._sites(kernel) if max(timings[s.case.label].values()) >= WIN]
        if MIN_SIZE in profile.chosen:
            sizes = [size for size in sizes if size >= int(profile.values[MIN_SIZE])]
        if not sizes:
            return {}
        wanted: dict[str, Value] = {
            "": True,
            MIN_SIZE: min(sizes),
            VARIANT: variant_of(profile.active),
        }
        own = ((k, wanted.get(k.parameter)) for k in self._space.knobs if k.kernel == kernel)
        return {
            knob.name: value for knob, value in own if value is not None and value in knob.choices
        }

    def _initial_threads(self) -> dict[str, Value]:
        """Start on one thread when most of the time goes to nodes too small for several."""
        knob = next((k for k in self._space.free if k.option == _THREADS_KNOB), None)
        small = 0.0
        for case, share in self._shares.items():
            kernel = THREAD_OPERATORS.get(case.op_type, "threads.elementwise")
            small += share * (work(case) < int(self._profiles[kernel].active[MIN_SIZE]))
        return {knob.name: 1} if knob and small >= 1 / 2 else {}
