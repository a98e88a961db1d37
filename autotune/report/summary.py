"""The sentence that gives a study's verdict."""

from __future__ import annotations

from autotune.measure.stats import Interval
from autotune.objective.objective import MIN_GAIN, slower_feeds
from autotune.report.record import Record
from autotune.report.schema import Confirmation
from autotune.store.records import GIVEN
from autotune.targets.placement import percent

# Below this share a result is mostly the CPU's, and must not pass for the target's.
_MOSTLY = 0.5


def summary(record: Record, confirmation: Confirmation | None) -> str:
    """Put the verdict into a sentence or two."""
    text, placement = _verdict(record, confirmation), record.placement
    if (
        record.outcome.champion
        and record.objective.metric != "offload"
        and placement.offload < _MOSTLY
    ):
        text += f" Only {percent(placement.offload)} of its arithmetic is on {placement.target}."
    return text


def _verdict(record: Record, confirmation: Confirmation | None) -> str:
    verdict, objective, trials = record.outcome.verdict, record.objective, record.trials
    baseline, placement = record.conditions.baseline, record.placement
    gain, timed = confirmation and confirmation.gain, record.conditions.measures(objective.metric)
    unfit = f"The model cannot be used in a default session: {baseline.unfit}."
    if objective.metric == "compile" and verdict == "corrected":
        gain = None  # A baseline that the provider did not take has compiled nothing.
    cost = f" Its {objective.name} gain is {gain}." if gain and timed and baseline.runs else ""
    if objective.metric == "offload" and record.finalist:
        before = baseline.placement.offload if baseline.placement else 0
        cost = (
            f" The champion has {percent(placement.offload)} of its arithmetic "
            f"on {placement.target}, and the baseline {percent(before)}."
        )
    match verdict:
        case "improved" if objective.metric == "offload":
            return cost.strip()
        case "improved":
            losses = slower_feeds(confirmation.amounts[objective.metric]) if confirmation else ""
            return f"The champion is {objective.better} than the baseline: {gain}.{losses}"
        case "corrected":
            return f"{unfit} The champion is within every limit.{cost}"
        case "built":
            return f"The recipe is applied and within every limit, but no proven gain.{cost}"
        case "failed" if trials and trials[-1].origin == GIVEN:
            reason = trials[-1].result.reason or "it failed on held-out feeds or stress inputs"
            return f"The recipe fails on this model: {reason}."
        case "failed":
            return f"{unfit} No candidate within every limit was found."
        case "tie" if not timed:
            return f"Keep your model: times on {placement.emulator} cannot show a gain."
        case _:
            return _keep(record, confirmation.gain if confirmation else None)


def _keep(record: Record, gain: Interval | None) -> str:
    """Say why the champion is the original."""
    objective, trials, conditions = record.objective, record.trials, record.conditions
    if record.outcome.verdict == "unconfirmed":
        if trials and all(trial.result.status == "crashed" for trial in trials):
            return f"Keep your model for now: every trial {trials[-1].result.reason}."
        stopped = "user" in record.outcome.stop_reasons
        cause = "you ended the search" if stopped else "the budget ran out"
        return f"Keep your model for now: {cause} before a result was confirmed."
    if record.final_check and (breach := record.final_check.violation(conditions.limits)):
        tie = f"Nothing tried is provably {objective.better}"
        return f"{tie}, but the default session exceeds the quality limit: {breach}."
    if objective.metric == "offload" and (placement := conditions.baseline.placement):
        share = f"{percent(placement.offload)} of its arithmetic on {placement.target}"
        return f"Keep your model: it has {share}, and nothing tried that is right has more."
    best = f" The best candidate measured {gain}." if gain else ""
    margin = f"{MIN_GAIN - 1:.0%} {objective.better}"
    return f"Keep your model: nothing tried is both right and provably {margin}.{best}"
