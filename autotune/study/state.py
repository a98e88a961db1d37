"""The results of a study's stages, which it keeps as attributes in its database."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields, replace

from autotune.evaluate.divergence import Divergence
from autotune.evaluate.records import REVISION, FinalCheck
from autotune.kernels.study_calibration import KernelCalibration
from autotune.measure.machine import PACKAGE
from autotune.model.facts import ModelFacts
from autotune.objective.errors import Errors
from autotune.objective.metrics import Reading
from autotune.plugins.versions import require_plugins
from autotune.report.schema import Report, StopReason
from autotune.space.recipe import Recipe, digest
from autotune.space.space import Space
from autotune.spec import Value
from autotune.store.store import Key, Store
from autotune.targets.placement import Placement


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

    def changed(self, other: Identity) -> list[str]:
        """Name the parts that differ. A model's times do not depend on who built its bytes."""
        mine, theirs = (replace(i, toolchain=i.toolchain | {PACKAGE: ""}) for i in (self, other))
        return [f.name for f in fields(self) if getattr(mine, f.name) != getattr(theirs, f.name)]


@dataclass(frozen=True)
class WorkerRequirements:
    """What a worker must share with the command in charge, beside the identity."""

    cores: int
    baseline_runs: bool


@dataclass(frozen=True)
class Probed:
    """The frozen space, and each node's share of the time of a run."""

    space: Space
    shares: dict[str, float]


@dataclass(frozen=True)
class Finalist:
    """A simplified leader that has seen the held-out feeds.

    `errors` are on the search feeds, `worth` is the gain that each knob proved, `breach` the
    reason that it is out, and `confirmation` its one set of fresh readings.
    """

    trial: int
    recipe: Recipe
    errors: Errors
    worth: dict[str, float]
    fingerprint: str = ""
    vetting: FinalCheck | None = None
    breach: str = ""
    confirmation: tuple[Reading, ...] = ()
    # The hash of the compiled model that was vetted in its place, or why there is none.
    compiled: str = ""
    uncompiled: str = ""
    placement: Placement | None = None
    # The knobs that were taken out for being wrong, and the limit on CPUs that it was timed under.
    removed: dict[str, str] = field(default_factory=dict)
    cpu_notice: str = ""

    @property
    def outdated(self) -> bool:
        """Whether it passed the checks of an earlier release only."""
        return bool(self.vetting and not self.breach and self.vetting.revision < REVISION)


@dataclass(frozen=True)
class Activity:
    """What the command in charge is doing, and when it must end, on the database's clock."""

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


def dropped(store: Store) -> dict[int, str]:
    """Say why each trial that failed as a finalist is out."""
    return {f.trial: f.breach for f in store.get(FINALISTS) or () if f.breach}
