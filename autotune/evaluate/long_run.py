"""A long run on a model's own state, where errors too small to see in one step add up."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from autotune.evaluate.records import Findings, StateRun
from autotune.evaluate.reference import Reference
from autotune.measure.child import ChildError
from autotune.measure.client import WorkerClient
from autotune.model.feeds import Arrays, Feed
from autotune.model.state import Feedback, State
from autotune.model.stream import Stream
from autotune.model.stress import perturbed
from autotune.objective.errors import Errors, ErrorTracker, all_finite
from autotune.objective.limits import Limits
from autotune.objective.rules import Rules
from autotune.targets.readback import plain_error

STEPS = 500
# An entry of a cache is computed once, so its errors add up far less.
_CACHE_STEPS = 64
# A fast model goes on for so many steps, or so many seconds.
_MAX_STEPS, _QUICK = 1000, 2.0
_COMPARED_EVERY = 4
_KEPT_BYTES = 128 << 20


@dataclass(frozen=True)
class _Expected:
    """The reference's run: its outputs at some of its steps, and why it ended early, if it did."""

    steps: int
    outputs: dict[int, Arrays]
    ended: str


def untried(state: State) -> Findings:
    """Name what may be state too, and gets no long run."""
    outputs = ", ".join(dict.fromkeys(f"'{pair.output}'" for pair in state.untried))
    inputs = ", ".join(dict.fromkeys(f"'{pair.input}'" for pair in state.untried))
    note = f"possible state from {outputs} to {inputs}, which --state OUTPUT=INPUT names"
    return Findings(unchecked=(note,) if outputs else ())


class LongRun:
    """Runs the reference once, for at most some `seconds`, and holds candidates against it."""

    def __init__(
        self,
        reference: Reference,
        rules: Rules,
        pairs: Sequence[Feedback],
        stream: Stream,
        seconds: float,
        *,
        extended: bool,
    ) -> None:
        self._reference = reference
        self._rules = rules
        self._pairs = pairs
        self._stream = stream
        self._seconds = seconds
        self.needed = _CACHE_STEPS if len(stream.caches) == len(pairs) else STEPS
        self._most = _MAX_STEPS if extended else self.needed

    def errors(self, worker: WorkerClient, *, nudge: bool = False) -> tuple[int, Errors]:
        """Give the steps and the errors of the model in a worker."""
        expected, tracker, steps = self._expected, ErrorTracker(self._rules), 0
        end = time.monotonic() + 2 * self._seconds
        run = zip(range(1, expected.steps + 1), self._steps(worker, nudge=nudge), strict=False)
        for steps, (feed, outputs) in run:
            if due := expected.outputs.get(steps):
                tracker.add(feed, due, self._compared(outputs))
            if time.monotonic() > end:
                break
        return steps, tracker.errors()

    def judge(self, worker: WorkerClient, limits: Limits) -> tuple[StateRun | None, Findings]:
        """Hold a finalist to the limits, as far as the original itself keeps to them."""
        guesses = [pair for pair in self._pairs if pair.guessed]
        try:
            steps, errors = self.errors(worker)
        except ChildError as error:
            if not guesses:
                raise
            return None, self._doubt(f"it fails ({plain_error(str(error)):.200})", guesses)
        run = StateRun({pair.output: pair.input for pair in self._pairs}, steps, errors.error)
        first = (guesses or self._pairs)[0]
        named = f"'{first.output}' feeds back into '{first.input}'"
        if breach := limits.violation(errors):
            if guesses:
                return run, self._doubt(breach, guesses)
            with self._reference.opened() as control:
                noise = self.errors(control, nudge=True)[1]
            if not limits.explained(errors, noise):
                return run, Findings(failure=breach)
            doubt = f"{named}, and over {steps} steps rounding alone takes the original as far off"
            return run, Findings(doubts=(f"fed-back state could not be checked: {doubt}",))
        if steps < self.needed:
            why = self._expected.ended or "a larger --budget allows more"
            doubt = f"{named}, which was checked for only {steps} of {self.needed} steps: {why}"
            unchecked = Findings(unchecked=(f"if {doubt}",))
            return run, unchecked if guesses else Findings(doubts=(doubt,))
        return run, Findings()

    def _doubt(self, breach: str, guesses: Sequence[Feedback]) -> Findings:
        confirm = " ".join(f"--state {pair}" for pair in self._pairs)
        deny = " ".join(f"--state {pair.output}=" for pair in guesses)
        doubt = (
            f"if it has the state that its shapes suggest, {breach}; run `autotune tune` again "
            f"with a new --out and {confirm}, or deny the guess with {deny}"
        )
        return Findings(doubts=(doubt,))

    @cached_property
    def _expected(self) -> _Expected:
        kept, last = dict[int, Arrays](), dict[int, Arrays]()
        steps, ended, every = 0, "", _COMPARED_EVERY
        with self._reference.opened() as worker:
            start, run = time.monotonic(), self._steps(worker)
            while steps < self._most and self._has_time(steps, time.monotonic() - start):
                try:
                    outputs = self._compared(next(run)[1])
                except ChildError as error:
                    ended = f"then the original fails ({plain_error(str(error)):.200})"
                    break
                if not steps:
                    finite = all_finite(outputs)
                    size = sum(array.nbytes for array in outputs.values())
                    every = max(every, math.ceil(size * STEPS / _KEPT_BYTES))
                elif finite and not all_finite(outputs):
                    ended = "then the original's outputs are no longer finite"
                    break
                steps += 1
                last = {steps: outputs}
                if steps % every == 0:
                    kept |= last
        return _Expected(steps, kept | last, ended)

    def _has_time(self, steps: int, spent: float) -> bool:
        return spent < (self._seconds if steps < self.needed else min(self._seconds, _QUICK))

    def _steps(self, worker: WorkerClient, *, nudge: bool = False) -> Iterator[tuple[Feed, Arrays]]:
        state = self._stream.first
        for step in range(self._most):
            feed = self._stream.feed(step, state)
            outputs = worker.run(perturbed(feed, step) if nudge else feed)
            state = self._stream.after(state, outputs)
            yield feed, outputs

    def _compared(self, outputs: Arrays) -> Arrays:
        """A growing cache is too large to keep, and its errors show in the other outputs."""
        return {y: a for y, a in outputs.items() if y not in self._stream.caches} or outputs
