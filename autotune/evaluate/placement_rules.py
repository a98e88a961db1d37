"""Judging where a candidate's nodes went, before any of it is run."""

from __future__ import annotations

from autotune.builder.cache import Candidate
from autotune.errors import InputError
from autotune.evaluate.placement import Placer
from autotune.measure.client import WorkerClient
from autotune.objective.metrics import left_over
from autotune.objective.objective import MIN_GAIN, objectives_of
from autotune.spec import Spec
from autotune.targets.placement import NONE_GIVEN, Placement, percent
from autotune.targets.readback import error_lines
from autotune.targets.target import Target


class PlacementRules:
    """The rules of placement. `bar` is the best gain so far, over the `opponent`."""

    def __init__(self, target: Target, spec: Spec, placer: Placer) -> None:
        self._target = target
        self.placer = placer
        self._whole = spec.require_offload
        self._metrics = [objective.metric for objective in objectives_of(spec)]
        if (self._whole or "offload" in self._metrics) and not target.offloads:
            raise InputError("There is nothing to offload on the CPU. Choose a target with --ep.")

    def open(
        self, candidate: Candidate, worker: WorkerClient, opponent: Candidate, bar: float = 0.0
    ) -> tuple[float, Placement, str]:
        """Return the seconds to compile, the placement, and why that will not do, if so.

        Where placement is likely to reject a candidate, a quick probe comes first.
        """
        if (self._whole or self._metrics[0] == "offload") and self._target.profile.probe:
            placement = self.placer.probe(candidate, worker)
            if reason := self.objection(placement) or self._behind(placement, opponent, bar):
                return 0.0, placement, reason
            if not self._target.runner:
                worker.restart()  # Ending a provider's session can hang; ending a process cannot.
        seconds, placement = self.placer.open(candidate, worker)
        reason = self.objection(placement) or self._behind(placement, opponent, bar)
        return seconds, placement, reason

    def objection(self, placement: Placement) -> str:
        """Say why a model with this placement can be no champion, or return ""."""
        if not placement.partitions:
            return f"{placement.target} took none of its nodes"
        if self._whole and placement.gap:
            left = ", ".join(dict.fromkeys(gap.op_type for gap in placement.gap))
            return f"--require-offload is set, and the CPU is left with {left}"
        return ""

    def _behind(self, placement: Placement, opponent: Candidate, bar: float) -> str:
        if bar and self._metrics == ["offload"]:
            gain = left_over(self.placer.of(opponent).offload) / left_over(placement.offload)
            if gain * MIN_GAIN < bar:
                return (
                    f"with {percent(placement.offload)} on the target it is behind the best trial"
                )
        return ""


def refusal_log(worker: WorkerClient, placement: Placement) -> tuple[str, ...]:
    """Find why nothing was placed. Few warnings matter, so a provider's reason goes first."""
    if placement.partitions:
        return ()
    return error_lines(worker.log(), warnings=all(g.reason == NONE_GIVEN for g in placement.gap))
