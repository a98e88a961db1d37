"""Judging one candidate with no search: numerics on every feed, then paired timing."""

from __future__ import annotations

from itertools import islice
from typing import Literal

from pydantic import BaseModel

from autotune.builder.cache import Candidate
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.measure.child import ChildError
from autotune.measure.stats import Interval
from autotune.objective.metrics import Amounts
from autotune.objective.objective import MIN_GAIN, Objective, slower_feeds
from autotune.objective.resource_limits import over_resource_limit
from autotune.report.quality import quality
from autotune.report.schema import Gain, Quality
from autotune.targets.placement import Placement, percent
from autotune.targets.readback import plain_error

PROCESS_PAIRS = 8


class Validation(BaseModel):
    """How a candidate compares with a baseline. `failed` names the check that made it wrong."""

    version: Literal[1] = 1
    verdict: Literal["improved", "tie", "slower", "wrong"]
    summary: str
    failed: Literal["structure", "interface", "numerics", "limit"] | None = None
    speedup: Interval | None = None
    objective: Gain | None = None
    latency: tuple[Amounts, ...] = ()
    process_pairs: int = 0
    quality: Quality | None = None
    placement: Placement | None = None
    notices: tuple[str, ...] = ()

    @classmethod
    def wrong(cls, check: str, reason: str, **known: object) -> Validation:
        """Make the verdict on a candidate that failed a check, and so was never timed."""
        summary = f"The candidate fails on {check}: {reason}."
        return cls.model_validate({"verdict": "wrong", "summary": summary, "failed": check} | known)


def compare(evaluator: TargetEvaluator, candidate: Candidate, objective: Objective) -> Validation:
    """Hold a candidate to the whole limit, and time it only if it is right."""
    result, conditions = evaluator.check(candidate), evaluator.conditions
    if result.errors is None:
        return Validation.wrong("structure", result.reason, placement=result.placement)
    try:
        breach = conditions.limits.violation(result.errors)
        check = None if breach else evaluator.final_check(candidate)
        checked = quality(conditions, candidate, result.errors, check)
        if breach := check.violation(conditions.limits) if check else breach:
            checked = checked.model_copy(update={"status": "provisional", "caveats": (breach,)})
            return Validation.wrong("numerics", breach, quality=checked, placement=result.placement)
        readings = tuple(islice(evaluator.confirm(candidate, check), PROCESS_PAIRS))
    except ChildError as error:
        return Validation.wrong("numerics", f"it does not run: {plain_error(str(error))}")
    if reason := over_resource_limit(conditions.resource_limits, readings):
        return Validation.wrong("limit", reason, quality=checked, placement=result.placement)
    right = Validation(verdict="tie", summary="", quality=checked, placement=result.placement)
    emulator = conditions.placement.emulator
    if not conditions.baseline.runs or not conditions.measures(objective.metric):
        why = f"times on {emulator} mean nothing" if emulator else "the baseline does not run"
        return right.model_copy(update={"summary": f"The candidate is right; {why}."})
    gain, latency = objective.interval(readings), Objective.named("latency", objective.criterion)
    verdict = "improved" if gain.low > MIN_GAIN else "slower" if gain.high < 1 / MIN_GAIN else "tie"
    worse = "slower" if objective == latency else f"worse in {objective.name}"
    words = {"improved": objective.better, "slower": worse, "tie": "neither better nor worse"}
    figure, losses = str(gain), slower_feeds(objective.amounts(readings))
    if objective.metric == "offload":
        before, after = readings[0].baseline.offload, readings[0].candidate.offload
        figure = f"{percent(before)} -> {percent(after)} on the target"
    return right.model_copy(
        update={
            "verdict": verdict,
            "summary": f"The candidate is right, and {words[verdict]}: {figure}.{losses}",
            "speedup": None if emulator else latency.interval(readings),
            "objective": Gain(name=objective.name, **vars(gain)),
            "latency": latency.amounts(readings),
            "process_pairs": PROCESS_PAIRS,
        }
    )
