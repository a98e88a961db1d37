"""Asking an Optuna sampler for recipes, and telling it how they did.

Each process asks and tells on a study in memory, to which it adds the other processes' trials. A
draw is known to be new only once it is built, and one that is not should cost no storage.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import optuna
from optuna.trial import TrialState

from autotune.measure.clock import Clock
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import Recipe
from autotune.space.sites import SiteTimings
from autotune.space.space import Space
from autotune.spec import Value
from autotune.store.records import OUT_OF_TIME, QUEUED, Result, Trial
from autotune.store.store import tell
from autotune.study.search import neighbours as moves
from autotune.study.search.chosen_sampler import SamplerChoice, blamed, chosen_sampler
from autotune.study.search.initial_recipes import Values
from autotune.study.search.sampler import RECORD, InformedSampler

_RETRIES = 2
# The user's sampler may draw so many known recipes in a row. Then ours proposes one.
_DRAWS = 40
# What follows a trial of these origins depends only on whether it becomes the best.
_INDEPENDENT = ("step", "tpe", "sweep")


@dataclass(frozen=True)
class Proposal:
    """A recipe, who proposed it, and its parameters as Optuna shows them."""

    recipe: Recipe
    origin: str
    params: Values


class _Study(optuna.Study):
    """A sampler that has no more to try calls `stop`, which Optuna allows only in `optimize`."""

    stopped = False

    def stop(self) -> None:
        self.stopped = True


class Proposer:
    """Proposes each distinct recipe of a space once, and again only if it was interrupted.

    The `queue` of informed recipes goes first. Then the user's `sampler` draws, or else ours.
    """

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
        baseline_fit: bool = True,
        sampler: SamplerChoice | None = None,
    ) -> None:
        self._space = space
        self._queue = deque(queue)
        self._max_changes = max_changes
        self._ours = InformedSampler(
            *(space, seeds, self._is_new, seed, max_changes),
            placing=placing,
            baseline_fit=baseline_fit,
            timings=timings,
        )
        self.distributions = self._ours.distributions
        self._name, chosen = chosen_sampler(sampler, seed) if sampler else ("", self._ours)
        storage = optuna.storages.InMemoryStorage()
        optuna.create_study(storage=storage, study_name="", directions=["maximize"] * objectives)
        self.study = _Study("", storage, chosen)
        self._asked: dict[str, optuna.Trial] = {}
        self._learned: set[int] = set()
        self._retried: set[int] = set()
        self._put_off: dict[str, Values] = {}
        self._seen = {Recipe().key}
        self._clock, self._building = Clock(), set[str]()

    def propose(
        self, trials: Sequence[Trial], clock: Clock, building: Collection[str] = ()
    ) -> Proposal | None:
        """Return a recipe that is new or was cut short, or None once there is none.

        `building` are the keys of the recipes that other processes are about to try.
        """
        self._clock, self._building = clock, set(building)
        self._learn(trials)
        taken = {*building, *(trial.recipe.key for trial in trials if trial.running)}
        if again := self._interrupted(trials, taken):
            return Proposal(again.recipe, again.origin, self._params(again.recipe))
        # If another process died over a build, its recipe is due again.
        self._queue.extend(self._put_off.pop(key) for key in self._put_off.keys() - set(building))
        start = self._ours.start(trials) if self._max_changes else {}
        for values in self._next_informed(trials):
            if self._is_new(values := moves.toward(self._space, start, values, self._max_changes)):
                return self._proposal(*self._ask(values), QUEUED)
        if self._name and (drawn := self._drawn(trials, start)):
            return drawn
        # Only our own sampler can tell that a space is exhausted.
        chosen, stopped = self.study.sampler, self.study.stopped
        self.study.sampler, self.study.stopped = self._ours, False
        asked, values = self._ask()
        exhausted = self.study.stopped or not self._space.free
        self.study.sampler, self.study.stopped = chosen, stopped
        if exhausted:
            self._tell(asked, None)
            return None
        return self._proposal(asked, values, self._ours.origin)

    def can_look_ahead(self, current: Proposal) -> bool:
        """Tell whether the next proposal seldom depends on this one's result."""
        return current.origin in _INDEPENDENT and not (self._name or self._max_changes)

    def withdraw(self, proposal: Proposal) -> bool:
        """Take back a proposal that was not tried, unless a sweep would never come to it again."""
        if proposal.origin != "sweep":
            self._seen.discard(proposal.recipe.key)
        return proposal.origin != "sweep"

    def informed(self, wanted: Iterable[Values], trials: Sequence[Trial]) -> Proposal | None:
        """Propose the first of these values whose recipe has not been tried."""
        self._learn(trials)
        values = next(filter(self._is_new, wanted), None)
        return None if values is None else self._proposal(*self._ask(values), QUEUED)

    def safer(self, trials: Sequence[Trial]) -> Iterator[Values]:
        """Give safer forms of the last trial, if it was an informed one and too near the limit."""
        done = [trial for trial in reversed(trials) if trial.finished]
        if done and (last := done[0]).origin == QUEUED and self._ours.is_current(last):
            mode = last.recipe.knobs.get(QUANTIZE)
            misses = takewhile(
                lambda t: t.recipe.knobs.get(QUANTIZE) == mode and t.result.excess > 0, done[1:]
            )
            yield from moves.safer(self._space, last, len([*misses]))

    def _next_informed(self, trials: Sequence[Trial]) -> Iterator[Values]:
        """Answer what the trials have shown, and then go on with the queue."""
        yield from self.safer(trials)
        yield from moves.closing(self._space, trials)
        yield from moves.bolder(self._space, trials)
        # A recipe stays until it gives nothing new: `--max-changes` may take it in parts.
        while self._queue:
            yield self._queue[0]
            self._queue.popleft()

    def _drawn(self, trials: Sequence[Trial], start: Values) -> Proposal | None:
        """Ask the user's sampler. A recipe whose result is known is answered at once."""
        ties = (1.0,) * len(self.study.directions)
        known = {trial.recipe.key: trial for trial in trials if trial.finished}
        known[Recipe().key] = Trial(-1, Recipe(), "", Result("measured", excess=0), ties)
        for _ in range(_DRAWS):
            if self.study.stopped:
                break
            asked, values = self._ask()
            values = moves.toward(self._space, start, values, self._max_changes)
            if self._is_new(values):
                return self._proposal(asked, values, self._name)
            self._tell(asked, known.get(self._ours.recipe(values).key))
        return None

    def _ask(self, fixed: Values | None = None) -> tuple[optuna.Trial, Values]:
        """Have the sampler draw every knob, or else enqueue values and take those."""
        if fixed is not None:
            params = self._params(self._ours.recipe(fixed))
            self.study.enqueue_trial(params)
        wanted = self.distributions if fixed is None else {n: self.distributions[n] for n in params}
        with blamed(self._name if self.study.sampler is not self._ours else ""):
            asked = self.study.ask(wanted)
        if fixed is not None or self.study.sampler is self._ours:
            return asked, asked.params
        return asked, {k.name: moves.nearest(k, asked.params[k.name]) for k in self._space.free}

    def _proposal(self, asked: optuna.Trial, values: Values, origin: str) -> Proposal:
        recipe = self._ours.recipe(values)
        self._seen.add(recipe.key)
        self._asked[recipe.key] = asked
        return Proposal(recipe, origin, self._params(recipe))

    def _is_new(self, values: Values) -> bool:
        self._clock.check()  # A sweep can pass very many values that all come to known recipes.
        if (key := self._ours.recipe(values).key) in self._building:
            self._put_off[key] = values
            return False
        return key not in self._seen

    def _learn(self, trials: Sequence[Trial]) -> None:
        """Tell the sampler of every trial that has finished, whoever asked for it."""
        for trial in trials:
            if trial.number in self._learned:
                continue
            self._seen.add(key := trial.recipe.key)
            if not trial.running:
                self._learned.add(trial.number)
            if trial.finished:
                asked = self._asked.pop(key, None) or self._ask(trial.recipe.knobs)[0]
                asked.set_user_attr(RECORD, trial)
                self._tell(asked, trial)
        # These were repeats, not approved or withdrawn. One that is running is asked for again.
        while self._asked:
            self._tell(self._asked.popitem()[1], None)

    def _tell(self, asked: optuna.Trial, trial: Trial | None) -> None:
        with blamed(self._name):
            if trial is None:
                self.study.tell(asked, state=TrialState.FAIL)
            else:
                tell(asked, trial.result, trial.gains)

    def _interrupted(self, trials: Sequence[Trial], taken: Collection[str]) -> Trial | None:
        """Find a trial that was cut short and is due again."""
        for trial in trials:
            if trial.result.status == "interrupted" and trial.number not in self._retried:
                self._retried.add(trial.number)
                alike = [t for t in trials if t.recipe == trial.recipe]
                # A recipe that is cut short again and again may be what kills its worker.
                deaths = sum(t.result.reason != OUT_OF_TIME for t in alike)
                due = deaths <= _RETRIES and not any(t.finished for t in alike)
                if due and trial.recipe.key not in taken:
                    return trial
        return None

    def _params(self, recipe: Recipe) -> Values:
        settled = self._space.settled(recipe.knobs)
        return {name: value for name, value in settled.items() if name in self.distributions}
