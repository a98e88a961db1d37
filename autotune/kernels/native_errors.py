"""Sharing an error budget among native layers.

Rounding errors are independent, so their squares add up. A site adds its schedule's estimated
error times its own sensitivity, which is measured for groups of sites by rounding only those.
Each site then takes the schedule with the least time plus a price times its squared error, at the
lowest price that meets the budget.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from statistics import geometric_mean, median

from autotune.kernels.native_times import Task
from autotune.native.schedule import PAIRING, Schedule

# The error of a model under some schedules, as a share of the limit. Other sites are in float.
Measure = Callable[[Mapping[str, Schedule]], float]

_BISECTIONS = 40
# Prices are sought within so many powers of ten of the one at which time and error weigh alike.
_PRICE_RANGE = 12
# A group that measures as harmless still counts for this share of a usual one.
_LEAST_SENSITIVITY = 0.01
# From the squared error on a typical feed to that on the worst; more only if all checks show it.
_USUAL_CORRECTION, _MOST_CORRECTION = 2.0, 50.0
# Until a check passes, each one that fails makes the next so much more cautious.
_BACKOFF = 1.6
# A squared error beyond which a group gets no higher priority for being larger still.
_MAX_SQUARED_ERROR = 4.0
# Schedules that take this much of their budget are not worth improving on.
_WELL_USED = 0.75
# Halves whose squared errors for each second saved differ by this factor were well divided.
_UNEVEN = 10.0


class ErrorBudget:
    """Learns the sites' sensitivities to the formats that are `lossy`, or to the others.

    `order` has the sites as they follow each other in the model. Nothing is rounded to save less
    than the share `least_saving` of their time.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        order: Iterable[str] = (),
        *,
        lossy: bool,
        least_saving: float = 0,
    ) -> None:
        self._least_saving = least_saving
        self._lossy = lossy
        own = {site: task for task in tasks for site in task.sites}
        self._tasks = {site: own[site] for site in (*order, *own) if site in own}
        self._fastest = {site: task.fastest(lossy=lossy) for site, task in self._tasks.items()}
        self._groups: dict[tuple[str, ...], float] = {}
        # The groups that are to be halved by their kinds of layer, and not by depth.
        self._by_kind: set[tuple[str, ...]] = set()
        self._first_correction = _USUAL_CORRECTION
        self._inner: tuple[str, ...] = ()
        self._floor = 0.0
        # Whether any schedules that the estimates chose were seen to keep to their budget.
        self.passed = False
        # For each set of schedules that was checked: its error as the groups add up, and as it was.
        self._checks: list[tuple[dict[str, Schedule], float, float]] = []
        # Schedules that the estimates did not choose, each with its measured error.
        self._others: list[tuple[dict[str, Schedule], float]] = []

    def start(self, measure: Measure) -> None:
        """Measure the model in float and at its fastest.

        A layer that reads raw pixels often causes most of the error, so those start apart.
        """
        self._floor = measure({})
        rounded = [site for site, each in self._fastest.items() if self._square(site, each)]
        raw = tuple(site for site in rounded if self._tasks[site].layer.gathers)
        self._inner = tuple(site for site in rounded if site not in raw)
        self._groups = {g: self._measured(measure, g) for g in (raw, self._inner) if g}

    def measure_inner(self, measure: Measure) -> None:
        """Measure the layers but those of raw pixels again, after a change to how they round."""
        if self._inner:
            self._groups[self._inner] = self._measured(measure, self._inner)

    def fastest_error(self, *, inner: bool = False) -> float:
        """Estimate the error at the fastest schedules, of all sites or of the `inner` ones."""
        return self.error({s: self._fastest[s] for s in (self._inner if inner else self._fastest)})

    def refine(self, measure: Measure) -> bool:
        """Halve the group whose error times its saving is largest; False if none is left."""
        priorities = {
            g: min(error, _MAX_SQUARED_ERROR) * self._saving(g)
            for g, error in self._groups.items()
            if len(g) > 1
        }
        if not any(priority > 0 for priority in priorities.values()):
            return False
        group = max(priorities, key=priorities.__getitem__)
        by_kind = group in self._by_kind
        halves = self._halves(group, by_kind=by_kind)
        self._groups |= {half: self._measured(measure, half) for half in halves}
        del self._groups[group]
        # Some models are sensitive in their early layers, and others in one kind of layer.
        (a, a_saves), (b, b_saves) = ((self._groups[half], self._saving(half)) for half in halves)
        less, more = sorted((a * b_saves, b * a_saves))
        if by_kind == (more > _UNEVEN * less):
            self._by_kind.update(halves)
        return True

    def expect_tail(self, ratio: float) -> None:
        """Start from the `ratio` that was seen between a check's error and the typical one."""
        self._first_correction = min(max(ratio**2, _USUAL_CORRECTION), _MOST_CORRECTION)

    def check(self, budget: float, measure: Measure) -> bool:
        """Measure what the estimates choose for a budget; False once that teaches nothing more."""
        schedules = self._estimated(budget)
        if any(schedules == earlier for earlier, _, _ in self._checks):
            return False
        expected, error = (
            (self.error(schedules) ** 2 - self._floor**2) / self._correction,
            measure(schedules),
        )
        self._checks.append((schedules, expected, error))
        self.passed |= error <= budget
        return not _WELL_USED * budget < error <= budget

    def check_known(self, known: Mapping[str, Schedule], budget: float, measure: Measure) -> None:
        """Measure the fastest schedules that round no more than the `known`, with pairs or not.

        On an input of large values, errors hardly follow their estimates. So the estimates may rule
        out schedules that pass.
        """
        for slack in (max(PAIRING.values()) ** 2, 1):
            like = {
                site: self._fastest_within(site, slack * self._square(site, known[site]))
                for site in self._tasks
            }
            new = all(like != earlier for earlier, _ in self._others)
            if new and self._seconds(like) < self._seconds(self.within(budget)):
                self._others.append((like, measure(like)))

    def _fastest_within(self, site: str, square: float) -> Schedule:
        options = self._tasks[site].options(lossy=self._lossy)
        return min((s for s in options if self._square(site, s) <= square), key=options.__getitem__)

    @property
    def _correction(self) -> float:
        """One check can be far off by chance, so all are averaged, once one has passed."""
        ratios = [(error**2 - self._floor**2) / sum for _, sum, error in self._checks if sum > 0]
        if ratios and not self.passed:
            return max(ratios[-1], 1 / _MOST_CORRECTION) * _BACKOFF ** (len(ratios) - 1)
        most = max(_MOST_CORRECTION, min(ratios, default=0))
        bounded = [min(max(ratio, 1 / _MOST_CORRECTION), most) for ratio in ratios]
        return geometric_mean(bounded or [self._first_correction])

    def error(self, schedules: Mapping[str, Schedule]) -> float:
        """Estimate the error under some schedules."""
        weights = self._sensitivities()
        squares = (weights[site] * self._square(site, each) for site, each in schedules.items())
        return math.sqrt(self._floor**2 + sum(squares))

    def within(self, budget: float) -> dict[str, Schedule]:
        """Choose the fastest schedules within a share of the limit, or else those in float."""
        measured = [*((each, error) for each, _, error in self._checks), *self._others]
        failed = [each for each, error in measured if error > budget]
        passed = [each for each, error in measured if error <= budget]
        estimates = map(self._estimated, (budget, budget / 2, budget / 8))
        estimate = next((each for each in estimates if each not in failed), None)
        exact = self._estimated(0)
        best = min([estimate or exact, *passed], key=self._seconds)
        gains = self._seconds(best) <= (1 - self._least_saving) * self._seconds(exact)
        return best if gains else exact

    def _seconds(self, schedules: Mapping[str, Schedule]) -> float:
        tasks = ((self._tasks[site], each) for site, each in schedules.items())
        return sum(task.seconds.get(each, math.inf) / len(task.sites) for task, each in tasks)

    def _estimated(self, budget: float) -> dict[str, Schedule]:
        weights, room = self._sensitivities(), budget**2 - self._floor**2
        costs = {
            site: [
                (seconds / len(task.sites), weights[site] * self._square(site, each), each)
                for each, seconds in task.options(lossy=self._lossy).items()
                if not each.rounds(task.layer) or (room > 0 and self._groups)
            ]
            for site, task in self._tasks.items()
        }

        def at(price: float) -> list[tuple[float, float, Schedule]]:
            return [min(own, key=lambda cost: cost[0] + price * cost[1]) for own in costs.values()]

        best = at(0)
        if sum(cost[1] for cost in best) > room > 0:
            scale, low, high = (
                sum(cost[0] for cost in best) / room,
                -_PRICE_RANGE,
                float(_PRICE_RANGE),
            )
            for _ in range(_BISECTIONS):
                middle = (low + high) / 2
                fits = sum(cost[1] for cost in at(scale * 10**middle)) <= room
                low, high = (low, middle) if fits else (middle, high)  # type: ignore[assignment]
            best = _with_room_used(at(scale * 10**high), at(scale * 10**low), room)
        return {site: cost[2] for site, cost in zip(costs, best, strict=True)}

    def _halves(self, group: tuple[str, ...], *, by_kind: bool) -> list[tuple[str, ...]]:
        """Divide a group between its labels or else its sites, where each side saves alike."""
        labels: dict[str, list[str]] = {}
        for site in group:
            labels.setdefault(self._tasks[site].label, []).append(site)
        parts = [*labels.values()] if by_kind and len(labels) > 1 else [[site] for site in group]
        *saved, whole = accumulate(map(self._saving, parts))
        count = 1 + min(range(len(saved)), key=lambda index: abs(saved[index] - whole / 2))
        first = {site for part in parts[:count] for site in part}
        return [tuple(site for site in group if (site in first) == side) for side in (True, False)]

    def _measured(self, measure: Measure, group: Collection[str]) -> float:
        return max(measure({site: self._fastest[site] for site in group}) ** 2 - self._floor**2, 0)

    def _saving(self, group: Collection[str]) -> float:
        tasks = [(self._tasks[site], self._fastest[site]) for site in group]
        return sum((t.seconds[t.usual] - t.seconds[fast]) / len(t.sites) for t, fast in tasks)

    def _square(self, site: str, schedule: Schedule) -> float:
        layer = self._tasks[site].layer
        return schedule.error(layer) ** 2 if schedule.rounds(layer) else 0

    def _sensitivities(self) -> dict[str, float]:
        """A site that was in no group counts as the most sensitive one."""
        own = {g: sum(self._square(site, self._fastest[site]) for site in g) for g in self._groups}
        usual = median([error / own[group] for group, error in self._groups.items()] or [0])
        correction = self._correction
        found = {
            site: correction * max(error / own[group], _LEAST_SENSITIVITY * usual)
            for group, error in self._groups.items()
            for site in group
        }
        return dict.fromkeys(self._tasks, max(found.values(), default=0)) | found


def _with_room_used(
    safe: Sequence[tuple[float, float, Schedule]],
    bold: Sequence[tuple[float, float, Schedule]],
    room: float,
) -> list[tuple[float, float, Schedule]]:
    """Sites that are alike all switch at one price, so only some of them may fit."""
    chosen, left = list(safe), room - sum(cost[1] for cost in safe)
    for index, cost in enumerate(bold):
        if (more := cost[1] - chosen[index][1]) <= left:
            chosen[index], left = cost, left - more
    return chosen
