"""From a decision to a bundle: the report, the replay, and last the handoff."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from autotune.builder.processes import Candidate
from autotune.bundle import write as bundle
from autotune.bundle.contents import BUNDLE, LOCK, json_bytes
from autotune.bundle.handoff import write_handoff
from autotune.bundle.privacy import private_settings, scrubbed
from autotune.bundle.rebuild import replay_staged
from autotune.configs.exchange import write_config
from autotune.evaluate.evaluator import Bench
from autotune.evaluate.records import REVISION, FinalCheck
from autotune.measure.child import ChildError
from autotune.measure.clock import OutOfTime
from autotune.model.facts import file_hash
from autotune.report.assemble import write_report
from autotune.report.schema import ConfigFile, Hotspots, Report, StopReason
from autotune.report.summary import Outcome
from autotune.store.store import Store
from autotune.study import gates
from autotune.study.announcer import Announcer
from autotune.study.budget import Budget
from autotune.study.finalize.validate import shipped
from autotune.study.finalize.verdict import Decision
from autotune.study.state import ORIGINAL, REPLAYED, REPORT
from autotune.targets.readback import Hotspot, hotspots

_PROFILED_RUNS = 5
_HOTSPOTS = 8


@dataclass(frozen=True)
class Publisher:
    """Publishes one decision. What is done `in_time` is left out when the budget is spent."""

    store: Store
    bench: Bench
    announcer: Announcer
    budget: Budget
    in_time: Callable[[], AbstractContextManager[None]]

    def publish(
        self, decision: Decision, reasons: Sequence[StopReason], folder: Path, *, own: bool
    ) -> Report:
        """Write a bundle into a folder. Only the study's `own` passes its gates."""
        store, bench, spec = self.store, self.bench, self.store.spec
        self.announcer.stage("Replaying and writing the bundle")
        champion, vetting = None, None
        if finalist := decision.finalist:
            champion, vetting = shipped(bench, finalist), finalist.vetting
        elif decision.verdict != "failed":
            champion, vetting = bench.default, self._vet_original()
        if own and vetting:
            gates.seal(store, "correctness")
            if decision.verdict != "unconfirmed":
                gates.seal(store, "performance")
        config = champion and write_config(spec, champion.recipe, champion.plan)
        if problems := bundle.alterations(folder):
            self.announcer.notice(f"The earlier bundle is kept beside the new one: {problems[0]}.")
        if champion and (keys := private_settings(champion.plan.data())):
            self.announcer.notice(f"The bundle keeps {', '.join(keys)} as you gave it, paths too.")
        outcome = Outcome(decision, champion, vetting, reasons, self.announcer.notices)
        report = write_report(store, bench, outcome)
        report = report.model_copy(update={"hotspots": self._hotspots(champion)})
        with bundle.staging(folder) as staged:
            if config:
                (staged / config.name).write_bytes(json_bytes(config.document))
                file = ConfigFile(name=config.name, unexpressed=config.unexpressed)
                report = report.model_copy(update={"config": file})
            try:
                if champion:
                    bundle.write_champion(staged, champion, bench, spec, bench.workload(vetting))
                    replay_staged(bench, staged)
            finally:
                report = self._finished(report, folder)
                bundle.write_reports(staged, report)
            if champion and own:
                store.put(REPLAYED, file_hash(staged / LOCK))
                gates.seal(store, "replay")
        if champion:
            done = gates.passed(store) if own else {}
            write_handoff(folder, report, {g: done.get(g) for g in gates.ORDER[:-1] if own})
            if own:
                gates.seal(store, "publication", folder)
        return report.model_copy(update={"bundle": folder / BUNDLE})

    def _finished(self, report: Report, folder: Path) -> Report:
        spec = self.store.spec
        places = [folder, self.bench.processes.scratch.parent, spec.model.parent, Path.cwd()]
        places += [path.parent for path in (spec.inputs, spec.dataset) if path]
        data = report.model_dump(mode="json") | {"seconds": round(self.budget.spent, 1)}
        feeds = self.bench.feeds
        private = "inputs" in spec.leave_out and not feeds.made_up
        names = [feed.name for feed in (*feeds.search, *feeds.held_out) if private]
        return Report.model_validate(scrubbed(data, places, names))

    def _vet_original(self) -> FinalCheck | None:
        earlier = self.store.get(ORIGINAL)
        if earlier is None or earlier.revision < REVISION:
            with suppress(OutOfTime, ChildError), self.in_time():
                self.store.put(
                    ORIGINAL, self.bench.checker.vet(self.bench.default, self.bench.limits)
                )
        return self.store.get(ORIGINAL)

    def _hotspots(self, champion: Candidate | None) -> Hotspots:
        bench, earlier = self.bench, self.store.get(REPORT)
        if champion and not bench.processes.target.emulated:
            with suppress(OutOfTime, ChildError), self.in_time():
                before = self._profile(bench.default) if bench.baseline.runs else ()
                after = before if champion is bench.default else self._profile(champion)
                return Hotspots(before=before, after=after)
        same = champion and earlier and earlier.champion_sha256 == champion.file.sha256
        return earlier.hotspots if earlier and same else Hotspots()

    def _profile(self, candidate: Candidate) -> tuple[Hotspot, ...]:
        with self.bench.processes.worker() as worker:
            feed = self.bench.feeds.typical
            events = worker.profile(candidate.file, candidate.plan.data(), feed, _PROFILED_RUNS)
        return tuple(hotspots(events, by_operator=True, runs=_PROFILED_RUNS)[:_HOTSPOTS])
