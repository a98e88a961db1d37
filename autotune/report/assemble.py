"""Putting a study's outcome into a report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from statistics import median

from autotune.builder.processes import Candidate
from autotune.evaluate.evaluator import Bench
from autotune.measure.stats import NO_CHANGE, Interval
from autotune.objective.metrics import HOLD_WHEN_EMULATED
from autotune.objective.objective import Objective, objectives_of
from autotune.report.advice import advice, failures
from autotune.report.command import command_line
from autotune.report.costs import costs
from autotune.report.history import history, importance, untried, worth_in_search
from autotune.report.precision import precision
from autotune.report.quality import quality
from autotune.report.schema import (
    Amplifier,
    Change,
    Confirmation,
    Disqualified,
    Gain,
    Point,
    Report,
)
from autotune.report.summary import Outcome, summary
from autotune.space.precision import QUANTIZE
from autotune.spec import Spec
from autotune.store.ranking import front
from autotune.store.store import Store
from autotune.study.budget import MAX_GROWTH
from autotune.study.finalize.validate import MAX_LOOKS
from autotune.study.state import (
    DIAGNOSIS,
    FINALISTS,
    IDENTITY,
    PROBED,
    Finalist,
    require_study_plugins,
)


def write_report(store: Store, bench: Bench, outcome: Outcome) -> Report:
    """Assemble the report from the study's record."""
    identity, finalists = store.get(IDENTITY), store.get(FINALISTS) or []
    assert identity is not None
    probed = store.get(PROBED)
    decision, objectives = outcome.decision, objectives_of(store.spec)
    champion, latency = decision.finalist, Objective.named("latency", store.spec.criterion)
    confirmed = champion or next((f for f in reversed(finalists) if f.confirmation), None)
    limited = [Objective.named(resource_limit.metric) for resource_limit in bench.resource_limits]
    confirmation = _confirmation(decision.objective, [*objectives, *limited, latency], confirmed)
    errors = champion.errors if champion else bench.baseline.errors
    looks, trials = finalists.index(champion) if champion else 0, store.trials()
    diagnosis, compiled = store.get(DIAGNOSIS), champion and champion.compiled
    shipped, worth = outcome.champion, _worth(store, champion)
    timed_under = champion.cpu_notice if champion else bench.cpu_notice
    warnings = tuple(filter(None, [bench.amplification_notice, timed_under]))
    report = Report(
        verdict=decision.verdict,
        summary=summary(outcome, bench, confirmation, trials),
        speedup=_interval(latency, bench, outcome),
        objective=_gain(decision.objective, bench, outcome),
        objectives=tuple(_gain(objective, bench, outcome) for objective in objectives),
        criterion=latency.criterion,
        quality=quality(
            bench, shipped or bench.default, errors, outcome.vetting, looks * (looks >= MAX_LOOKS)
        ),
        costs=shipped and costs(bench, shipped, champion.confirmation if champion else ()),
        amplification=_amplifier(bench),
        placement=outcome.placement(bench),
        baseline_placement=bench.baseline.placement,
        context=store.spec.context if compiled and store.spec.context != "off" else None,
        divergence=diagnosis.divergence if diagnosis else None,
        failures=failures(bench, store.spec, trials),
        stop_reasons=tuple(outcome.stop_reasons),
        changes=_changes(store, outcome, worth),
        precision=precision(probed.space if probed else None, outcome.champion),
        confirmation=confirmation,
        front=_front(store),
        disqualified=tuple(
            Disqualified(trial=f.trial, reason=f.breach) for f in finalists if f.breach
        ),
        baseline_fault=bench.baseline.unfit,
        trials=Counter(trial.result.status for trial in trials),
        history=history(trials, store.spec.objective),
        worth=worth,
        importance=importance(worth),
        untried=untried(probed.space, trials) if probed else (),
        holds=_holds(store.spec, bench, outcome.champion) if outcome.champion else (),
        model=bench.model.file.path.name,
        model_sha256=identity.model,
        champion_sha256=outcome.champion.file.sha256 if outcome.champion else None,
        processor=identity.processor,
        threads=bench.processes.target.threads,
        toolchain=bench.processes.toolchain | require_study_plugins(store),
        notices=(*dict.fromkeys([*outcome.notices, *warnings, *_notices(bench, outcome)]),),
        warnings=warnings,
        seconds=0,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command_line(store.spec),
    )
    return report.model_copy(update={"advice": tuple(advice(report, store.spec, bench, trials))})


