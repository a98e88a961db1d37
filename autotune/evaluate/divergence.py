"""Finding the node at which a model that is wrong on the target leaves the reference."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from autotune.builder.cache import Candidate
from autotune.builder.child.value_jobs import FLOAT16_MAX, expose_values
from autotune.builder.processes import Processes
from autotune.model.feeds import Arrays, Feed
from autotune.objective.errors import Errors, ErrorTracker

# Below this an error is rounding that adds up, which no one node causes.
GROSS = 0.2


@dataclass(frozen=True)
class Divergence:
    """The first node on the way to a wrong output whose inputs were still right.

    `peak` is the largest magnitude that it reads or writes in the reference.
    """

    node: str
    op_type: str
    peak: float
    text: str


def grossly_wrong(errors: Errors | None) -> bool:
    """Tell whether outputs are garbage, and not merely rounded too much."""
    return errors is not None and (bool(errors.fault) or errors.error > GROSS)


def find_divergence(
    processes: Processes, candidate: Candidate, feed: Feed, whose: str
) -> Divergence | None:
    """Run a copy that returns every value on both sides, and walk back from a wrong output."""
    exposed, origins = processes.run(
        expose_values, candidate.built.file, processes.scratch / "exposed.onnx"
    )
    with processes.host_worker() as reference, processes.worker() as worker:
        reference.open(exposed, processes.target.reference_plan().data())
        worker.open(exposed, candidate.plan.data())
        expected, actual = reference.run(feed), worker.run(feed)
    exposed.path.unlink()
    wrong = [name for name in origins if _error(feed, name, expected, actual) > GROSS / 2]
    if not wrong:
        return None
    # The latest wrong input has the longest history; a clipped mask beside it does no harm.
    value = wrong[-1]
    while earlier := [name for name in wrong if name in origins[value].reads]:
        value = earlier[-1]
    origin = origins[value]
    arrays = [expected[name] for name in (value, *origin.reads) if name in expected]
    peak = max(float(np.abs(a[np.isfinite(a)]).max(initial=0)) for a in arrays)
    where = f"{origin.op_type} '{origin.node}'"
    text = f"On {processes.target.name} the values of {whose} first go wrong at {where}"
    if peak > FLOAT16_MAX and processes.target.profile.float16:
        text += f": they reach {peak:.2g} there, and float16 overflows at {FLOAT16_MAX:.0f}"
    return Divergence(origin.node, origin.op_type, peak, f"{text}.")


def _error(feed: Feed, name: str, expected: Arrays, actual: Arrays) -> float:
    if name not in expected or name not in actual or expected[name].dtype.kind != "f":
        return 0
    tracker = ErrorTracker()
    tracker.add(feed, {name: expected[name]}, {name: actual[name]})
    errors = tracker.errors()
    return math.inf if errors.fault else errors.error
