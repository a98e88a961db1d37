"""The end of a command: what the report says of the champion, its bundle, and the last gates."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from autotune.builder.cache import Candidate
from autotune.bundle.contents import BUNDLE
from autotune.bundle.handoff import write_handoff
from autotune.evaluate.evaluator import TargetEvaluator
from autotune.evaluate.records import REVISION
from autotune.hub.layout import WRITTEN_BACK, may_write, remove_written_back, write_back
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.report.record import Outcome
from autotune.report.schema import Report, Serving, StopReason
from autotune.store.store import Store
from autotune.study import budget, gates, state
from autotune.study.finalize.publish import profile, publication_notices, publish
from autotune.study.finalize.serving import hub_folder, serving
from autotune.study.finalize.verdict import Decision
from autotune.study.progress import Progress


def conclude(
    evaluator: TargetEvaluator,
    store: Store,
    progress: Progress,
    decision: Decision,
    reasons: Sequence[StopReason],
    to: Path,
    *,
    own: bool = True,
) -> Report:
    """Write a bundle into a folder. Only the study's `own` passes its gates."""
    clock = evaluator.builds.processes.clock
    progress.stage("Replaying and writing the bundle", clock.left)
    finalist = decision.finalist
    champion = evaluator.shipped(finalist) if finalist else None
    needed = budget.FinalTime.of(evaluator, store.trials()[finalist.trial] if finalist else None)
    last, served = store.get(state.REPORT), None
    with clock.within(clock.left - needed.publishing):
        if not finalist and decision.verdict != "failed":
            champion = _checked_original(evaluator, store)
        probed = store.get(state.PROBED) if evaluator.spec.searches else None
        hotspots = profile(evaluator, champion, probed.space if probed else None, last)
        if champion and finalist:
            served = serving(evaluator, champion, finalist.vetting, last)
    progress.notice(*publication_notices(champion, to))
    source = hub_folder(evaluator, champion) if champion and not (served and served.unfit) else None
    if source and not may_write(to / WRITTEN_BACK):
        progress.notice(f"'{WRITTEN_BACK}' in the study's folder is not autotune's, so it stays.")
        source = None
    if source:
        served = (served or Serving(drop_in=True)).model_copy(update={"folder": WRITTEN_BACK})
    outcome = Outcome(
        verdict=decision.verdict,
        objective=decision.objective.name,
        trial=finalist.trial if finalist else None,
        early=bool(finalist and finalist.early),
        champion=champion,
        conditions=evaluator.conditions,
        stop_reasons=tuple(reasons),
        notices=tuple(progress.notices),
        hotspots=hotspots,
        plugins=state.require_study_plugins(store),
        serving=served,
    )
    return _published(evaluator, store, outcome, source, to, own=own)


def _checked_original(evaluator: TargetEvaluator, store: Store) -> Candidate:
    original, check = evaluator.builds.original(), store.get(state.ORIGINAL)
    if check is None or check.revision < REVISION:
        with suppress(OutOfTime, ChildError):
            store.put(state.ORIGINAL, evaluator.final_check(original))
    return original


def _published(
    evaluator: TargetEvaluator,
    store: Store,
    outcome: Outcome,
    source: Path | None,
    to: Path,
    *,
    own: bool,
) -> Report:
    champion = outcome.champion
    record = state.read_record(store, outcome)
    if own and record.final_check:
        gates.seal(store, "correctness")
        if outcome.verdict != "unconfirmed":
            gates.seal(store, "performance")

    def replayed(lock: str) -> None:
        if own:
            store.put(state.REPLAYED, lock)
            gates.seal(store, "replay")

    outcome, report = publish(evaluator, record, to, replayed)
    remove_written_back(to / WRITTEN_BACK)
    if champion and source:
        code = evaluator.spec.trust_remote_code
        write_back(source, champion.file, to / WRITTEN_BACK, code=code)
    if champion:
        done = gates.passed(store) if own else {}
        write_handoff(to, report, {gate: done.get(gate) for gate in gates.ORDER[:-1] if own})
    if own:
        if champion:
            gates.seal(store, "publication", to)
        store.put(state.OUTCOME, outcome)
        store.put(state.REPORT, report)
        store.put(state.STAGE, "done")
        store.put(state.SEARCHED, None)
    return report.model_copy(update={"bundle": to / BUNDLE})
