"""What the search and the final stages ask of whatever evaluates their recipes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from autotune.builder.cache import Candidate
from autotune.evaluate.records import FinalCheck, Finalist
from autotune.objective.metrics import Reading
from autotune.space.recipe import Recipe
from autotune.store.records import Result, Trial

Readings = tuple[Reading, ...]


@dataclass(frozen=True)
class Durations:
    """The seconds that each step should take. A `reading` is one in fresh processes.

    `readings` counts those that the longest confirmation so far took.
    """

    build: float = 0.0
    reading: float = 0.0
    final_check: float = 0.0
    publish: float = 0.0
    readings: int = 0


class Evaluator(Protocol):
    """All that the search needs. A step that fails outside a trial raises `ChildError`."""

    def trial(
        self, recipe: Recipe, claim: Callable[[str], bool], best: Trial | None
    ) -> Result | None:
        """Build a recipe and, if `claim` takes its fingerprint, check and time it.

        Timing may end early once it clearly does not beat the `best` trial.
        """

    def build_ahead(self, following: Callable[[], Recipe | None]) -> None:
        """Ask for the next trial's recipe and begin its build, if that disturbs no timing."""

    def end_build_ahead(self) -> None:
        """Wait for that build, so that the machine is quiet."""

    def time(self, recipe: Recipe, against: Recipe | None = None) -> Readings:
        """Take the fewest readings in fresh processes, by default against the baseline."""

    def durations(self, like: Result | None) -> Durations:
        """Estimate the final steps for a trial with this result."""


class FinalEvaluator(Evaluator, Protocol):
    """What the stages after the search need as well."""

    def build(self, recipe: Recipe, *, final: bool = False) -> Candidate:
        """Build a recipe to be measured or, if it is `final`, as the file to be published."""

    def check(self, candidate: Candidate) -> Result:
        """Hold a candidate to the limits of a trial."""

    def compile(self, finalist: Finalist) -> Finalist:
        """Compile a finalist ahead, where the target can, or note why that was not done."""

    def shipped(self, finalist: Finalist) -> Candidate:
        """Give a finalist as it is tested and published: the very same bytes each time."""

    def final_check(self, candidate: Candidate) -> FinalCheck:
        """Check it on the held-out feeds, on stress inputs and on its own state."""

    def survives(self, candidate: Candidate) -> bool:
        """Try it on the stress input that the last final check failed on."""

    def confirm(
        self, candidate: Candidate, check: FinalCheck | None, first: int = 0
    ) -> Iterator[Reading]:
        """Yield readings in fresh processes, from number `first` on, each on other feeds."""
