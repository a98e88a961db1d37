"""The product's own Optuna sampler: steps from the best trial in order of potential, then TPE.

Most knobs can only do harm, so a draw of all of them is nearly always a loser. The moves that
follow a rule are in `neighbours.py`.
"""

from __future__ import annotations

import itertools
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial

from autotune.objective.objective import MIN_GAIN
from autotune.space.knob import Knob
from autotune.space.precision import QUANTIZE, lacks_16_bits
from autotune.space.recipe import Recipe
from autotune.space.sites import SiteTimings, lost_in_its_layer
from autotune.space.space import Space
from autotune.spec import Value
from autotune.store.ranking import best_trial, pareto_front, promising
from autotune.store.records import Trial
from autotune.study.search import neighbours as moves
from autotune.study.search.initial_recipes import Values

# The attribute under which a trial of the sampler's study has its whole record.
RECORD = "record"
# TPE's draws in one turn, of which most may be known recipes.
_DRAWS = 10
_NOISE = 1.04
# With fewer trials than this, what TPE draws is hardly better than chance.
_STEPS_ONLY = 8
# How many of the best trial's knobs TPE draws anew: some gains need two changes at once.
_REDRAWN = (2, 3, 4, 6, 10)
# Each turn passes over the best trial's neighbours again, so this many recipes are kept.
_REMEMBERED = 2048


class InformedSampler(optuna.samplers.BaseSampler):
    """Samples only values that `is_new` accepts, and stops its study once there are none.

    `seeds` are the calibrated values. `placing` says that getting onto the target comes first.
    After each sample, `origin` names the rule that gave it.
    """

    def __init__(
        self,
        space: Space,
        seeds: Mapping[str, Value],
        is_new: Callable[[Values], bool],
        seed: int,
        max_changes: int | None = None,
        *,
        placing: bool = False,
        baseline_fit: bool = True,
        timings: SiteTimings | None = None,
    ) -> None:
        self._space = space
        self._seeds = dict(seeds)
        self._is_new = is_new
        self._timings = timings or {}
        self._recipe = lru_cache(_REMEMBERED)(
            lambda items: space.recipe(dict(items), self._timings)
        )
        self._max_changes = max_changes
        self._placing = placing
        self._baseline_fit = baseline_fit
        self._random = random.Random(seed)
        self._tpe = optuna.samplers.TPESampler(
            seed=seed % 2**32, n_startup_trials=5, multivariate=False, constant_liar=False
        )
        self._acting = [k for k in space.free if not space.negligible(k.name)]
        self._everything = moves.everything(space, {}, self._acting)
        self._turns = itertools.cycle(("step", "step", "tpe"))
        self._groups = deque([] if max_changes else [moves.minor_flags(space)])
        self.distributions = {knob.name: _distribution(knob) for knob in space.free}
        self.origin = ""

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        trials = [each.user_attrs[RECORD] for each in _recorded(study)]
        start = self.start(trials)
        for origin, source in self._sources(study, trial, trials, start):
            for values in source:
                reached = moves.toward(self._space, start, values, self._max_changes)
                if self._is_new(reached) and (origin == "sweep" or not self._lost(start, reached)):
                    self.origin = origin
                    return {k.name: reached.get(k.name, k.default) for k in self._space.free}
        study.stop()
        return {knob.name: knob.default for knob in self._space.free}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return self._tpe.sample_independent(study, trial, param_name, param_distribution)

    def start(self, trials: Sequence[Trial]) -> Values:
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
        if best is None or (self._baseline_fit and not promising(best)):
            return {}
        if self._max_changes or len(best.gains) > 1:
            return best.recipe.knobs
        # So would those from a best trial that is no faster than a part of its own recipe.
        own = best.recipe.knobs.items()
        parts = [
            t
            for t in trials
            if t.gain * _NOISE >= best.gain and t.recipe.knobs.items() <= own
            if not t.result.pruned and (t is best or self.is_current(t))
        ]
        return min(parts, key=lambda trial: len(trial.recipe.knobs)).recipe.knobs

    def recipe(self, values: Values) -> Recipe:
        """Give the recipe that some values come to."""
        return self._recipe(frozenset(values.items()))

    def is_current(self, trial: Trial) -> bool:
        """Tell whether its knobs still give its recipe, as they may not once layers are tuned."""
        return self.recipe(trial.recipe.knobs).key == trial.recipe.key

    def _lost(self, start: Values, values: Values) -> bool:
        """Tell whether a move cannot be built, or gives a layer a kernel that lost its timing."""
        before, after = self.recipe(start), self.recipe(values)
        new = {site: each for site, each in after.sites.items() if before.sites.get(site) != each}
        lost = lost_in_its_layer(new, self._space.sites, self._timings)
        return lost or lacks_16_bits(after.transforms.get(QUANTIZE, {}))

    def _sources(
        self, study: optuna.Study, trial: FrozenTrial, trials: Sequence[Trial], start: Values
    ) -> Iterator[tuple[str, Iterable[Values]]]:
        """Yield who may propose, by origin, in the order of this turn."""
        space, most = self._space, self._max_changes
        tries = Counter(item for each in _recorded(study) for item in each.params.items())
        yield "step", moves.steps(space, start, self._seeds, tries, first_pass=True)
        yield "group", self._screened(start, trials)
        draws = self._draws(study, trial, start)
        if len(trials) >= _STEPS_ONLY and next(self._turns) == "tpe":
            yield "tpe", draws
        yield "step", moves.steps(space, start, self._seeds, tries)
        yield "tpe", draws
        if most:
            yield "sweep", moves.around(start, space.free, most)
        else:
            near = moves.around(start, self._acting, 2)
            yield "sweep", (values for values in near if not self._lost(start, values))
            yield "sweep", self._everything

    def _screened(self, start: Values, trials: Sequence[Trial]) -> Iterator[Values]:
        """Switch minor flags all at once, and a group that made a difference again in halves."""
        gains = {frozenset(trial.recipe.knobs.items()): trial.gain for trial in trials}
        before = gains.get(frozenset(start.items()), 1.0)
        while self._groups:
            if group := self._groups[0]:
                yield start | group
            self._groups.popleft()
            after = gains.get(frozenset(self._space.changed(start | group).items()), before)
            if len(group) > 1 and not before / MIN_GAIN <= after <= before * MIN_GAIN:
                items, half = [*group.items()], len(group) // 2
                self._groups += dict(items[:half]), dict(items[half:])

    def _draws(self, study: optuna.Study, trial: FrozenTrial, start: Values) -> Iterator[Values]:
        space = self._space
        for _ in range(_DRAWS * (len(space.free) > 1)):
            values = space.settled(start)
            active = [k for k in space.free if k.name in values and not space.negligible(k.name)]
            count = min(len(active), self._random.choice(_REDRAWN))
            chosen = {knob.name for knob in self._random.sample(active, count)}
            for knob in space.free:
                woken = knob.name not in values and knob.name in space.settled(values)
                if knob.name in chosen or woken:
                    distribution = self.distributions[knob.name]
                    drawn = self.sample_independent(study, trial, knob.name, distribution)
                    values[knob.name] = moves.nearest(knob, drawn)
            yield values


def _recorded(study: optuna.Study) -> list[FrozenTrial]:
    return [each for each in study.get_trials(deepcopy=False) if RECORD in each.user_attrs]


def _distribution(knob: Knob) -> BaseDistribution:
    if knob.type != "int":
        return CategoricalDistribution(knob.choices)
    low, high = int(knob.choices[0]), int(knob.choices[-1])
    return IntDistribution(low, high, log=low >= 1)
