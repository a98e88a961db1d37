"""The results of a study's stages, which it keeps as attributes in its database."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Literal

from autotune.evaluate.divergence import Divergence
from autotune.evaluate.records import FinalCheck, Finalist
from autotune.kernels.study_calibration import KernelCalibration
from autotune.measure.machine import PACKAGE
from autotune.model.facts import ModelFacts
from autotune.plugins.versions import require_plugins, without_plugins
from autotune.report.record import Outcome, Record
from autotune.report.schema import Report, StopReason
from autotune.space.recipe import Recipe, digest
from autotune.space.space import Space
from autotune.spec import Value
from autotune.store.store import Key, Store

# The stage that a study has reached. `finalize` includes publishing.
Stage = Literal["prepare", "search", "finalize", "done"]


@dataclass(frozen=True)
class Identity:
    """What every measurement of a study rests on."""

    model: str
    feeds: str
    toolchain: dict[str, str]
    processor: str
    evaluator: str = ""
    libraries: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """A short name for it. A part that a study does not have adds nothing to it."""
        return digest({k: v for k, v in asdict(self).items() if k != "libraries" or v})[:12]

    def without_plugins(self) -> Identity:
        """Give the part that is known before the space is, which plugins join later."""
        return replace(self, toolchain=without_plugins(self.toolchain))

    def changed(self, other: Identity) -> list[str]:
        """Name the parts that differ. A model's times do not depend on who built its bytes."""
        mine, theirs = (replace(i, toolchain=i.toolchain | {PACKAGE: ""}) for i in (self, other))
        if "[" not in mine.processor:  # It was stored without its accelerators' drivers.
            theirs = replace(theirs, processor=theirs.processor.partition(" [")[0])
        return [f.name for f in fields(self) if getattr(mine, f.name) != getattr(theirs, f.name)]


@dataclass(frozen=True)
class WorkerRequirements:
    """What a worker must share with the coordinator, beside the identity."""

    cores: int
    baseline_runs: bool


@dataclass(frozen=True)
class Probed:
    """The frozen space, and each site's share of the time of a run.

    Until it is `complete`, the space has only the knobs of the first recipe.
    """

    space: Space
    shares: dict[str, float]
    complete: bool = True


@dataclass(frozen=True)
class Activity:
    """What the coordinator is doing, and when it must end, on the database's clock."""

    stage: str
    ends: float


@dataclass(frozen=True)
class EarlierRecipes:
    """Knob values to try first: the best under an earlier identity, or of earlier studies."""

    knobs: list[dict[str, Value]] = field(default_factory=list)


@dataclass(frozen=True)
class Diagnosis:
    """The outcome of the one look for the node at which a target goes wrong."""

    divergence: Divergence | None


@dataclass(frozen=True)
class Searched:
    """A search that has ended, whose result is not published yet."""

    reasons: list[StopReason]


STAGE: Key[Stage] = Key("stage", Stage)  # type: ignore[arg-type]
OUTCOME = Key("outcome", Outcome)
IDENTITY = Key("identity", Identity)
WORKER_REQUIREMENTS = Key("footing", WorkerRequirements)
MODEL = Key("model", ModelFacts)
HINTS = Key("hints", list[dict[str, Value]])
GIVEN = Key("given", Recipe)
DIAGNOSIS = Key("diagnosis", Diagnosis)
SEARCHED = Key("searched", Searched)
REPLAYED = Key("replayed", str)
GATES = Key("gates", dict[str, str])
EARLIER_RECIPES = Key("inheritance", EarlierRecipes)
PROBED = Key("space", Probed)
KERNEL_CALIBRATION = Key("calibration", KernelCalibration)
FINALISTS = Key("finalists", list[Finalist])
ORIGINAL = Key("original", FinalCheck)
ACTIVITY = Key("activity", Activity)
REPORT = Key("report", Report)


def require_study_plugins(store: Store) -> dict[str, str]:
    """Give today's versions of the plugins that took part in a study, or say which is missing."""
    identity = store.get(IDENTITY)
    return require_plugins(identity.toolchain, "This study") if identity else {}


def stage_of(store: Store) -> Stage:
    """Read a study's stage. Release 0.1.0 did not record it, so there it is worked out."""
    if stage := store.get(STAGE):
        return stage
    if store.get(SEARCHED):
        return "finalize"
    report, trials = store.get(REPORT), store.trials()
    if report and sum(report.trials.values()) == len(trials):
        return "done"
    return "search" if trials else "prepare"


def read_record(store: Store, outcome: Outcome | None = None) -> Record:
    """Read all that a report is made of, for an `outcome` or else for the last one published."""
    outcome = outcome or store.get(OUTCOME)
    assert outcome is not None
    probed, diagnosis = store.get(PROBED), store.get(DIAGNOSIS)
    return Record(
        spec=store.spec,
        space=probed.space if probed else None,
        trials=store.trials(),
        finalists=store.get(FINALISTS) or [],
        original=store.get(ORIGINAL),
        divergence=diagnosis.divergence if diagnosis else None,
        outcome=outcome,
    )


def first_recipes(store: Store) -> tuple[list[dict[str, Value]], list[dict[str, Value]]]:
    """Read the knobs of the user's warm starts, and those of earlier studies' best recipes."""
    return store.get(HINTS) or [], (store.get(EARLIER_RECIPES) or EarlierRecipes()).knobs


def dropped(store: Store) -> dict[int, str]:
    """Say why each trial that failed as a finalist is out."""
    return {f.trial: f.breach for f in store.get(FINALISTS) or () if f.breach}
