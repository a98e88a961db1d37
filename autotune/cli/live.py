"""Progress on a terminal: finished trials scroll, and one live line counts down."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.text import Text

from autotune.store.records import Trial
from autotune.study.progress import Progress, duration_text


class LiveProgress(Progress):
    """Redraws once a second, which is too seldom to disturb a timed block."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._stage = "Starting"
        self._best: Trial | None = None
        self._ends = time.monotonic()
        self.live = Live(self, console=console, refresh_per_second=1, transient=True)

    def ask(self, question: str) -> str | None:
        self.live.stop()
        try:
            return super().ask(question)
        finally:
            self.live.start()

    def begin(self, title: str) -> None:
        self._best = None
        super().begin(title)

    def say(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    def stage(self, name: str, seconds_left: float) -> None:
        self._stage, self._ends = name, time.monotonic() + seconds_left
        super().stage(name, seconds_left)

    def trial(self, trial: Trial, best: Trial | None, seconds_left: float) -> None:
        self._best = best
        super().trial(trial, best, seconds_left)

    def __rich__(self) -> Text:
        left = duration_text(self._ends - time.monotonic())
        return Text(f"{self._stage} | {self.describe_best(self._best)} | {left} left", "bold")


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """Yield the kind of progress that suits standard error."""
    if not sys.stderr.isatty():
        yield Progress()
        return
    progress = LiveProgress(Console(stderr=True))
    with progress.live:
        yield progress
