"""How a command ended, and the sentence that says so."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from autotune.builder.processes import Candidate
from autotune.evaluate.evaluator import Bench
from autotune.evaluate.records import FinalCheck
from autotune.measure.stats import Interval
from autotune.objective.metrics import HOLD_WHEN_EMULATED
from autotune.objective.objective import MIN_GAIN, slower_feeds
from autotune.report.schema import Confirmation, StopReason
from autotune.store.records import Trial
from autotune.study.finalize.verdict import Decision
from autotune.study.state import GIVEN
from autotune.targets.placement import Placement, percent

# Below this share a result is mostly the CPU's, and must not pass for the target's.
_MOSTLY = 0.5


@dataclass(frozen=True)
class Outcome:
    """How a command ended. `vetting` is the champion's, be it a finalist or the original."""

    decision: Decision
    champion: Candidate | None
    vetting: FinalCheck | None
    stop_reasons: Sequence[StopReason]
    notices: Sequence[str]

    def placement(self, bench: Bench) -> Placement:
        """Say where the champion ran."""
        finalist = self.decision.finalist
        found = finalist.placement if finalist else bench.baseline.placement
        return found or Placement.trivial(bench.processes.target)


def summary(
    outcome: Outcome, bench: Bench, confirmation: Confirmation | None, trials: Sequence[Trial]
) -> str:
    """Put the verdict into a sentence or two."""
    placement = outcome.placement(bench)
    text = _verdict(outcome, bench, confirmation, trials)
    timed = outcome.decision.objective.metric != "offload"
    if outcome.champion and timed and placement.offload < _MOSTLY:
        text += f" Only {percent(placement.offload)} of its arithmetic is on {placement.target}."
    return text


def _verdict(
    outcome: Outcome, bench: Bench, confirmation: Confirmation | None, trials: Sequence[Trial]
) -> str:
    decision, target = outcome.decision, bench.processes.target
    objective, gain = decision.objective, confirmation.gain if confirmation else None
    unfit = f"The model will not do in a default session: {bench.baseline.unfit}."
    timed = not target.emulated or objective.metric in HOLD_WHEN_EMULATED
    if objective.metric == "compile" and decision.verdict == "corrected":
        gain = None  # A baseline that the provider did not take has compiled nothing.
    cost = (
        f" Its {objective.name} gain is {gain}." if gain and timed and bench.baseline.runs else ""
    )
    if objective.metric == "offload" and decision.finalist and decision.finalist.placement:
        before = bench.baseline.placement.offload if bench.baseline.placement else 0
        cost = (
            f" The champion has {percent(decision.finalist.placement.offload)} of its arithmetic "
            f"on {target.name}, and the baseline {percent(before)}."
        )
    match decision.verdict:
        case "improved" if objective.metric == "offload":
            return cost.strip()
        case "improved":
            losses = _losses(decision, confirmation)
            return f"The champion is {objective.better} than the baseline: {gain}.{losses}"
        case "corrected":
            return f"{unfit} The champion is within every limit.{cost}"
        case "built":
            return f"The recipe is applied and within every limit, but no proven gain.{cost}"
        case "failed" if trials and trials[-1].origin == GIVEN.name:
            reason = trials[-1].result.reason or "it failed on held-out feeds or at other sizes"
            return f"The recipe will not do on this model: {reason}."
        case "failed":
            return f"{unfit} No candidate within every limit was found."
        case "tie" if not timed:
            return f"Keep your model: times on {target.emulator} cannot show a gain."
        case _:
            return _keep(outcome, bench, gain, trials)


def _keep(outcome: Outcome, bench: Bench, gain: Interval | None, trials: Sequence[Trial]) -> str:
    """Say why the champion is the original."""
    objective, placement = outcome.decision.objective, bench.baseline.placement
    if outcome.decision.verdict == "unconfirmed":
        if trials and all(trial.result.status == "crashed" for trial in trials):
            return f"Keep your model for now: every trial {trials[-1].result.reason}."
        cause = "you ended the search" if "user" in outcome.stop_reasons else "the budget ran out"
        return f"Keep your model for now: {cause} before a result was confirmed."
    if outcome.vetting and (breach := outcome.vetting.breach(bench.limits)):
        better = objective.better
        return f"Nothing tried is provably {better}, but the default session is off: {breach}."
    if objective.metric == "offload" and placement:
        share = f"{percent(placement.offload)} of its arithmetic on {placement.target}"
        return f"Keep your model: it has {share}, and nothing tried that is right has more."
    best = f" The best candidate measured {gain}." if gain else ""
    margin = f"{MIN_GAIN - 1:.0%} {objective.better}"
    return f"Keep your model: nothing tried is both right and provably {margin}.{best}"


def _losses(decision: Decision, confirmation: Confirmation | None) -> str:
    metric = decision.objective.metric
    return slower_feeds(confirmation.amounts[metric]) if confirmation else ""
