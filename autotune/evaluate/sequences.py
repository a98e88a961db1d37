"""A program's own runs of consecutive calls, replayed with each side on its own state."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from autotune.measure.client import WorkerClient
from autotune.model.recorded import Replayed
from autotune.objective.errors import Errors, ErrorTracker
from autotune.objective.rules import Rules


def sequence_errors(
    files: Sequence[Path],
    reference: WorkerClient,
    candidate: WorkerClient,
    rules: Rules,
    seconds: float,
) -> Errors:
    """Compare every step, until `seconds` have passed.

    The tokens are the program's own. So a decoder that agrees on each next token would have
    produced that very sequence by greedy decoding.
    """
    tracker, end = ErrorTracker(rules), time.monotonic() + seconds
    for file in files:
        theirs = Replayed.read(file)
        ours = Replayed(theirs.name, theirs.steps, theirs.known)
        for step in range(len(theirs.steps)):
            expected, actual = (
                reference.run(feed := theirs.feed(step)),
                candidate.run(ours.feed(step)),
            )
            tracker.add(feed, expected, actual)
            if tracker.fault or time.monotonic() > end:
                return tracker.errors()
            theirs.returned(step, expected)
            ours.returned(step, actual)
    return tracker.errors()
