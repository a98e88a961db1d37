import itertools

from autotune.measure.clock import Clock
from autotune.objective.errors import Errors
from autotune.space.knob import Knob
from autotune.space.space import Space
from autotune.store.records import Result, Trial
from autotune.study.search.sampler import Sampler


def flag(name, **more):
    return Knob(**{"name": name, "type": "bool", "default": False, "config": name, **more})


def space_of(*knobs):
    return Space(knobs=knobs, pinned={}, findings={}, sites={})


def search(space, gain, trials=(), queue=(), limit=1000):
    sampler, trials = Sampler(space, {}, {}, queue, seed=len(trials)), list(trials)
    while len(trials) < limit and (proposal := sampler.propose(trials, Clock())):
        gains = (gain(proposal.recipe.knobs),)
        trials.append(
            Trial(len(trials), proposal.recipe, proposal.origin, Result("measured"), gains)
        )
    return trials


def test_every_recipe_comes_once_across_a_resume():
    depth = flag("depth", type="int", default=1, values=(2, 8), unless={"a": (False,)})
    space = space_of(flag("a"), depth, flag("b"), flag("c"))
    first = search(space, len, queue=[{"c": True}, {"c": True, "depth": 8}], limit=6)
    trials = search(space, len, trials=first, queue=[{"c": True}])
    # a off, or on at three depths; times b and c; less the defaults, which are the baseline.
    assert len({trial.recipe.key for trial in trials}) == len(trials) == 4 * 4 - 1
    assert [trial.origin for trial in trials].count("queued") == 1


def test_an_opening_over_the_limit_is_followed_by_safer_forms():
    care = flag("care", type="int", default=0, values=(1, 2, 3), safer=True)
    sampler, trials = Sampler(space_of(flag("a"), care), {}, {}, [{"a": True}, {"care": 3}], 0), []
    for excess in (2, -0.1, -0.9, -0.9):
        proposal = sampler.propose(trials, Clock())
        result = Result("rejected" if excess > 0 else "measured", errors=Errors(), excess=excess)
        trials.append(Trial(len(trials), proposal.recipe, proposal.origin, result))
    assert [str(trial.recipe) for trial in trials] == ["a", "a, care=1", "a, care=2", "care=3"]


def test_it_finds_two_gains_among_knobs_that_do_harm():
    space = space_of(*(flag(f"k{n}") for n in range(16)))

    def gain(knobs):
        good = len({"k3", "k11"} & knobs.keys())
        return 1.2**good * 0.9 ** (len(knobs) - good)

    trials = search(space, gain, limit=45)
    assert set(max(trials, key=lambda trial: trial.gain).recipe.knobs) == {"k3", "k11"}
    assert {"step", "tpe"} <= {trial.origin for trial in trials}
    assert all(a.recipe != b.recipe for a, b in itertools.combinations(trials, 2))
