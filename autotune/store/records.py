"""A trial as the study database holds it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from autotune.measure.child import ChildError, Crashed
from autotune.objective.errors import Errors
from autotune.objective.metrics import Reading
from autotune.space.recipe import Recipe
from autotune.targets.placement import Placement
from autotune.targets.readback import plain_error

# `interrupted` says nothing about the recipe, which may run again; the rest are final.
Status = Literal["running", "measured", "rejected", "crashed", "interrupted"]
# The origins of a trial whose recipe the user gave, and of an informed recipe.
GIVEN, QUEUED = "given", "queued"
# The reason of a trial that was interrupted through no fault of its own.
OUT_OF_TIME = "the search's share of the budget ran out"
# The step in which a trial raised an error, crashed or hung.
Step = Literal["build", "target", "timing", "evaluator"]
_STEPS: dict[Step, str] = {
    "build": "failed in the build",
    "target": "failed on the target",
    "timing": "failed while it was timed",
    "evaluator": "failed in the evaluator",
}


@dataclass(frozen=True)
class Result:
    """How a trial ended.

    `fingerprint` stands for the built graph and the plan, and `excess` is the quality
    constraint: above zero when broken. The seconds to build, to load and to check one feed plan
    the budget. `log` has the lines that a failure on the target rests on.

    A trial that was timed `against` another has that one's gain multiplied into its readings.
    One that was `pruned` could not have gained 2% over it, and has seen only a few feeds. An
    `unrepeated` one took the lead, but was not timed again.
    """

    status: Status
    reason: str = ""
    fingerprint: str = ""
    errors: Errors | None = None
    excess: float = 1.0
    readings: tuple[Reading, ...] = ()
    build_seconds: float = 0.0
    load_seconds: float = 0.0
    feed_seconds: float = 0.0
    placement: Placement | None = None
    log: tuple[str, ...] = ()
    failed_in: Step | None = None
    against: int | None = None
    pruned: bool = False
    unrepeated: bool = False
    # What the build takes in a process that has nothing cached, and the size of its result.
    rebuild_seconds: float = 0.0
    size: int = 0

    def __post_init__(self) -> None:
        """Release 0.1.0 stored the step only as the beginning of the reason."""
        if self.failed_in is None:
            steps = (step for step, words in _STEPS.items() if self.reason.startswith(words))
            object.__setattr__(self, "failed_in", next(steps, None))

    @classmethod
    def failed(cls, error: ChildError, step: Step, fingerprint: str = "") -> Result:
        """Make the result of a trial whose child process gave an error."""
        status: Status = "crashed" if isinstance(error, Crashed) else "rejected"
        reason = f"{_STEPS[step]}: {plain_error(str(error))}"
        return cls(status, reason, fingerprint, failed_in=step)


@dataclass(frozen=True)
class Trial:
    """A recipe that was tried, who proposed it, and what came of it."""

    number: int
    recipe: Recipe
    origin: str
    result: Result
    gains: tuple[float, ...] = ()
    # The member that ran it.
    owner: str = ""

    def __deepcopy__(self, memo: object) -> Trial:
        """It never changes, and Optuna copies each trial that it is told of."""
        return self

    @property
    def gain(self) -> float:
        """The gain on the first objective; 0 unless the trial was right and measured."""
        return self.gains[0] if self.gains else 0.0

    @property
    def offload(self) -> float:
        """The share of its arithmetic on the target; 0 if it was never placed."""
        return self.result.placement.offload if self.result.placement else 0.0

    @property
    def finished(self) -> bool:
        """Whether it counts toward `--trials`."""
        return self.result.status not in ("running", "interrupted")

    @property
    def running(self) -> bool:
        """Whether a process has claimed it and not ended it."""
        return self.result.status == "running"
