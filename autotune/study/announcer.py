"""Passing a study's stages and notices to the user, to `status` and to the report."""

from __future__ import annotations

from autotune.store.membership import Membership
from autotune.store.store import Store
from autotune.study.budget import Budget
from autotune.study.progress import Progress
from autotune.study.state import ACTIVITY, Activity


class Announcer:
    """Shows progress and remembers the notices. The command in charge also records the stage."""

    def __init__(
        self, progress: Progress, store: Store, budget: Budget, in_charge: Membership | None
    ) -> None:
        self.progress = progress
        progress.by_offload = store.spec.objective[0] == "offload"
        self.notices: list[str] = []
        self._store = store
        self._budget = budget
        self._in_charge = in_charge

    def stage(self, name: str) -> None:
        """Begin a stage."""
        if self._in_charge:
            self._in_charge.require_charge()
            self._store.put(
                ACTIVITY, Activity(name, self._store.connection.now() + self._budget.left)
            )
        self.progress.stage(name, self._budget.left)

    def notice(self, *notices: str) -> None:
        """Tell the user something that also belongs in the report."""
        for notice in notices:
            self.notices.append(notice)
            self.progress.say(f"Note: {notice}")
