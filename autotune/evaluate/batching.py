"""Whether a model's free axis is a batch, found by running it."""

from __future__ import annotations

import numpy as np

from autotune.builder.processes import Processes
from autotune.measure.child import ChildError
from autotune.model.facts import ModelFacts
from autotune.model.feeds import Feed, Feeds
from autotune.model.resize import batch_axes, stacks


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
        name in one and name in two and stacks(one[name], two[name], whole)
        for name, whole in both.items()
    )
