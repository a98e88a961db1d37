"""What a report is made of. All of it is in the study database."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from autotune.builder.cache import Candidate
from autotune.evaluate.divergence import Divergence
from autotune.evaluate.records import Conditions, FinalCheck, Finalist
from autotune.objective.objective import Objective
from autotune.report.schema import ConfigFile, Hotspots, Serving, StopReason, Verdict
from autotune.space.space import Space
from autotune.spec import Spec
from autotune.store.records import Trial
from autotune.targets.placement import Placement


@dataclass(frozen=True)
class Outcome:
    """How a command ended. The `champion` is a `trial`'s finalist, the original, or nothing."""

    verdict: Verdict
    objective: str
    trial: int | None
    champion: Candidate | None
    conditions: Conditions
    stop_reasons: tuple[StopReason, ...]
    notices: tuple[str, ...]
    hotspots: Hotspots = field(default_factory=Hotspots)
    plugins: dict[str, str] = field(default_factory=dict)
    config: ConfigFile | None = None
    date: str = ""
    seconds: float = 0
    early: bool = False
    serving: Serving | None = None


@dataclass(frozen=True)
class Record:
    """A study's results. `original` is the final check of the user's own model."""

    spec: Spec
    space: Space | None
    trials: Sequence[Trial]
    finalists: Sequence[Finalist]
    original: FinalCheck | None
    divergence: Divergence | None
    outcome: Outcome

    @property
    def conditions(self) -> Conditions:
        """What the candidates were held against."""
        return self.outcome.conditions

    @property
    def objective(self) -> Objective:
        """The objective that the verdict speaks of."""
        return Objective.named(self.outcome.objective, self.spec.criterion)

    @property
    def finalist(self) -> Finalist | None:
        """The champion, unless that is the original."""
        key = self.outcome.trial, self.outcome.early
        return next((each for each in self.finalists if each.key == key), None)

    @property
    def final_check(self) -> FinalCheck | None:
        """The champion's, be it a finalist or the original."""
        if self.finalist:
            return self.finalist.vetting
        return self.original if self.outcome.champion else None

    @property
    def placement(self) -> Placement:
        """Where the champion ran."""
        found = self.finalist.placement if self.finalist else self.conditions.baseline.placement
        return found or self.conditions.placement
