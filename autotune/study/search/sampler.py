"""Proposing recipes: the initial recipes, then TPE in turn with single steps from the best trial.

A proposal is never one that was finished. TPE learns from a copy of the trials in memory, so the
draws that are thrown away cost no storage. The moves that follow a rule are in `neighbours.py`.
A sampler that the user chose takes TPE's place, and every second turn.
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

from autotune.measure.clock import Clock
from autotune.space.knob import Knob
from autotune.space.recipe import Recipe
from autotune.space.sites import SiteTimings
from autotune.space.space import Space
from autotune.spec import Value
from autotune.store.ranking import best_trial, pareto_front, promising
from autotune.store.records import Trial
from autotune.study.search import neighbours as moves
from autotune.study.search.chosen_sampler import ChosenSampler
from autotune.study.search.initial_recipes import Values

QUEUED = "queued"
_DRAWS = 40
_RETRIES = 2
_NOISE = 1.04
# With fewer trials than this, what TPE draws is hardly better than chance.
_STEPS_ONLY = 8
# How many of the best trial's knobs TPE draws anew. Most knobs can only do harm, so a draw of
# all of them is nearly always a loser, but gains that need two changes at once do occur.
_REDRAWN = (2, 3, 4, 6, 10)


@dataclass(frozen=True)
class Proposal:
    """A recipe, who proposed it, and its parameters as Optuna shows them."""

    recipe: Recipe
    origin: str
    params: Values


class Sampler:
    """Proposes each distinct recipe of a space once, and again only if it was interrupted."""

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
        sampler: str | None = None,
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
        self._everything = moves.everything(space, {}, space.free)
        self._turns = itertools.cycle(("step", "step", "tpe"))
        self.distributions = {knob.name: _distribution(knob) for knob in space.free}
        self._chosen = (
            ChosenSampler(sampler, seed, self.distributions, objectives) if sampler else None
        )
        # The key of the recipe that the chosen sampler proposed, until it is told the result.
        self._awaited = ""

    def propose(
        self,
        trials: Sequence[Trial],
        clock: Clock,
        building: Collection[str] = (),
        *,
        baseline_fit: bool = True,
    ) -> Proposal | None:
        """Return a recipe that is new or was cut short, or None once there is none.

        `building` are the keys of the recipes that other processes are about to try.
        """
        space, most = self._space, self._max_changes
        self._learn(trials)
        taken = {*building, *(trial.recipe.key for trial in trials if trial.running)}
        if again := self._interrupted(trials, taken):
            return Proposal(again.recipe, again.origin, self._params(again.recipe))
        # If another process died over a build, its recipe is due again.
        self._queue.extend(self._put_off.pop(key) for key in self._put_off.keys() - set(building))
        start = self._start(trials, baseline_fit=baseline_fit)
        sweep = moves.around(space, start, most) if most else self._everything
        for origin, source in (*self._sources(trials, start), ("sweep", sweep)):
            for values in source:
                # A sweep can pass very many values that all come to known recipes.
                clock.check()
                recipe = space.recipe(moves.toward(space, start, values, most), self._timings)
                if (key := recipe.key) in building:
                    self._put_off[key] = values
                elif key not in self._seen and key not in taken:
                    self._seen.add(key)
                    return Proposal(recipe, origin, self._params(recipe))
        return None

    def _sources(
        self, trials: Sequence[Trial], start: Values
    ) -> list[tuple[str, Iterable[Values]]]:
        """List who may propose, by origin, in the order of this turn."""
        follow_ups, queued = (QUEUED, self._follow_ups(trials)), (QUEUED, self._queued())
        steps = "step", moves.steps(self._space, start, self._seeds, self._tries)
        if chosen := self._chosen:
            draws = chosen.name, self._asked(chosen, trials)
            if trials and trials[-1].origin != chosen.name:
                return [follow_ups, draws, queued, steps]
        else:
            draws = "tpe", self._draws(start)
            if len(self._learned) >= _STEPS_ONLY and next(self._turns) == "tpe":
                return [follow_ups, queued, draws, steps]
        return [follow_ups, queued, steps, draws]

    def _interrupted(self, trials: Sequence[Trial], taken: Collection[str]) -> Trial | None:
        """Find a trial that was cut short and is due again."""
        for trial in trials:
            if trial.result.status == "interrupted" and trial.number not in self._retried:
                self._retried.add(trial.number)
                alike = [t for t in trials if t.recipe == trial.recipe]
                # A recipe that is cut short again and again may be what kills its worker.
                due = len(alike) <= _RETRIES and not any(t.finished for t in alike)
                if due and trial.recipe.key not in taken:
                    return trial
        return None

    def _start(self, trials: Sequence[Trial], *, baseline_fit: bool) -> Values:
        """Choose the values that steps and draws set out from."""
        points, best = pareto_front(trials), best_trial(trials)
        # With several objectives, half of the effort goes to the rest of the front.
        if len(points) > 1 and not self._max_changes and self._random.random() < 0.5:
            return self._random.choice(points).recipe.knobs
        # A model that is on the target but wrong is nearer the goal than one that is hardly on it.
        furthest = max(trials, key=lambda trial: trial.offload, default=None)
        if furthest and furthest.offload > 2 * (best.offload if best else 0) and self._placing:
            return furthest.recipe.knobs
        # Steps from a trial that gained nothing would all carry its useless settings.
        if best is None or (baseline_fit and not promising(best)):
            return {}
        if self._max_changes or len(best.gains) > 1:
            return best.recipe.knobs
        # So would those from a best trial that is no faster than a part of its own recipe.
        own = best.recipe.knobs.items()
        parts = [
            t for t in trials if t.gain * _NOISE >= best.gain and t.recipe.knobs.items() <= own
        ]
        return min(parts, key=lambda trial: len(trial.recipe.knobs)).recipe.knobs

    def _follow_ups(self, trials: Sequence[Trial]) -> Iterator[Values]:
        """Answer what the trials have shown, ahead of the next opening."""
        last = next((trial for trial in reversed(trials) if trial.finished), None)
        if last and last.origin == QUEUED:
            yield from moves.safer(self._space, last)
        yield from moves.closing(self._space, trials)

    def _queued(self) -> Iterator[Values]:
        """An opening stays until it gives nothing new: `--max-changes` may take it in parts."""
        while self._queue:
            yield self._queue[0]
            self._queue.popleft()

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
            if self._chosen and trial.recipe.key == self._awaited:
                self._awaited = ""
                self._chosen.tell(trial.gains)
                continue
            (self._chosen.study if self._chosen else self._memory).add_trial(
                create_trial(
                    state=TrialState.COMPLETE if trial.gain else TrialState.PRUNED,
                    values=trial.gains or None,
                    params=params,
                    distributions={name: self.distributions[name] for name in params},
                )
            )

    def _asked(self, chosen: ChosenSampler, trials: Sequence[Trial]) -> Iterator[Values]:
        """Draw every knob. A recipe whose result is known is answered at once."""
        known = {trial.recipe.key: trial.gains for trial in trials if trial.finished}
        known[Recipe().key] = (1.0,) * len(chosen.study.directions)
        for _ in range(_DRAWS):
            self._awaited = ""
            if (drawn := chosen.ask()) is None:
                return
            values = {k.name: moves.nearest(k, drawn[k.name]) for k in self._space.free}
            if (key := self._space.recipe(values, self._timings).key) in known:
                chosen.tell(known[key])
            else:
                self._awaited = key
                yield values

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
                    values[knob.name] = moves.nearest(knob, drawn)
            yield values


def _distribution(knob: Knob) -> BaseDistribution:
    if knob.type != "int":
        return CategoricalDistribution(knob.choices)
    low, high = int(knob.choices[0]), int(knob.choices[-1])
    return IntDistribution(low, high, log=low >= 1)
