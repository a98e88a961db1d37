"""Telling the user what a study is doing."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress

from autotune.store.records import Trial
from autotune.targets.placement import percent


class Progress:
    """Writes plain lines to standard error, which suits logs and notebooks.

    It keeps the `notices` for the report, and tells its `listeners` of each stage.
    """

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        # An offload reads better as a share than as a gain.
        self.by_offload = False
        self.notices: list[str] = []
        self.listeners: list[Callable[[str], None]] = []

    def say(self, line: str) -> None:
        """Show a line that stays."""
        if not self._quiet:
            with suppress(BrokenPipeError):  # A study goes on when nobody reads along.
                print(line, file=sys.stderr, flush=True)

    def begin(self, title: str) -> None:
        """Turn to the next of several studies, and forget the last one."""
        self.notices, self.listeners = [], []
        self.say(f"\n== {title}")

    def note(self, *notices: str) -> None:
        """Show notices that do not belong in the report."""
        for notice in notices:
            self.say(f"Note: {notice}")

    def notice(self, *notices: str) -> None:
        """Show notices that also belong in the report."""
        self.notices += notices
        self.note(*notices)

    def ask(self, question: str) -> str | None:
        """Wait for a line from the user, even when quiet. None means that input has ended."""
        print(question, end="", file=sys.stderr, flush=True)
        try:
            return input()
        except EOFError:
            return None

    def stage(self, name: str, seconds_left: float) -> None:
        """Announce the next stage."""
        for listener in self.listeners:
            listener(name)
        self.say(f"[{duration_text(seconds_left)} left] {name}")

    def trial(self, trial: Trial, best: Trial | None, seconds_left: float) -> None:
        """Show a finished trial."""
        outcome = self._figures(trial) or trial.result.status
        if trial.result.pruned:
            outcome = f"~{outcome}"
        detail = " | ".join(filter(None, (changes(trial, best), trial.result.reason)))
        if (
            (placement := trial.result.placement)
            and placement.device_seconds is not None
            and not (self.by_offload and trial.gains)
        ):
            detail = f"{percent(placement.offload)} on {placement.target} | {detail}"
        self.say(
            f"[{duration_text(seconds_left)} left] #{trial.number:<3} {outcome:<8} "
            f"{self.describe_best(best)} | {detail}"
        )

    def describe_best(self, best: Trial | None) -> str:
        """Name the best trial with its figure from the search, which is not yet a result."""
        return f"best #{best.number} ~{self._figures(best)}" if best else "no best trial yet"

    def _figures(self, trial: Trial) -> str:
        figures = [f"{gain:.2f}x" for gain in trial.gains]
        if figures and self.by_offload and trial.result.placement:
            figures[0] = percent(trial.result.placement.offload)
        return " ".join(figures)


def changes(trial: Trial, best: Trial | None) -> str:
    """Describe a trial by what sets it apart from the best one."""
    if best is None or best.number == trial.number:
        return str(trial.recipe)
    return trial.recipe.against(best.recipe)


def duration_text(seconds: float) -> str:
    """Write a duration as m:ss."""
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes}:{rest:02}"
