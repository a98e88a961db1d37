"""Putting a study's record into a report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from statistics import median

from autotune.evaluate.records import MAX_GROWTH, MAX_LOOKS, Finalist
from autotune.measure.stats import NO_CHANGE, Interval
from autotune.objective.objective import Objective, objectives_of
from autotune.report.advice import advice, failures
from autotune.report.command import command_line
from autotune.report.costs import costs, memory_warning
from autotune.report.history import (
    comparable,
    history,
    importance,
    is_misleading,
    untried,
    worth_in_search,
)
from autotune.report.precision import precision
from autotune.report.quality import quality
from autotune.report.record import Record
from autotune.report.schema import (
    Amplifier,
    Change,
    Confirmation,
    Disqualified,
    Gain,
    Point,
    Report,
)
from autotune.report.summary import summary
from autotune.space.precision import QUANTIZE
from autotune.space.recipe import Recipe
from autotune.store.ranking import pareto_front


def assemble(record: Record) -> Report:
    """Make the report. It depends on nothing but the record."""
    spec, outcome, trials = record.spec, record.outcome, record.trials
    conditions = outcome.conditions
    finalist, finalists, champion = record.finalist, record.finalists, outcome.champion
    objectives, latency = objectives_of(spec), Objective.named("latency", spec.criterion)
    confirmed = finalist or next((f for f in reversed(finalists) if f.confirmed), None)
    limited = [Objective.named(limit.metric) for limit in conditions.resource_limits]
    confirmation = _confirmation(record.objective, [*objectives, *limited, latency], confirmed)
    errors = finalist.errors if finalist else conditions.baseline.errors
    before = finalists[: finalists.index(finalist)] if finalist else ()
    looks, worth = (
        sum(bool(f.vetting and (f.breach or not f.early)) for f in before),
        _worth(record),
    )
    cpus = finalist.cpu_notice if finalist else conditions.cpu_notice
    readings = finalist.confirmation if finalist else ()
    cost = costs(conditions, champion, readings) if champion else None
    noted = [*conditions.guessed_sizes, conditions.amplification_notice, cpus, memory_warning(cost)]
    warnings = tuple(filter(None, noted))
    report = Report(
        verdict=outcome.verdict,
        summary=summary(record, confirmation),
        speedup=_interval(latency, record),
        objective=_gain(record.objective, record),
        objectives=tuple(_gain(objective, record) for objective in objectives),
        criterion=latency.criterion,
        quality=quality(
            conditions, champion, errors, record.final_check, looks * (looks >= MAX_LOOKS)
        ),
        costs=cost,
        amplification=_amplifier(record),
        placement=record.placement,
        baseline_placement=conditions.baseline.placement,
        context=spec.context if finalist and finalist.compiled and spec.context != "off" else None,
        divergence=record.divergence,
        failures=failures(record),
        stop_reasons=outcome.stop_reasons,
        changes=_changes(record, worth),
        precision=precision(record.space, champion),
        confirmation=confirmation,
        front=_front(record),
        disqualified=tuple(
            Disqualified(trial=f.trial, reason=f.breach) for f in finalists if f.breach
        ),
        baseline_fault=conditions.baseline.unfit,
        trials=Counter(trial.result.status for trial in trials),
        history=history(trials, spec.objective),
        worth=worth,
        importance=importance(worth),
        untried=untried(record.space, trials) if record.space else (),
        hotspots=outcome.hotspots,
        config=outcome.config,
        serving=outcome.serving,
        holds=_holds(record),
        model=conditions.model.file.path.name,
        model_sha256=conditions.model.file.sha256,
        champion_sha256=champion.file.sha256 if champion else None,
        processor=conditions.processor,
        threads=spec.threads,
        toolchain=conditions.toolchain | outcome.plugins,
        notices=(*dict.fromkeys([*outcome.notices, *warnings, *_notices(record)]),),
        warnings=warnings,
        seconds=outcome.seconds,
        date=outcome.date,
        command=command_line(spec),
    )
    return report.model_copy(update={"advice": tuple(advice(report, record))})


def _notices(record: Record) -> Iterator[str]:
    finalist, champion, model = record.finalist, record.outcome.champion, record.conditions.model
    if finalist is None or champion is None:
        return
    if finalist.uncompiled:
        yield f"It is not compiled ahead: {finalist.uncompiled}."
    for knob, reason in finalist.removed.items():
        yield f"{knob} was taken out of #{finalist.trial}: {reason}."
    grown = champion.file.size > MAX_GROWTH * model.file.size
    if grown and len(champion.built.changes) > 1 and not finalist.worth:
        yield "There was no time to measure whether each setting is worth the larger file."
    if (opset := champion.built.opset) and opset != model.opset:
        yield f"The graph was upgraded from opset {model.opset} to {opset}."


def _amplifier(record: Record) -> Amplifier | None:
    if (found := record.conditions.amplification) is None:
        return None
    return Amplifier(
        node=found.node, op_type=found.op_type, error=found.error, kept_nodes=len(found.kept)
    )


def _worth(record: Record) -> dict[str, float]:
    """Give each knob's worth: from the champion without it, or else from pairs of trials."""
    space, trials, champion = record.space, record.trials, record.finalist
    if space is None or record.spec.objective[0] == "offload":
        return {}
    tried = dict.fromkeys(name for trial in trials if trial.gains for name in trial.recipe.knobs)
    own = champion.recipe if champion else Recipe()
    found = {n: worth_in_search(space, comparable(space, trials, own, [n]), [n]) for n in tried}
    if champion:
        found |= {k: v for k, v in champion.worth.items() if k in champion.recipe.knobs}
    if champion and champion.confirmed:
        result = objectives_of(record.spec)[0].gain(champion.confirmation)
        if is_misleading(trials[champion.trial], result):
            found = {}
        for name in own.knobs:
            if not space.changed({k: v for k, v in own.knobs.items() if k != name}):
                found[name] = result  # Without it nothing is left.
    return dict(sorted(((k, v) for k, v in found.items() if v), key=lambda item: -item[1]))


