"""Replay searches on recorded tables, with no hardware.

Usage: python benchmarks/samplers.py [TABLE.json ...]

A search reads each recipe's recorded speed-up with 2% noise. It has arrived once the recipe that it
would hand over has, in the table, 97% of the best one's speed. Repeats cost no search anything.
"""

from __future__ import annotations

import json
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import optuna
from pydantic import TypeAdapter

from autotune.kernels.study_calibration import KernelCalibration
from autotune.measure.clock import Clock
from autotune.objective.errors import Errors
from autotune.objective.limits import SEARCH_SHARE
from autotune.space.recipe import Recipe
from autotune.space.space import Space
from autotune.store.ranking import best_trial
from autotune.store.records import Result, Trial
from autotune.study.search.initial_recipes import initial_recipes
from autotune.study.search.sampler import Sampler

KERNEL_CALIBRATION = 20
NOISE = 0.02
NEAR_BEST = 0.97
SHARE_OF_TABLE = 0.05
_MOST_DRAWS = 300
# Yields a recipe and its origin, and then finds its trial at the end of the list.
Strategy = Callable[["Table", list[Trial], int], Iterator[tuple[Recipe, str]]]


@dataclass(frozen=True)
class Table:
    """Each recipe's speed-up, and its error as a share of the limit."""

    space: Space
    seeds: KernelCalibration
    rows: dict[str, tuple[float, float]]

    @classmethod
    def read(cls, path: Path) -> Table:
        """Read what record.py wrote."""
        return TypeAdapter(cls).validate_python(json.loads(path.read_bytes()))

    @property
    def allowance(self) -> int:
        """The trials in which a search should arrive."""
        return int(SHARE_OF_TABLE * len(self.rows))

    @property
    def best(self) -> float:
        """The speed-up of the best recipe that is right."""
        return max(gain for gain, error in self.rows.values() if error <= SEARCH_SHARE)

    def trial(self, number: int, recipe: Recipe, origin: str, noise: random.Random) -> Trial:
        """Play a recipe."""
        gain, error = self.rows[recipe.key[:8]]
        excess = error / SEARCH_SHARE - 1
        result = Result("rejected" if excess > 0 else "measured", errors=Errors(), excess=excess)
        gains = () if excess > 0 else (gain * math.exp(noise.gauss(0, NOISE)),)
        return Trial(number, recipe, origin, result, gains)


def own(table: Table, trials: list[Trial], seed: int) -> Iterator[tuple[Recipe, str]]:
    """The product's sampler, with its openings."""
    space, seeds = table.space, table.seeds
    queue = initial_recipes(space, seeds.values, baseline_wrong=False)
    sampler = Sampler(space, seeds.timings, seeds.values, queue, seed)
    while proposal := sampler.propose(trials, Clock()):
        yield proposal.recipe, proposal.origin


def plain(sampler: Callable[..., optuna.samplers.BaseSampler]) -> Strategy:
    """One of Optuna's samplers, as it comes."""

    def search(table: Table, trials: list[Trial], seed: int) -> Iterator[tuple[Recipe, str]]:
        study = optuna.create_study(direction="maximize", sampler=sampler(seed=seed))
        gains: dict[str, float] = {}
        for _ in range(_MOST_DRAWS):
            draw = study.ask()
            for knob in table.space.free:
                draw.suggest_categorical(knob.name, knob.choices)
            recipe = table.space.recipe(draw.params, table.seeds.timings)
            if recipe.key not in gains:
                yield recipe, "drawn"
                gains[recipe.key] = trials[-1].gain
            study.tell(draw, gains[recipe.key])

    return search


STRATEGIES = {
    "autotune": own,
    "TPE": plain(optuna.samplers.TPESampler),
    "random": plain(optuna.samplers.RandomSampler),
}


def play(table: Table, strategy: Strategy, seed: int) -> list[float]:
    """Give the share of the best speed that a search holds after each trial of its allowance."""
    trials: list[Trial] = []
    noise, shares = random.Random(seed), []
    for recipe, origin in strategy(table, trials, seed):
        trials.append(table.trial(len(trials), recipe, origin, noise))
        top = best_trial(trials)
        shares.append(max(table.rows[top.recipe.key[:8]][0] if top else 1, 1) / table.best)
        if len(trials) == table.allowance:
            break
    return shares + shares[-1:] * (table.allowance - len(shares))


def main() -> None:
    """Print a row of Markdown for each table."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    recorded = sorted(Path(__file__).with_name("tables").glob("*.json"))
    print("| Table | Recipes | Near the best | Trials |", " | ".join(STRATEGIES), "|")
    for path in [*map(Path, sys.argv[1:])] or recorded:
        table = Table.read(path)
        near = sum(
            g >= NEAR_BEST * table.best and e <= SEARCH_SHARE for g, e in table.rows.values()
        )
        cells = [path.stem, str(len(table.rows)), str(near), str(table.allowance)]
        for strategy in STRATEGIES.values():
            ends = [play(table, strategy, seed)[-1] for seed in range(KERNEL_CALIBRATION)]
            arrived = sum(share >= NEAR_BEST for share in ends)
            cells.append(f"{statistics.fmean(ends):.1%} ({arrived} of {KERNEL_CALIBRATION})")
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
