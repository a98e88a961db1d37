"""Whether a model's free axis is a batch, found by running it."""

from __future__ import annotations

import numpy as np

from autotune.builder.processes import Processes
from autotune.measure.child import ChildError
from autotune.model.facts import ModelFacts
from autotune.model.feeds import Feed, Feeds
from autotune.model.resize import batch_axes

_ROUNDING = 1e-2


def is_batch(processes: Processes, model: ModelFacts, feeds: Feeds) -> bool:
    """Tell whether two feeds in one call give what they give apart. Frames or tokens do not."""
    axes, first = dict(batch_axes(model.inputs)), feeds.typical
    # Inputs without the axis are shared by a call, so the second feed differs only along it.
    other = next((f for f in feeds.search if f.shape == first.shape and f is not first), first)
    second = first.arrays | {name: other.arrays[name] for name in axes}
    joined = {n: np.concatenate([first.arrays[n], second[n]], axis) for n, axis in axes.items()}
    try:
        with processes.host_worker() as worker:
            worker.open(model.file, processes.target.reference_plan().data())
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


def _stacks(first: np.ndarray, second: np.ndarray, whole: np.ndarray) -> bool:
    grown = [axis for axis in range(first.ndim) if whole.shape[axis:][:1] != first.shape[axis:][:1]]
    if len(grown) != 1 or first.shape != second.shape:
        return False
    apart = np.concatenate([first, second], grown[0])
    if apart.shape != whole.shape or whole.dtype.kind != "f":
        return np.array_equal(apart, whole)
    return bool(np.nansum((apart - whole) ** 2) <= _ROUNDING**2 * np.nansum(apart**2))
