"""Kernel calibration for one study: its own site shapes first, then thresholds, then threads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from autotune.builder.processes import Processes
from autotune.errors import InputError
from autotune.kernels.cache import Cache, Host, Profile
from autotune.kernels.ladders import THREAD_OPERATORS, measure_crossover, work
from autotune.kernels.schema import MIN_SIZE, THREADED, VARIANT, variant_of
from autotune.kernels.timer import KernelTimer
from autotune.measure.clock import OutOfTime
from autotune.model.case import Case
from autotune.space.evidence import Site
from autotune.space.sites import WIN
from autotune.space.space import Space
from autotune.spec import Value

# Sites that together take less of a run than this cannot change the result.
_MIN_SHARE = 0.004
# From this share on, choosing the second-best variant costs something.
_HOT_SHARE = 0.05
# Variants differ by less than this, so a kernel whose first loses by more has lost.
_CLEAR_LOSS = 0.7
_THREADS_KNOB = "intra_op_num_threads"


@dataclass(frozen=True)
class KernelCalibration:
    """The result for the search: knob values to start from, and each site's speed-ups."""

    values: dict[str, Value] = field(default_factory=dict)
    timings: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    measured: int = 0
    cached: int = 0
    complete: bool = True
    notices: tuple[str, ...] = ()


class KernelCalibrator:
    """Measures what the cache lacks for a model, for as long as the clock allows."""

    def __init__(
        self, processes: Processes, space: Space, shares: Mapping[str, float], host: Host
    ) -> None:
        self._processes = processes
        self._space = space
        self._host = host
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
        for site in {s.id: s for sites in space.sites.values() for s in sites}.values():
            self._shares[site.case] += shares.get(site.id, 0)

    def run(self) -> KernelCalibration:
        """Calibrate, save what was measured, and return the result."""
        wanted = list(self._site_timings())
        cached = sum(self._speedup(*timing) is not None for timing in wanted)
        complete = False
        try:
            with KernelTimer(self._processes, self._host.threads) as timer, suppress(OutOfTime):
                for kernel, site, variant in wanted:
                    self._time_site(timer, kernel, site, variant)
                for kernel in self._needing_thresholds():
                    self._record(measure_crossover(timer, kernel, self._host))
                complete = self._processes.clock.remaining() > 0
        finally:
            self._save()
        timings = {kernel: self._timings(kernel) for kernel in self._kernels}
        values = self._initial_threads()
        for kernel in self._kernels:
            values |= self._initial_values(kernel, timings[kernel])
        return KernelCalibration(
            values, timings, len(self._updates), cached, complete, tuple(self._notices)
        )

    def _sites(self, kernel: str) -> list[Site]:
        """One site for each case that takes enough time to matter."""
        distinct = {site.case: site for site in self._space.sites[kernel]}
        return [site for case, site in distinct.items() if self._shares[case] >= _MIN_SHARE]

    def _site_timings(self) -> Iterator[tuple[str, Site, str]]:
        """Order the work so that running out of time loses the least: hot cases first."""
        for case in sorted(self._shares, key=lambda case: -self._shares[case]):
            for kernel in self._kernels:
                for site in self._sites(kernel):
                    if site.case == case:
                        yield from ((kernel, site, variant) for variant in site.variants)

    def _speedup(self, kernel: str, site: Site, variant: str) -> float | None:
        return self._profiles[kernel].sites.get(site.case.label, {}).get(variant)

    def _time_site(self, timer: KernelTimer, kernel: str, site: Site, variant: str) -> None:
        first = self._speedup(kernel, site, site.variants[0])
        known = self._speedup(kernel, site, variant) is not None
        if not known and not (first and first < _CLEAR_LOSS) and timer.fits(site.case):
            hot = self._shares[site.case] >= _HOT_SHARE
            speedup = timer.time(site.case, kernel, variant, precise=hot).speedup
            update = Profile(kernel, self._host, sites={site.case.label: {variant: speedup}})
            self._record(update, save=bool(speedup))  # A failure counts for this study only.

    def _needing_thresholds(self) -> Iterator[str]:
        """A threshold matters where a site won, or could not be measured."""
        threaded = any(knob.option == _THREADS_KNOB for knob in self._space.free)
        for kernel, profile in list(self._profiles.items()):
            if profile.calibrated:
                continue
            if kernel in THREADED:
                wanted = threaded
            else:
                measured = (profile.sites.get(site.case.label) for site in self._sites(kernel))
                wanted = any(not each or max(each.values()) >= WIN for each in measured)
            if wanted:
                yield kernel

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
        return {knob.name: 1} if knob and small >= sum(self._shares.values()) / 2 else {}
