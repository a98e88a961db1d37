"""One report for all the models of a program."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from autotune.measure.stats import NO_CHANGE, Interval
from autotune.objective.objective import MIN_GAIN
from autotune.report.schema import Report, Verdict
from autotune.report.wording import count


class ProgramReport(BaseModel):
    """The gain in the time of all models together, each weighted by its `shares` of that time.

    `models` has each model's own report, and `skipped` the reason for each that has none.
    """

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    verdict: Verdict
    summary: str
    speedup: Interval
    share_of_program: float
    shares: dict[str, float]
    models: dict[str, Report]
    skipped: dict[str, str]
    # Where this copy was written.
    folder: Path | None = Field(default=None, exclude=True)


def combine(
    seconds: Mapping[str, float],
    program_seconds: float,
    models: Mapping[str, Report],
    skipped: Mapping[str, str],
    *,
    waiting: bool,
) -> ProgramReport:
    """Weigh each model's confirmed gain by its recorded time. The interval's ends go with theirs.

    `waiting` says that a study has yet to publish anything.
    """
    total = sum(seconds.values())
    shares = {name: each / total for name, each in seconds.items()}
    gains = dict.fromkeys(shares, NO_CHANGE) | {
        n: r.speedup for n, r in models.items() if r.speedup
    }
    ends = ("estimate", "low", "high")
    speedup = Interval(
        *(total / sum(seconds[n] / getattr(g, end) for n, g in gains.items()) for end in ends)
    )
    verdicts = [report.verdict for report in models.values()]
    share = min(1, total / program_seconds)
    verdict: Verdict = "tie"
    if speedup.low > MIN_GAIN:
        verdict = "improved"
    elif "corrected" in verdicts:
        verdict = "corrected"
    elif waiting or "unconfirmed" in verdicts:
        verdict = "unconfirmed"
    elif set(verdicts) <= {"failed"}:
        verdict = "failed"
    faster = f"{verdicts.count('improved')} of {count(len(shares), 'model')} improved"
    summary = {
        "improved": f"The models together are faster: {speedup}, with {faster}.",
        "failed": "No model could be tuned.",
        "corrected": f"A model was wrong in the program's session. Speed in models: {speedup}.",
        "unconfirmed": f"No gain of the whole is confirmed yet: {faster}.",
        "tie": f"Nothing makes the time in models clearly shorter: {faster}.",
    }[verdict]
    return ProgramReport(
        verdict=verdict,
        summary=f"{summary} Models took {share:.0%} of the recorded run.",
        speedup=speedup,
        share_of_program=share,
        shares=shares,
        models=dict(models),
        skipped=dict(skipped),
    )
