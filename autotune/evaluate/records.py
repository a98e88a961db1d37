"""What evaluation finds, as the study database holds it."""

from __future__ import annotations

from dataclasses import dataclass, field

from autotune.builder.child.amplification_job import Amplification
from autotune.model.facts import ModelFacts
from autotune.objective.errors import Errors
from autotune.objective.limits import Limits
from autotune.objective.metrics import HOLD_WHEN_EMULATED, Footprint, Reading
from autotune.objective.objective import MIN_PROCESS_PAIRS
from autotune.objective.resource_limits import ResourceLimit
from autotune.space.recipe import Recipe
from autotune.targets.placement import Placement

# Raised when finalists have more to pass, or are timed otherwise. Earlier ones are checked again.
REVISION = 2
# Each finalist that sees the held-out feeds makes them a little less held out.
MAX_LOOKS = 3
# A setting that makes the file larger than this has its worth measured, however short the time.
MAX_GROWTH = 1.05
_NOISE_HELD = "The model is random. Outputs are compared with its noise held fixed on both sides."


@dataclass(frozen=True)
class Baseline:
    """What the user has today.

    `fault` says why it is wrong or does not run, and `over` which `--limit` it breaks, or
    that it is not on the target as far as it has to be.
    """

    runs: bool
    fault: str
    errors: Errors | None
    load_seconds: float
    over: str = ""
    placement: Placement | None = None
    log: tuple[str, ...] = ()

    @property
    def unfit(self) -> str:
        """Why it cannot be the champion, if so."""
        return self.fault or self.over


@dataclass(frozen=True)
class Conditions:
    """What every candidate is held against: all that is known before the first trial.

    `placement` stands for a model that was never placed, and names the target.
    `fingerprint`, `footprint` and `score` are the baseline's.
    """

    model: ModelFacts
    baseline: Baseline
    limits: Limits
    placement: Placement
    offloads: bool = False
    resource_limits: tuple[ResourceLimit, ...] = ()
    fingerprint: str = ""
    footprint: Footprint = field(default_factory=Footprint)
    score: float | None = None
    processor: str = ""
    toolchain: dict[str, str] = field(default_factory=dict)
    cpu_notice: str = ""
    made_up_feeds: bool = False
    guessed_sizes: tuple[str, ...] = ()
    held_out_feeds: int = 0
    ignored_outputs: tuple[str, ...] = ()
    random_outputs: tuple[str, ...] = ()
    noise_held: bool = False
    amplification: Amplification | None = None
    optimized_reference: bool = False
    masked_outputs: tuple[str, ...] = ()

    def measures(self, metric: str) -> bool:
        """Tell whether a metric means anything here. An emulator's times do not."""
        return not self.placement.emulator or metric in HOLD_WHEN_EMULATED

    @property
    def amplification_notice(self) -> str:
        """That the model amplifies rounding, if it does."""
        found = self.amplification
        return found.notice(against_default=self.optimized_reference) if found else ""

    @property
    def notices(self) -> list[str]:
        """What every result has to be read with."""
        noise = _NOISE_HELD * self.noise_held
        return [*filter(None, [noise, self.amplification_notice, self.cpu_notice])]


@dataclass(frozen=True)
class Findings:
    """What a check has to say, in sentences.

    A `failure` puts the finalist out, and `doubts` make it provisional. `caveats` are inputs on
    which it is known to differ, and `unchecked` what there was no time or no way to try.
    """

    failure: str = ""
    doubts: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()

    def __add__(self, other: Findings) -> Findings:
        return Findings(
            self.failure or other.failure,
            self.doubts + other.doubts,
            self.caveats + other.caveats,
            self.unchecked + other.unchecked,
        )


@dataclass(frozen=True)
class StateRun:
    """A run in which each side fed its own state back. `pairs` give each output's input."""

    pairs: dict[str, str]
    steps: int
    error: float


@dataclass(frozen=True)
class FinalCheck:
    """How a finalist did on what the search never saw.

    `other_sizes` has the errors on the stress inputs, which `stress` counts by kind.
    `seconds` are those of one run of each feed, on the reference and on the finalist.
    """

    held_out: Errors
    other_sizes: Errors
    shapes: tuple[str, ...]
    stress: dict[str, int] = field(default_factory=dict)
    state: StateRun | None = None
    findings: Findings = Findings()
    seconds: tuple[tuple[float, float], ...] = ()
    failed_under_stress: bool = False
    revision: int = 1
    sequence_steps: int = 0

    def violation(self, limits: Limits) -> str:
        """Say why the finalist is out, or return "" if it passed."""
        stressed = self.findings.failure or limits.violation(self.other_sizes)
        return limits.violation(self.held_out) or stressed


@dataclass(frozen=True)
class Finalist:
    """One of the best trials, after ablation, that has seen the held-out feeds.

    `errors` are on the search feeds, `worth` is the gain that each knob proved, `vetting` its
    final check, `breach` the reason that it is out, and `confirmation` its fresh readings.
    An `early` one secured a result before the search, so its trial may be a finalist again.
    """

    trial: int
    recipe: Recipe
    errors: Errors
    worth: dict[str, float]
    fingerprint: str = ""
    vetting: FinalCheck | None = None
    breach: str = ""
    confirmation: tuple[Reading, ...] = ()
    # The hash of the compiled model that was checked in its place, or why there is none.
    compiled: str = ""
    uncompiled: str = ""
    placement: Placement | None = None
    # The knobs that were taken out for being wrong, and the limit on CPUs that it was timed under.
    removed: dict[str, str] = field(default_factory=dict)
    cpu_notice: str = ""
    early: bool = False

    @property
    def key(self) -> tuple[int, bool]:
        """What tells it from a study's other finalists."""
        return self.trial, self.early

    @property
    def confirmed(self) -> bool:
        """Whether it is right, and has enough readings for an interval."""
        return not self.breach and len(self.confirmation) >= MIN_PROCESS_PAIRS

    @property
    def outdated(self) -> bool:
        """Whether it passed the checks of an earlier release only."""
        return bool(self.vetting and not self.breach and self.vetting.revision < REVISION)
