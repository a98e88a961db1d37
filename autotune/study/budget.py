"""Sharing out a command's wall time, from measured durations."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from autotune.evaluate.evaluator import TargetEvaluator
from autotune.evaluate.protocol import Durations, Evaluator
from autotune.evaluate.records import MAX_GROWTH
from autotune.measure.clock import Clock
from autotune.native.settings import NATIVE
from autotune.objective.objective import MIN_PROCESS_PAIRS, USUAL_PROCESS_PAIRS
from autotune.space.precision import QUANTIZE
from autotune.spec import Spec
from autotune.store.ranking import promising
from autotune.store.records import Trial

# Probes and the timing of layers together, and with the ranking for quantization.
PREPARATION_SHARE = 0.2
QUANTIZING_PREPARATION_SHARE = 0.35
# Beside native kernels, whose own 8 bits usually win, the ranking gets less.
NATIVE_RANKING_SHARE = 0.1
# It is left out, with the probes, where checking and confirming a result takes this much.
LONG_FINAL_SHARE = 0.15
# What the layers get even if the steps before them took all of that.
LAYER_SHARE = 0.08
# The same for native layers, whose schedules are most of what such a study finds.
NATIVE_SHARE = 0.33
# The trials that a suggested budget has room for.
TRIALS = 20
# Timing the best trials again and ablation, which a result can do without.
_OPTIONAL_SHARE = 0.1
# Time that is only kept back as a cushion leaves the search this much.
SEARCH_TIME_SHARE = 0.52
_MARGIN, _LAST_MARGIN = 1.2, 1.5
# The pairs of processes that confirming a gain of at least each size usually takes.
_PAIRS = {1.3: 5, 1.1: USUAL_PROCESS_PAIRS, 0: 8}
# A trial whose constraint is above this has used half of a limit, and may fail as a finalist.
_NEAR_THE_LIMIT = -0.5
# A first recipe is confirmed at once from this gain, if that takes no more than this share of the
# budget. From the larger gain it is confirmed whatever that takes.
_EARLY_GAIN, _EARLY_SHARE, _LARGE_GAIN = 1.05, 0.2, 1.3
# Building normalizes, checks, writes and hashes what reading the model only parses and hashes.
_BUILD_IN_READS = 1.5
# Probes and the timing of layers; and ablation and publishing.
_PREPARATION_IN_TRIALS, _FINISH_IN_TRIALS = 12, 12
# Finding the first recipe, trying it, and building it twice more.
_FIRST_IN_TRIALS = 4
# A quantized trial takes longer to build, after a longer preparation.
_QUANTIZED_IN_TRIALS = 3
_LEAST_READING_SECONDS = 0.8
_RUNS_IN_A_READING = 10


@dataclass(frozen=True)
class FinalTime:
    """The seconds that the stages after the search need for one trial, or else for a tie."""

    steps: Durations
    trial: Trial | None

    @classmethod
    def of(cls, evaluator: Evaluator, trial: Trial | None) -> FinalTime:
        """Estimate from what the baseline and the trial took."""
        return cls(evaluator.durations(trial.result if trial else None), trial)

    @property
    def publishing(self) -> float:
        """What writing and replaying the bundle takes."""
        return _MARGIN * self.steps.publish

    @property
    def essential(self) -> float:
        """The least that a verdict needs."""
        steps, gain = self.steps, self.trial.gain if self.trial else math.inf
        pairs = next(count for least, count in _PAIRS.items() if gain >= least)
        # A small gain may need as many as an earlier one did on this machine.
        pairs = max(pairs, steps.readings * (gain < _LARGE_GAIN))
        return _MARGIN * (steps.build + steps.final_check + pairs * steps.reading) + self.publishing

    @property
    def after_layers(self) -> float:
        """A verdict and two trials, since the first with tuned layers may be over the limit."""
        return self.essential + 2 * self._trial

    @property
    def _trial(self) -> float:
        return self.steps.build + self.steps.reading

    def is_long(self, clock: Clock) -> bool:
        """Tell whether a verdict takes so long that the budget has room for few trials."""
        return self.essential > LONG_FINAL_SHARE * clock.budget

    def least_confirmation(self, readings: int) -> float:
        """Give the seconds to a likely win and its bundle, once there are so many readings.

        The very first interval is so wide that even a large gain often needs one more.
        """
        more = max(MIN_PROCESS_PAIRS + 1 - readings, 1)
        return _LAST_MARGIN * more * self.steps.reading + self.publishing

    @property
    def safe(self) -> float:
        """What a verdict needs if the finalist fails its check, as far as that is likely.

        Near the limit two more finalists may be checked. A quantized one is followed by a search
        for the setting that fails, and by a safer trial.
        """
        if self.trial is None:
            return self.essential
        check = self.steps.build + self.steps.final_check
        near, quantized = (
            self.trial.result.excess > _NEAR_THE_LIMIT,
            QUANTIZE in self.trial.recipe.knobs,
        )
        checks = 2 if near else 1 if quantized else 0
        return self.essential + checks * check + (2 * self._trial if quantized else 0)

    def reserve(self, clock: Clock, seconds: float, *, ablates: bool, original_size: int) -> float:
        """Return how many of the `seconds` that a search began with to keep back from it.

        A larger file is always ablated. Other ablations, and a cushion in case the machine gets
        busy, come from what the search can spare.
        """
        assert self.trial is not None
        grows = self.trial.result.size > MAX_GROWTH * original_size
        ablations = 2 + len(self.trial.recipe.knobs) if ablates else 2 * grows
        optional = ablations * (self.trial.result.build_seconds + 1.3 * self.steps.reading)
        optional = min(optional, _OPTIONAL_SHARE * clock.budget)
        spare = max(0, seconds - self.safe - SEARCH_TIME_SHARE * clock.budget)
        return self.safe + max(min(optional + self.essential, spare), optional * grows)

    def spare(self, clock: Clock) -> float:
        """Give the seconds for steps that a result can do without, which leave a cushion too."""
        seconds = clock.left - self.safe
        return seconds - min(self.essential, max(0, seconds / 2))

    def fits_after(self, other: FinalTime, clock: Clock) -> bool:
        """Tell whether there is time for a verdict once another trial has failed its check."""
        return clock.left > other.steps.build + other.steps.final_check + self.essential

    def worth_securing(self, clock: Clock, *, lossy: bool = False) -> bool:
        """Tell whether to confirm a first recipe before the search goes on.

        Where `lossy` recipes may follow, it seldom stays the best, and so gets half of the time.
        """
        gain = self.trial.gain if self.trial else 0
        cheap = self.essential - self.publishing < _EARLY_SHARE * clock.budget / (1 + lossy)
        return gain > (_EARLY_GAIN if cheap else _LARGE_GAIN)


@dataclass(frozen=True)
class Costs:
    """The seconds to `read` a model, to `load` it in a new process, and of one `run`."""

    read: float
    load: float
    run: float
    feeds: int
    lossy: bool = False

    @property
    def trial(self) -> float:
        """What a trial takes."""
        return _BUILD_IN_READS * self.read + self.load + _RUNS_IN_A_READING * self.run

    @property
    def full(self) -> int:
        """The seconds for `TRIALS` trials and two confirmed results, rounded up to minutes."""
        trials = _PREPARATION_IN_TRIALS + TRIALS + _FINISH_IN_TRIALS
        trials *= _QUANTIZED_IN_TRIALS if self.lossy else 1
        return 60 * math.ceil((trials * self.trial + 2 * self._result) / 60)

    @property
    def _result(self) -> float:
        reading = 2 * self.load + max(_LEAST_READING_SECONDS, _RUNS_IN_A_READING * self.run)
        return 2 * (self.load + self.feeds * self.run) + USUAL_PROCESS_PAIRS * reading


def costs_of(evaluator: TargetEvaluator) -> Costs:
    """Take the costs from what the reference and the baseline took."""
    load, feeds = evaluator.start_seconds, evaluator.builds.feeds
    run = evaluator.checker.reference.seconds_a_feed
    return Costs(load, load, run, len(feeds.weights), evaluator.spec.lossy)


def only_native(trials: Iterable[Trial], final: FinalTime, clock: Clock) -> bool:
    """Tell whether native kernels get all of a short preparation: they gained, or rounded too much.

    Either way, tuning their layers promises more than the other knobs do.
    """
    native = (trial for trial in trials if NATIVE in trial.recipe.transforms)
    return final.is_long(clock) and any(promising(t) or only_rounded(t) for t in native)


def only_rounded(trial: Trial) -> bool:
    """Tell whether a trial with native kernels was rejected for nothing but its rounding."""
    result, native = trial.result, NATIVE in trial.recipe.transforms
    return (
        native and result.status == "rejected" and bool(result.errors and not result.errors.fault)
    )


def layer_seconds(
    clock: Clock, unused: float, final: FinalTime, *, native: bool, quantizes: bool
) -> float:
    """Give the timing of layers the `unused` seconds of the preparation, or its least share.

    Time for a result has to remain. Where quantization promises a gain, it may get nothing.
    """
    optional = quantizes and not native
    least = NATIVE_SHARE if native else 0 if optional and final.is_long(clock) else LAYER_SHARE
    room = clock.left + clock.overtime - final.after_layers
    room = max(room, 0 if optional else LAYER_SHARE * clock.budget)
    return min(max(unused, least * clock.budget), room)


def needed(evaluator: TargetEvaluator, spec: Spec) -> str:
    """Say how long a study of this model takes, and warn if its budget is less."""
    costs, clock = costs_of(evaluator), evaluator.builds.processes.clock
    first = clock.spent + _FIRST_IN_TRIALS * costs.trial + FinalTime.of(evaluator, None).essential
    first, full = 10 * math.ceil(first / 10), max(costs.full, 60 * math.ceil(2 * first / 60))
    text = f"This model needs about {first} s for a first result"
    if not spec.quick:
        text += f", and {full // 60} min for a full search"
    given = f"The budget of {round(clock.budget, 1):g} s"
    if clock.budget < first:
        return f"{text}. {given} may end before anything is confirmed."
    short = clock.budget < full and not (spec.quick or spec.trials)
    return f"{text}. {given} is less." if short else f"{text}."
