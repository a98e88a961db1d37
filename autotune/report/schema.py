"""The result of a study: report.json, and what `autotune.tune` returns."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from autotune.evaluate.divergence import Divergence
from autotune.evaluate.records import StateRun
from autotune.evaluate.roofline import HotLayer
from autotune.measure.stats import Interval
from autotune.objective.metrics import Amounts
from autotune.spec import Value
from autotune.targets.placement import Placement
from autotune.targets.readback import Hotspot

Verdict = Literal["improved", "tie", "unconfirmed", "corrected", "built", "failed"]
StopReason = Literal[
    "budget", "trials", "quick", "patience", "goal", "exhausted", "untimed", "user"
]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)


class Gain(_Section):
    """The champion's gain on the objective; above 1 is better."""

    name: str
    estimate: float | None = None
    low: float | None = None
    high: float | None = None


class Loss(_Section):
    """The champion's worst figure under one of the user's own measures."""

    measure: str
    loss: float
    limit: float


class TaskScore(_Section):
    """What the user's evaluator gave."""

    baseline: float
    champion: float


class Agreement(_Section):
    """How many labels of an output of classes are the reference's, over all feeds."""

    output: str
    same: int
    total: int

    def __str__(self) -> str:
        return f"{self.same:,} of {self.total:,} labels the same"


class Quality(_Section):
    """The champion's worst error against the reference, and what that figure rests on.

    The `caveats` make it provisional, except those among them that are `assumptions`.
    """

    status: Literal["verified", "provisional"]
    caveats: tuple[str, ...]
    limit: float
    error: float | None
    losses: tuple[Loss, ...]
    ignored: tuple[str, ...]
    score: TaskScore | None
    search_feeds: int
    held_out_feeds: int
    other_shapes: tuple[str, ...]
    assumptions: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    agreement: tuple[Agreement, ...] = ()
    stress: dict[str, int] = {}
    state: StateRun | None = None
    sequence_steps: int = 0
    reference: Literal["unoptimized", "default"] = "unoptimized"

    @property
    def doubts(self) -> tuple[str, ...]:
        """Why it is provisional."""
        return tuple(caveat for caveat in self.caveats if caveat not in self.assumptions)


class Cost(_Section):
    """What it takes to ship and run a model, in bytes and seconds. None was not measured."""

    size: int
    memory: int | None
    load_seconds: float | None
    opset: int
    oldest_runtime: str


class Costs(_Section):
    """The costs of the original and of the champion."""

    before: Cost
    after: Cost


class Amplifier(_Section):
    """Where a model amplifies rounding, and the error that a change in the last bit makes."""

    node: str
    op_type: str
    error: float | None
    kept_nodes: int


class Change(_Section):
    """A knob of the champion. `worth` is the gain that was lost without it, where measured."""

    knob: str
    value: Value
    sites: int | None
    worth: float | None
    why: str


class Confirmation(_Section):
    """The fresh measurement of the last finalist, whether or not it became the champion."""

    trial: int
    knobs: dict[str, Value]
    process_pairs: int
    gain: Interval
    amounts: dict[str, tuple[Amounts, ...]]
    # For each pair of processes: its gain, and both sides' seconds in each pair of blocks.
    gains: tuple[float, ...] = ()
    pairs: tuple[tuple[tuple[float, float], ...], ...] = ()


class Point(_Section):
    """A trial on the Pareto front, with the search's own figures."""

    trial: int
    gains: dict[str, float]
    knobs: dict[str, Value]


class Disqualified(_Section):
    """A finalist that failed on feeds or sizes that the search never saw."""

    trial: int
    reason: str


class FloatNode(_Section):
    """A node with weights that was not quantized."""

    node: str
    reason: str


class Precision(_Section):
    """What quantization did to the champion. `mode` is off if it changed no node."""

    mode: str
    quantized_nodes: int
    float_nodes: tuple[FloatNode, ...]
    ranking_seconds: float | None
    notes: tuple[str, ...]


class TrialRow(_Section):
    """One trial, with the search's own figures. `gains` are by objective, if it was measured."""

    trial: int
    status: str
    origin: str
    gains: dict[str, float]
    error: float | None
    offload: float | None
    reason: str
    knobs: dict[str, Value]


class Untried(_Section):
    """A knob that no trial changed."""

    knob: str
    reason: str


class Failure(_Section):
    """One way in which models did not compile or run. No `trials` means the baseline."""

    reason: str
    trials: tuple[int, ...]
    advice: str
    log: tuple[str, ...]


class Hotspots(_Section):
    """The operators that take the most time in the baseline and in the champion.

    Where the champion is the original, `layers` are its slowest ones.
    """

    before: tuple[Hotspot, ...] = ()
    after: tuple[Hotspot, ...] = ()
    layers: tuple[HotLayer, ...] = ()


class ConfigFile(_Section):
    """The champion's settings in another tool's format, and those that it cannot hold."""

    name: str
    unexpressed: tuple[str, ...]


class Serving(_Section):
    """Whether replacing the file gives the whole gain, or what it gives, or why it is `unfit`.

    `folder` is where the champion lies beside its config and tokenizer, next to the bundle.
    """

    drop_in: bool = False
    file_alone: Interval | None = None
    unfit: str = ""
    folder: str | None = None


class Report(_Section):
    """docs/formats.md describes each field."""

    version: Literal[1] = 1
    verdict: Verdict
    summary: str
    speedup: Interval | None
    objective: Gain
    objectives: tuple[Gain, ...]
    criterion: str
    quality: Quality
    costs: Costs | None = None
    amplification: Amplifier | None = None
    placement: Placement
    baseline_placement: Placement | None = None
    context: Literal["embedded", "external"] | None = None
    divergence: Divergence | None = None
    failures: tuple[Failure, ...] = ()
    advice: tuple[str, ...] = ()
    stop_reasons: tuple[StopReason, ...]
    changes: tuple[Change, ...]
    precision: Precision | None = None
    confirmation: Confirmation | None
    front: tuple[Point, ...]
    disqualified: tuple[Disqualified, ...]
    baseline_fault: str
    trials: dict[str, int]
    history: tuple[TrialRow, ...] = ()
    worth: dict[str, float] = {}
    importance: dict[str, float] = {}
    untried: tuple[Untried, ...] = ()
    hotspots: Hotspots = Hotspots()
    config: ConfigFile | None = None
    serving: Serving | None = None
    # What the bundle holds of the user's own: "model", "inputs".
    holds: tuple[str, ...] = ()
    model: str
    model_sha256: str
    champion_sha256: str | None
    processor: str
    threads: int | None
    toolchain: dict[str, str]
    notices: tuple[str, ...]
    # Those of the notices that belong beside the verdict.
    warnings: tuple[str, ...] = ()
    seconds: float
    date: str = ""
    command: str = ""
    # Where this copy was published. It is not stored, so that a bundle can be moved.
    bundle: Path | None = Field(default=None, exclude=True)
