"""Proposing recipes: the openings, then TPE in turn with single steps from the leader.

A proposal is never one that was tried. TPE learns from a copy of the trials in memory, so the
draws that are thrown away cost no storage.
"""

from __future__ import annotations

import itertools
import random
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from autotune.measure.deadline import Deadline
from autotune.space.knob import Knob
from autotune.space.recipe import Recipe
from autotune.space.sites import ALL, SiteTimings
from autotune.space.space import Space
from autotune.spec import Value
from autotune.store.records import Trial
from autotune.study.openings import Values
from autotune.study.ranking import front, leader, promising

QUEUED = "queued"
# As a constraint value: a quarter of the limit. Errors on new feeds have a long tail.
_NEAR_THE_LIMIT = -0.75
_DRAWS = 40
_RETRIES = 2
_NOISE = 1.04
# With fewer trials than this, what TPE draws is hardly better than chance.
_STEPS_ONLY = 8
# How many of the leader's knobs TPE draws anew. Most knobs can only do harm, so a draw of
# all of them is nearly always a loser, but gains that need two changes at once do occur.
_REDRAWN = (2, 3, 4, 6, 10)


@dataclass(frozen=True)
class Proposal:
    """A recipe, who proposed it, and its parameters as Optuna shows them."""

    recipe: Recipe
    origin: str
    params: Values


