"""The budget that a study of a model is likely to need, from the costs that `inspect` measures."""

from __future__ import annotations

import math

from autotune.evaluate.timer import MIN_PROCESS_PAIRS

TRIALS = 20
# Building normalizes, checks, writes and hashes what reading the model only parses and hashes.
_BUILD_IN_READS = 3
# Finding the knobs that act, and calibrating kernels.
_PREPARATION_IN_TRIALS = 6
# Timing the best trial again without each of its knobs, and the replay of the bundle.
_FINISH_IN_TRIALS = 8
_LEAST_READING_SECONDS = 1.2
_RUNS_IN_A_READING = 16


def suggest_budget(
    *, read: float, load: float, run: float, search_feeds: int, held_out_feeds: int
) -> int:
    """Give the seconds for `TRIALS` trials and a confirmed result, rounded up to minutes.

    The costs are the seconds to `read` the model, to `load` it in a new process, and of one `run`.
    """
    reading = max(_LEAST_READING_SECONDS, _RUNS_IN_A_READING * run)
    trial = _BUILD_IN_READS * read + load + search_feeds * run + reading
    held_out = 2 * (load + held_out_feeds * run)
    confirmation = MIN_PROCESS_PAIRS * (2 * load + reading)
    trials = _PREPARATION_IN_TRIALS + TRIALS + _FINISH_IN_TRIALS
    return 60 * math.ceil((trials * trial + held_out + confirmation) / 60)
