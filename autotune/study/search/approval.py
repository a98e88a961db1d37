"""`--approve`: showing each proposal, and waiting for the user's word."""

from __future__ import annotations

import time
from collections.abc import Iterator

from autotune.space.recipe import Recipe, show
from autotune.store.records import Trial
from autotune.study.context import Context

_QUESTION = "Try it? [y]es, [n]o, yes to [a]ll, [q]uit searching: "


class Approval:
    """Asks until the user says yes to all. The budget stands still meanwhile."""

    def __init__(self, study: Context) -> None:
        self._study = study
        self._asks = study.spec.approve
        self.stopped = False

    def granted(self, recipe: Recipe, leader: Trial | None) -> bool:
        """Tell whether a recipe may be tried."""
        if not self._asks:
            return True
        study, start, answer = self._study, time.monotonic(), "?"
        question = "\n".join([*self._describe(recipe, leader), _QUESTION])
        while answer not in "ynaq":
            reply = study.announcer.progress.ask(question)
            answer, question = "q" if reply is None else reply.strip().lower()[:1] or "?", _QUESTION
        waited = time.monotonic() - start
        study.budget.pauses.append(waited)
        study.bench.processes.clock.postpone(waited)
        self._asks, self.stopped = answer != "a", answer == "q"
        return answer in "ya"

    def _describe(self, recipe: Recipe, leader: Trial | None) -> Iterator[str]:
        space, now = self._study.space, leader.recipe.knobs if leader else {}
        yield f"\nProposal, against {f'the leader #{leader.number}' if leader else 'the defaults'}:"
        for knob in space.knobs:
            value = recipe.knobs.get(knob.name, knob.default)
            if value != now.get(knob.name, knob.default):
                yield f"  {knob.name} = {show(value)} (default {show(knob.default)}). {knob.why}"
                yield f"    evidence: {space.findings[knob.name].text}"
                yield f"    source: {knob.source or 'none given'}"