class Sampler:
    """Proposes each distinct recipe of a space at most once."""

    def __init__(
        self,
        space: Space,
        timings: SiteTimings,
        seeds: Mapping[str, Value],
        queue: Iterable[Values],
        seed: int,
        objectives: int = 1,
        max_changes: int | None = None,
        *,
        placing: bool = False,
    ) -> None:
        self._placing = placing
        self._max_changes = max_changes
        self._space = space
        self._timings = timings
        self._seeds = dict(seeds)
        self._queue = deque(queue)
        self._random = random.Random(seed)
        self._tpe = optuna.samplers.TPESampler(
            seed=seed % 2**32, n_startup_trials=5, multivariate=False, constant_liar=False
        )
        self._memory = optuna.create_study(directions=["maximize"] * objectives, sampler=self._tpe)
        self._learned: set[int] = set()
        self._retried: set[int] = set()
        self._put_off: dict[str, Values] = {}
        self._seen = {Recipe().key}
        self._tries: Counter[tuple[str, Value]] = Counter()
        self._everything = self._enumerate({}, space.free)
        self._turns = itertools.cycle(("step", "step", "tpe"))
        self.distributions = {knob.name: _distribution(knob) for knob in space.free}

    def propose(
        self,
        trials: Sequence[Trial],
        deadline: Deadline,
        building: Collection[str] = (),
        *,
        baseline_fit: bool = True,
    ) -> Proposal | None:
        """Return a recipe that was not tried, or None once there is none.

        `building` are the keys of the recipes that other processes are about to try.
        """
        self._learn(trials)
        taken = {*building, *(trial.recipe.key for trial in trials if trial.running)}
        for trial in trials:
            if trial.result.status == "interrupted" and trial.number not in self._retried:
                self._retried.add(trial.number)
                alike = [t for t in trials if t.recipe == trial.recipe]
                # A recipe that is cut short again and again may be what kills its worker.
                due = len(alike) <= _RETRIES and not any(t.finished for t in alike)
                if due and trial.recipe.key not in taken:
                    return Proposal(trial.recipe, trial.origin, self._params(trial.recipe))
        # If another process died over a build, its recipe is due again.
        self._queue.extend(self._put_off.pop(key) for key in self._put_off.keys() - set(building))
        start = self._start(trials, baseline_fit=baseline_fit)
        sources = {
            QUEUED: itertools.chain(self._safer(trials), self._closing(trials), self._queued()),
            "step": self._steps(start),
            "tpe": self._draws(start),
        }
        if len(self._learned) >= _STEPS_ONLY and next(self._turns) == "tpe":
            sources["step"] = sources.pop("step")
        sweep = self._around(start) if self._max_changes else self._everything
        for origin, source in (*sources.items(), ("sweep", sweep)):
            for values in source:
                # A sweep can pass very many values that all come to known recipes.
                deadline.check()
                recipe = self._space.recipe(self._toward(start, values), self._timings)
                if (key := recipe.key) in building:
                    self._put_off[key] = values
                elif key not in self._seen and key not in taken:
                    self._seen.add(key)
                    return Proposal(recipe, origin, self._params(recipe))
        return None

    def _start(self, trials: Sequence[Trial], *, baseline_fit: bool) -> Values:
        """Choose the values that steps and draws set out from."""
        points, best = front(trials), leader(trials)
        # With several objectives, half of the effort goes to the rest of the front.
        if len(points) > 1 and not self._max_changes and self._random.random() < 0.5:
            return self._random.choice(points).recipe.knobs
        # A model that is on the target but wrong is nearer the goal than one that is hardly on it.
        furthest = max(trials, key=_offload, default=None)
        if furthest and _offload(furthest) > 2 * (_offload(best) if best else 0) and self._placing:
            return furthest.recipe.knobs
        # Steps from a trial that gained nothing would all carry its useless settings.
        if best is None or (baseline_fit and not promising(best)):
            return {}
        if self._max_changes or len(best.gains) > 1:
            return best.recipe.knobs
        # So would those from a leader that is no faster than a part of its own recipe.
        own = best.recipe.knobs.items()
        parts = [
            t for t in trials if t.gain * _NOISE >= best.gain and t.recipe.knobs.items() <= own
        ]
        return min(parts, key=lambda trial: len(trial.recipe.knobs)).recipe.knobs

    def _queued(self) -> Iterator[Values]:
        """An opening stays until it gives nothing new: `--max-changes` may take it in parts."""
        while self._queue:
            yield self._queue[0]
            self._queue.popleft()

    def _toward(self, start: Values, values: Values) -> Values:
        """Make as many of the changes from `start` to `values` as `--max-changes` allows."""
        if self._max_changes is None:
            return values
        space, reached = self._space, start
        before, goal = space.changed(start), space.settled(values)
        for name in goal:
            after = space.changed(reached | {name: goal[name]})
            changes = {name for name, _ in before.items() ^ after.items()}
            if len(changes) <= self._max_changes:
                reached = after
        return reached

    def _around(self, start: Values) -> Iterator[Values]:
        for count in range(1, (self._max_changes or 0) + 1):
            for knobs in itertools.combinations(self._space.free, count):
                for values in itertools.product(*(knob.choices for knob in knobs)):
                    yield start | {k.name: value for k, value in zip(knobs, values, strict=True)}

    def _closing(self, trials: Sequence[Trial]) -> Iterator[Values]:
        """Answer the gap of the best placed trial with the knobs that its operators call for."""
        if (trial := _best_placed(trials)) is None or trial.result.placement is None:
            return
        now, left = trial.recipe.knobs, {gap.op_type for gap in trial.result.placement.gap}
        called = [
            knob
            for knob in self._space.free
            if knob.name not in now and left and {"*", *left}.intersection(knob.closes)
        ]
        moves = [self._switched_on(knob) for knob in called]
        # Two changes may be needed before anything moves, so all that agree go first.
        together = (m for k, m in zip(called, moves, strict=True) if not (k.kernel or k.lossy))
        yield now | {name: value for move in together for name, value in move.items()}
        yield from (now | move for move in moves)

    def _switched_on(self, knob: Knob) -> Values:
        """Switch a knob on; a kernel, at every site."""
        own = [k for k in self._space.free if knob.kernel and k.kernel == knob.kernel]
        widest = {k.name: ALL for k in own if ALL in k.choices}
        smallest = {k.name: k.choices[0] for k in own if k.parameter == "min_size"}
        other = [value for value in knob.choices if value != knob.default]
        return {knob.name: other[-1] if knob.first is None else knob.first} | widest | smallest

    def _params(self, recipe: Recipe) -> Values:
        settled = self._space.settled(recipe.knobs)
        return {name: value for name, value in settled.items() if name in self.distributions}

    def _learn(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            if trial.running or trial.number in self._learned:
                continue
            self._learned.add(trial.number)
            self._seen.add(trial.recipe.key)
            if not trial.finished:
                continue
            params = self._params(trial.recipe)
            self._tries.update(params.items())
            self._memory.add_trial(
                create_trial(
                    state=TrialState.COMPLETE if trial.gain else TrialState.PRUNED,
                    values=trial.gains or None,
                    params=params,
                    distributions={name: self.distributions[name] for name in params},
                )
            )

    def _safer(self, trials: Sequence[Trial]) -> Iterator[Values]:
        """Follow an exact opening that was over the limit, or near it, with a safer form."""
        last = next((trial for trial in reversed(trials) if trial.finished), None)
        if last and last.origin == QUEUED and last.result.errors and not last.recipe.lossy:
            now = self._space.settled(last.recipe.knobs)
            for knob in self._space.free:
                if knob.safer and knob.name in now and last.result.excess > _NEAR_THE_LIMIT:
                    higher = (value for value in knob.choices if int(value) > int(now[knob.name]))
                    yield from (now | {knob.name: value} for value in higher)

    def _steps(self, start: Values) -> Iterator[Values]:
        """Change one knob: first drop one of several kernels, then go to the least tried knob.

        Kernels were timed alone, and beside its neighbours one of them can lose.
        """
        now = self._space.settled(start)
        moves = [
            (knob, value)
            for knob in self._space.free
            if knob.name in now
            for value in _next_to(knob, now[knob.name])
        ]
        kernels = [k for k in self._space.free if k.kernel and now.get(k.name) is True]

        def order(move: tuple[Knob, Value]) -> tuple[int, int, int]:
            knob, value = move
            if len(kernels) > 1 and knob in kernels:
                return -1, 0, 0
            elsewhere = sum(self._tries[knob.name, v] for v in knob.choices if v != now[knob.name])
            return elsewhere, _rank(knob, value), self._tries[knob.name, value]

        moves.sort(key=order)
        for knob, value in moves:
            # A kernel that is switched on starts from its calibrated values.
            own = {k: v for k, v in self._seeds.items() if k not in now}
            yield own | now | {knob.name: value}
            if knob.kernel and value is True:
                # Even if it won at no site alone: whole-model trials decide.
                variants = (
                    k for k in self._space.free if k.kernel == knob.kernel and ALL in k.choices
                )
                yield own | now | {knob.name: value} | {k.name: ALL for k in variants}

    def _draws(self, start: Values) -> Iterator[Values]:
        blank = create_trial(state=TrialState.RUNNING)
        for _ in range(_DRAWS):
            values = self._space.settled(start)
            active = [knob for knob in self._space.free if knob.name in values]
            count = min(len(active), self._random.choice(_REDRAWN))
            chosen = {knob.name for knob in self._random.sample(active, count)}
            for knob in self._space.free:
                woken = knob.name not in values and knob.name in self._space.settled(values)
                if knob.name in chosen or woken:
                    distribution = self.distributions[knob.name]
                    drawn = self._tpe.sample_independent(
                        self._memory, blank, knob.name, distribution
                    )
                    values[knob.name] = _nearest(knob, drawn)
            yield values

    def _enumerate(self, values: Values, knobs: Sequence[Knob]) -> Iterator[Values]:
        """Walk the whole space, which is the only way to know that it is exhausted."""
        if not knobs:
            yield values
            return
        knob = knobs[0]
        for value in knob.choices if knob.active(values | self._space.pinned) else [knob.default]:
            yield from self._enumerate(values | {knob.name: value}, knobs[1:])


def _offload(trial: Trial) -> float:
    return trial.result.placement.offload if trial.result.placement else 0.0


def _best_placed(trials: Sequence[Trial]) -> Trial | None:
    """Prefer a trial that is right, then the most arithmetic on the target, then the earliest."""
    placed = (trial for trial in trials if trial.result.placement)
    return max(placed, key=lambda trial: (bool(trial.gains), _offload(trial)), default=None)


def _rank(knob: Knob, value: Value) -> int:
    """The graph before the session. Last come the details of kernels, which were calibrated."""
    if knob.kernel and knob.parameter and value != ALL:
        return 2
    return int(knob.stage == "session")


def _distribution(knob: Knob) -> BaseDistribution:
    if knob.type != "int":
        return CategoricalDistribution(knob.choices)
    low, high = int(knob.choices[0]), int(knob.choices[-1])
    return IntDistribution(low, high, log=low >= 1)


def _nearest(knob: Knob, drawn: Value) -> Value:
    if knob.type != "int":
        return drawn
    return min(knob.choices, key=lambda value: abs(int(value) - int(drawn)))


def _next_to(knob: Knob, value: Value) -> list[Value]:
    """A number steps to its neighbours; anything else, to every other value."""
    if knob.type != "int":
        return [other for other in knob.choices if other != value]
    index = knob.choices.index(_nearest(knob, value))
    return [other for other in knob.choices[max(index - 1, 0) : index + 2] if other != value]
