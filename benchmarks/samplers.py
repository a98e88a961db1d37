"""Replay searches on recorded tables, with no hardware.

Usage: python benchmarks/samplers.py [TABLE.json ...]

Every search starts with the same informed recipes, and reads each recipe's recorded speed-up with
2% noise. It has arrived once the recipe that it would hand over has, in the table, 97% of the best
one's speed. Repeats cost no search anything.
"""

from __future__ import annotations

import json
import math
import random
import statistics
import sys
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
from autotune.study.search.proposer import Proposer

SEEDS = 20
NOISE = 0.02
NEAR_BEST = 0.97
TRIALS = (30, 100)
# The names that `--sampler` takes; without one, the product's own samples.
SAMPLERS = {"autotune": None, "TPE": "tpe", "random": "random"}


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


def play(table: Table, sampler: str | None, seed: int, count: int) -> list[float]:
    """Give the share of the best speed that a search holds after each of its trials."""
    space, seeds = table.space, table.seeds
    queue = initial_recipes(space, seeds.values, baseline_wrong=False)
    proposer = Proposer(space, seeds.timings, seeds.values, queue, seed, sampler=sampler)
    trials: list[Trial] = []
    noise, shares = random.Random(seed), []
    while len(trials) < count and (proposal := proposer.propose(trials, Clock())):
        trials.append(table.trial(len(trials), proposal.recipe, proposal.origin, noise))
        top = best_trial(trials)
        shares.append(max(table.rows[top.recipe.key[:8]][0] if top else 1, 1) / table.best)
    return shares + shares[-1:] * (count - len(shares))


def main() -> None:
    """Print a row of Markdown for each table."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    recorded = sorted(Path(__file__).with_name("tables").glob("*.json"))
    print("| Table | Recipes | Near the best | Trials |", " | ".join(SAMPLERS), "|")
    for path in [*map(Path, sys.argv[1:])] or recorded:
        table = Table.read(path)
        near = sum(
            g >= NEAR_BEST * table.best and e <= SEARCH_SHARE for g, e in table.rows.values()
        )
        played = [
            [play(table, sampler, seed, max(TRIALS)) for seed in range(SEEDS)]
            for sampler in SAMPLERS.values()
        ]
        for count in TRIALS:
            cells = [path.stem, str(len(table.rows)), str(near), str(count)]
            for searches in played:
                ends = [shares[count - 1] for shares in searches]
                arrived = sum(share >= NEAR_BEST for share in ends)
                cells.append(f"{statistics.fmean(ends):.1%} ({arrived} of {SEEDS})")
            print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
