"""The contract of every sampler: it drives the real search, on a made-up space."""

from __future__ import annotations

import pytest
from pydantic import TypeAdapter

from autotune.measure.clock import Clock
from autotune.space.knob import Knob
from autotune.space.space import Space
from autotune.store.records import Result, Trial
from autotune.study.search.proposer import Proposer

_KNOBS: list[dict[str, object]] = [
    {"name": "a", "type": "bool", "default": False},
    {"name": "b", "type": "bool", "default": False},
    {"name": "wrong", "type": "bool", "default": False},
    {"name": "depth", "type": "int", "default": 1, "values": (2, 8), "unless": {"a": (False,)}},
    {"name": "order", "type": "choice", "default": "rows", "values": ("columns", "tiles")},
]
_TRIALS = 24


def search(name: str, seed: int = 0, objectives: int = 1) -> list[Trial]:
    """Run a study in which every knob gains, but one gets its recipes rejected."""
    knobs = [knob | {"config": knob["name"]} for knob in _KNOBS]
    space = Space(TypeAdapter(tuple[Knob, ...]).validate_python(knobs), {}, {}, {})
    sampler, trials = Proposer(space, {}, {}, [], seed, objectives, sampler=name), list[Trial]()
    while len(trials) < _TRIALS and (proposal := sampler.propose(trials, Clock())):
        wrong = "wrong" in proposal.recipe.knobs
        gains = () if wrong else (1.1 ** len(proposal.recipe.knobs),) * objectives
        result = Result("rejected" if wrong else "measured")
        trials.append(Trial(len(trials), proposal.recipe, proposal.origin, result, gains))
    return trials


class SamplerContract:
    """Searches with the sampler `name`."""

    @pytest.mark.parametrize("objectives", [1, 2])
    def test_it_proposes_new_recipes(self, name: str, objectives: int) -> None:
        trials = search(name, objectives=objectives)
        assert len({trial.recipe.key for trial in trials}) == len(trials) == _TRIALS
        assert name in {trial.origin for trial in trials}

    def test_a_seed_gives_the_same_search(self, name: str) -> None:
        assert search(name, seed=5) == search(name, seed=5)
