"""`--approve`: showing each proposal, and waiting for the user's answer."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.evaluate.protocol import Evaluator
from autotune.space.recipe import Recipe, show
from autotune.store.records import Trial
from autotune.study.context import Study

_QUESTION = "Try it? [y]es, [n]o, yes to [a]ll, [q]uit searching: "


class Approval:
    """Asks until the user says yes to all. The budget stands still meanwhile."""

    def __init__(self, study: Study[Evaluator]) -> None:
        self._study = study
        self._asks = study.spec.approve
        self.stopped = False

    def granted(self, recipe: Recipe, best: Trial | None) -> bool:
        """Tell whether a recipe may be tried."""
        if not self._asks:
            return True
        answer, question = "?", "\n".join([*self._describe(recipe, best), _QUESTION])
        with self._study.clock.paused():
            while answer not in "ynaq":
                reply = self._study.progress.ask(question)
                answer = "q" if reply is None else reply.strip().lower()[:1] or "?"
                question = _QUESTION
        self._asks, self.stopped = answer != "a", answer == "q"
        return answer in "ya"

    def _describe(self, recipe: Recipe, best: Trial | None) -> Iterator[str]:
        space, now = self._study.space, best.recipe.knobs if best else {}
        against = f"the best trial #{best.number}" if best else "the defaults"
        yield f"\nProposal, against {against}:"
        for knob in space.knobs:
            value = recipe.knobs.get(knob.name, knob.default)
            if value != now.get(knob.name, knob.default):
                yield f"  {knob.name} = {show(value)} (default {show(knob.default)}). {knob.why}"
                yield f"    evidence: {space.findings[knob.name].text}"
                yield f"    source: {knob.source or 'none given'}"
