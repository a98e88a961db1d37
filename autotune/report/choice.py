"""One report for a model's studies on several targets."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from autotune.measure.stats import NO_CHANGE, Interval
from autotune.objective.objective import MIN_GAIN
from autotune.report.schema import Report, Verdict


class Standing(BaseModel):
    """A target's champion against the one baseline, or the `reason` that there is no figure."""

    model_config = ConfigDict(frozen=True)

    gain: Interval | None = None
    process_pairs: int = 0
    reason: str = ""
    wrong: bool = False

    def __str__(self) -> str:
        return self.reason or str(self.gain)


class ChoiceReport(BaseModel):
    """Which `target` to use, and its gain on the `objective` over the session on `baseline`.

    `targets` has each study's own report, whose gain is over that target's own plain session.
    """

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    verdict: Verdict
    summary: str
    objective: str
    speedup: Interval | None
    target: str
    baseline: str
    standings: dict[str, Standing]
    targets: dict[str, Report]
    # Where this copy was written, and the chosen target's bundle there.
    folder: Path | None = Field(default=None, exclude=True)
    bundle: Path | None = Field(default=None, exclude=True)


NOT_TIMED = Standing(reason="there was no time to confirm it against the baseline")


def own_standing(report: Report) -> Standing:
    """Take the figure of the baseline's own target from its study."""
    gain, confirmation = report.objective, report.confirmation
    if report.verdict == "unconfirmed":
        return Standing(gain=NO_CHANGE, reason="the original, since no gain is confirmed yet")
    if gain.estimate is None or gain.low is None or gain.high is None:
        return Standing(reason=report.summary.removesuffix("."))
    pairs = confirmation.process_pairs if confirmation and report.changes else 0
    return Standing(gain=Interval(gain.estimate, gain.low, gain.high), process_pairs=pairs)


def choose(
    baseline: str, objective: str, standings: Mapping[str, Standing], reports: Mapping[str, Report]
) -> ChoiceReport:
    """Stay on the baseline's target unless another is confirmed, and clearly ahead of it."""
    own = reports.get(baseline)
    gains = {name: each.gain for name, each in standings.items() if each.gain}
    mine = gains.pop(baseline, None)
    bar = MIN_GAIN * mine.estimate if mine else 0
    verdict: Verdict = own.verdict if own else "unconfirmed"
    if standings[baseline].wrong:
        verdict = "failed"
    # Where the baseline is wrong, a target has only to beat what is right on the first one.
    least = bar if verdict in ("corrected", "failed") else MIN_GAIN
    ahead = [n for n, gain in gains.items() if gain.low > least and gain.estimate > bar]
    target = max(ahead, key=lambda name: gains[name].estimate, default=baseline)
    gain = gains.get(target, mine)
    unfinished = NOT_TIMED in standings.values() or "unconfirmed" in (
        r.verdict for r in reports.values()
    )
    if ahead:
        verdict = "improved" if gains[target].low > MIN_GAIN else "corrected"
    elif verdict == "tie" and unfinished:
        verdict = "unconfirmed"
    better = "faster" if objective == "latency" else f"better in {objective}"
    against = f"the original on {baseline}"
    summary = {
        "improved": f"Use {target}: its champion is {better} than {against}: {gain}.",
        "corrected": f"Use {target}: its champion is right, which {against} is not.",
        "failed": "No target runs the model within the limits.",
        "unconfirmed": f"Keep {against} for now: the budget ran out before a gain was confirmed.",
    }.get(verdict, f"Keep {against}: no target is clearly better.")
    return ChoiceReport(
        verdict=verdict,
        summary=summary,
        objective=objective,
        speedup=(gain or NO_CHANGE) if objective == "latency" and verdict != "failed" else None,
        target=target,
        baseline=baseline,
        standings=dict(standings),
        targets=dict(reports),
    )
