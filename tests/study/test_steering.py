"""`--approve` and `--max-changes`."""

import itertools
import json
import subprocess

import pytest

from autotune.measure.clock import Clock
from autotune.space.knob import Knob
from autotune.space.space import Space
from autotune.store.records import Result, Trial
from autotune.study.search.proposer import Proposer
from tests.nets import plain_mlp
from tests.support import COMMAND, save


@pytest.mark.slow
def test_only_approved_proposals_run(tmp_path):
    words = ["tune", save(plain_mlp(), tmp_path), "--out", tmp_path / "out", "--space", "flags"]
    command = [*COMMAND, *map(str, words), "--threads", "1", "--approve", "--json"]
    done = subprocess.run(
        command, input="n\nwhat\nYes\n", capture_output=True, text=True, check=True
    )
    report, proposals = json.loads(done.stdout), done.stderr.split("Proposal, against")[1:]
    assert (len(proposals), len(report["history"]), report["stop_reasons"]) == (3, 1, ["user"])
    for knob in report["history"][0]["knobs"]:
        assert f"  {knob} = " in proposals[1]
    for word in ("(default ", "evidence: ", "source: https://"):
        assert all(word in proposal for proposal in proposals)


@pytest.mark.parametrize("most", [1, 2])
def test_proposals_stay_near_the_leader_and_still_reach_an_opening(most):
    knobs = tuple(Knob(name=name, type="bool", default=False, config=name) for name in "abcde")
    space = Space(knobs, {}, {}, {})
    sampler = Proposer(space, {}, {}, [dict.fromkeys("abcde", True)], 0, max_changes=most)
    trials, leader = [], {}
    for number in itertools.count():
        if (proposal := sampler.propose(trials, Clock())) is None:
            break
        values = proposal.recipe.knobs
        assert len(values.keys() ^ leader.keys()) <= most
        gain = 1.0 + len(values)
        trials.append(Trial(number, proposal.recipe, proposal.origin, Result("measured"), (gain,)))
        leader = max(leader, values, key=len)
    assert len(trials[-(-5 // most) - 1].recipe.knobs) == 5
    assert len(trials) < 2**5 - 1