def _notices(bench: Bench, outcome: Outcome) -> Iterator[str]:
    if (finalist := outcome.decision.finalist) is None or outcome.champion is None:
        return
    if finalist.uncompiled:
        yield f"It is not compiled ahead: {finalist.uncompiled}."
    for knob, reason in finalist.removed.items():
        yield f"{knob} was taken out of #{finalist.trial}: {reason}."
    grown = outcome.champion.file.size > MAX_GROWTH * bench.model.file.size
    if grown and len(outcome.champion.built.changes) > 1 and not finalist.worth:
        yield "There was no time to measure whether each setting is worth the larger file."
    if (opset := outcome.champion.built.opset) and opset != bench.model.opset:
        yield f"The graph was upgraded from opset {bench.model.opset} to {opset}."


def _amplifier(bench: Bench) -> Amplifier | None:
    if (found := bench.amplification) is None:
        return None
    return Amplifier(
        node=found.node, op_type=found.op_type, error=found.error, kept_nodes=len(found.kept)
    )


def _worth(store: Store, champion: Finalist | None) -> dict[str, float]:
    """Give each knob's worth: from the champion without it, or else from pairs of trials."""
    probed, trials = store.get(PROBED), store.trials()
    if probed is None or store.spec.objective[0] == "offload":
        return {}
    tried = dict.fromkeys(name for trial in trials if trial.gains for name in trial.recipe.knobs)
    found = {name: worth_in_search(probed.space, trials, [name]) for name in tried}
    if champion:
        found |= {k: v for k, v in champion.worth.items() if k in champion.recipe.knobs}
        for name in champion.recipe.knobs if champion.confirmation else ():
            rest = {k: v for k, v in champion.recipe.knobs.items() if k != name}
            if not probed.space.changed(rest):  # Then its worth is the result itself.
                found[name] = objectives_of(store.spec)[0].gain(champion.confirmation)
    return dict(sorted(((k, v) for k, v in found.items() if v), key=lambda item: -item[1]))


def _holds(spec: Spec, bench: Bench, champion: Candidate) -> tuple[str, ...]:
    """A champion that is the original file cannot be left out."""
    kept = {"model"} if champion.file.sha256 == bench.model.file.sha256 else set()
    own = ["model"] if bench.feeds.made_up else ["model", "inputs"]
    return tuple(part for part in own if part in kept or part not in spec.leave_out)


def _interval(objective: Objective, bench: Bench, outcome: Outcome) -> Interval | None:
    """Give the champion's gain: never the search's figure, and exactly 1 for the original."""
    finalist = outcome.decision.finalist
    if not bench.baseline.runs or outcome.champion is None:
        return None
    if bench.processes.target.emulated and objective.metric not in HOLD_WHEN_EMULATED:
        return None
    if finalist is None:
        return NO_CHANGE
    return objective.interval(finalist.confirmation) if finalist.confirmation else None


def _gain(objective: Objective, bench: Bench, outcome: Outcome) -> Gain:
    interval = _interval(objective, bench, outcome)
    return Gain(name=objective.name, **(asdict(interval) if interval else {}))


def _confirmation(
    objective: Objective, shown: Sequence[Objective], finalist: Finalist | None
) -> Confirmation | None:
    if finalist is None or not finalist.confirmation:
        return None
    return Confirmation(
        trial=finalist.trial,
        knobs=finalist.recipe.knobs,
        process_pairs=len(finalist.confirmation),
        gain=objective.interval(finalist.confirmation),
        amounts={each.metric: each.amounts(finalist.confirmation) for each in shown},
        gains=tuple(objective.gain([reading]) for reading in finalist.confirmation),
        pairs=tuple(
            tuple((median(pair.baseline), median(pair.candidate)) for pair in reading.pairs)
            for reading in finalist.confirmation
        ),
    )


def _front(store: Store) -> tuple[Point, ...]:
    names = store.spec.objective
    return tuple(
        Point(trial=t.number, gains=dict(zip(names, t.gains, strict=True)), knobs=t.recipe.knobs)
        for t in (front(store.trials()) if len(names) > 1 else ())
        if max(t.gains) > 1  # The baseline beats any other.
    )


def _changes(store: Store, outcome: Outcome, worth: Mapping[str, float]) -> tuple[Change, ...]:
    probed, finalist = store.get(PROBED), outcome.decision.finalist
    if not (probed and finalist and outcome.champion):
        return ()
    values, counts = finalist.recipe.knobs, outcome.champion.built.changes
    return tuple(
        Change(
            knob=knob.name,
            value=values[knob.name],
            sites=None if knob.unless else counts.get(knob.transform or knob.kernel or ""),
            worth=worth.get(knob.name),
            why=knob.why,
        )
        for knob in probed.space.knobs
        if knob.name in values and (knob.transform != QUANTIZE or QUANTIZE in counts)
    )