def _holds(record: Record) -> tuple[str, ...]:
    """A champion that is the original file cannot be left out."""
    if (champion := record.outcome.champion) is None:
        return ()
    kept = {"model"} if champion.file.sha256 == record.conditions.model.file.sha256 else set()
    own = ["model"] if record.conditions.made_up_feeds else ["model", "inputs"]
    return tuple(part for part in own if part in kept or part not in record.spec.leave_out)


def _interval(objective: Objective, record: Record) -> Interval | None:
    """Give the champion's gain: never the search's figure, and exactly 1 for the original."""
    conditions, finalist = record.conditions, record.finalist
    comparable = conditions.baseline.runs and conditions.measures(objective.metric)
    if not comparable or record.outcome.champion is None:
        return None
    if finalist is None:
        return NO_CHANGE
    return objective.confirmed(finalist.confirmation) if finalist.confirmed else None


def _gain(objective: Objective, record: Record) -> Gain:
    interval = _interval(objective, record)
    return Gain(name=objective.name, **(asdict(interval) if interval else {}))


def _confirmation(
    objective: Objective, shown: Sequence[Objective], finalist: Finalist | None
) -> Confirmation | None:
    if finalist is None or not finalist.confirmed:
        return None
    return Confirmation(
        trial=finalist.trial,
        knobs=finalist.recipe.knobs,
        process_pairs=len(finalist.confirmation),
        gain=objective.confirmed(finalist.confirmation),
        amounts={each.metric: each.amounts(finalist.confirmation) for each in shown},
        gains=tuple(objective.gain([reading]) for reading in finalist.confirmation),
        pairs=tuple(
            tuple((median(pair.baseline), median(pair.candidate)) for pair in reading.pairs)
            for reading in finalist.confirmation
        ),
    )


def _front(record: Record) -> tuple[Point, ...]:
    names, out = record.spec.objective, {each.trial for each in record.finalists if each.breach}
    trials = [trial for trial in record.trials if trial.number not in out]
    return tuple(
        Point(trial=t.number, gains=dict(zip(names, t.gains, strict=True)), knobs=t.recipe.knobs)
        for t in (pareto_front(trials) if len(names) > 1 else ())
        if max(t.gains) > 1  # The baseline beats any other.
    )


def _changes(record: Record, worth: Mapping[str, float]) -> tuple[Change, ...]:
    if not (record.space and record.finalist and record.outcome.champion):
        return ()
    values, counts = record.finalist.recipe.knobs, record.outcome.champion.built.changes
    return tuple(
        Change(
            knob=knob.name,
            value=values[knob.name],
            sites=None if knob.unless else counts.get(knob.transform or knob.kernel or ""),
            worth=worth.get(knob.name),
            why=knob.why,
        )
        for knob in record.space.knobs
        if knob.name in values and (knob.transform != QUANTIZE or QUANTIZE in counts)
    )
