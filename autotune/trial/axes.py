"""What a model's free axes mean, found by running it: a batch, or a padded length."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from autotune.measure.child import ChildError
from autotune.model.facts import ModelFacts
from autotune.model.feeds import Feed, Feeds
from autotune.model.resize import batch_axes
from autotune.objective.limits import Limits
from autotune.objective.tally import Tally
from autotune.trial.lab import Lab

_ROUNDING = 1e-2
_EXACT = Limits(error=1e-4, mismatches=0)


def is_batch(lab: Lab, model: ModelFacts, feeds: Feeds) -> bool:
    """Tell whether two feeds in one call give what they give apart. Frames or tokens do not."""
    axes, first = dict(batch_axes(model.inputs)), feeds.typical
    # Inputs without the axis are shared by a call, so the second feed differs only along it.
    other = next((f for f in feeds.search if f.shape == first.shape and f is not first), first)
    second = first.arrays | {name: other.arrays[name] for name in axes}
    joined = {n: np.concatenate([first.arrays[n], second[n]], axis) for n, axis in axes.items()}
    try:
        with lab.host_worker() as worker:
            worker.open(model.file, lab.target.reference_plan().data())
            one, two, both = (
                worker.run(Feed("", arrays))
                for arrays in (first.arrays, second, first.arrays | joined)
            )
    except ChildError:
        return False
    return bool(axes) and all(
        name in one and name in two and _stacks(one[name], two[name], whole)
        for name, whole in both.items()
    )


def hides_padding(
    lab: Lab, model: ModelFacts, feeds: Feeds, mask: str, ignored: Collection[str]
) -> bool:
    """Tell whether the most padded feed gives the same outputs with its padding cut off."""
    feed = min(feeds.search, key=lambda each: float(each.arrays[mask].any(axis=0).mean()))
    end = int(np.flatnonzero(feed.arrays[mask].any(axis=0))[-1]) + 1
    axes = {port.name: port.shape or () for port in model.inputs}
    if len(axes[mask]) != 2 or not isinstance(length := axes[mask][1], str):
        return False
    cut = {
        name: feed.arrays[name][tuple(slice(end if axis == length else None) for axis in declared)]
        for name, declared in axes.items()
        if length in declared
    }
    try:
        with lab.host_worker() as worker:
            worker.open(model.file, lab.target.reference_plan().data())
            outputs = [worker.run(Feed("", feed.arrays | each)) for each in ({}, cut)]
    except ChildError:
        return False
    tally = Tally()
    tally.add(feed, *({n: y for n, y in each.items() if n not in ignored} for each in outputs))
    return not _EXACT.breach(tally.errors())


def _stacks(first: np.ndarray, second: np.ndarray, whole: np.ndarray) -> bool:
    grown = [axis for axis in range(first.ndim) if whole.shape[axis:][:1] != first.shape[axis:][:1]]
    if len(grown) != 1 or first.shape != second.shape:
        return False
    apart = np.concatenate([first, second], grown[0])
    if apart.shape != whole.shape or whole.dtype.kind != "f":
        return np.array_equal(apart, whole)
    return bool(np.nansum((apart - whole) ** 2) <= _ROUNDING**2 * np.nansum(apart**2))
