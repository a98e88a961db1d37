"""Jobs on a model's file as it is."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from autotune.model.facts import ModelFacts, ModelFile


def read_facts(path: Path) -> ModelFacts:
    """Read a model's facts."""
    from autotune.model.census import census

    return census(path)


def weight_files(path: Path) -> tuple[str, ...]:
    """List the files beside a model that hold its weights."""
    from autotune.model import load, weights

    names = weights.locations(load.parse(path))
    for name in names:
        weights.refuse_outside(name, path)
    return names


def find_structure_error(path: Path) -> str:
    """Say how a model's graph is not well formed, or return ""."""
    from autotune.model.load import load
    from autotune.model.structure import flaw

    return flaw(load(path))


def save_with_fixed_noise(file: ModelFile, destination: Path) -> tuple[ModelFile, int]:
    """Save a model with its noise held fixed, and count the random nodes that it had.

    Beside the model itself, it shares that model's weights.
    """
    from autotune.model.load import load, save
    from autotune.model.weight_store import save_shared
    from autotune.transforms.graph.noise import hold_noise

    model = load(file.path)
    count = hold_noise(model)
    shared = destination.parent == file.path.parent
    return replace(
        (save_shared if shared else save)(model, destination), library=file.library
    ), count


def time_apart(
    model: Path, threads: int | None, axes: dict[str, int], feed: Path, size: int
) -> float | None:
    """Give the seconds for `size` samples of a feed, if a run shows that samples are independent.

    For that the first and the last ones have to differ, and to give the same apart as together.
    """
    import numpy as np
    import onnxruntime

    from autotune.builder.child.sessions import session_options
    from autotune.measure.worker import time_call
    from autotune.model.resize import stacks

    session = onnxruntime.InferenceSession(
        model, session_options(threads), ["CPUExecutionProvider"]
    )
    types = {port.name: port.dtype for port in read_facts(model).inputs}
    with np.load(feed) as saved:
        arrays = {name: saved[name].astype(types.get(name, saved[name].dtype)) for name in saved}
    first, last, both = (
        arrays | {name: arrays[name].take(rows, axis) for name, axis in axes.items()}
        for rows in (range(size), range(-size, 0), [*range(size), *range(-size, 0)])
    )
    if all(np.array_equal(first[name], last[name]) for name in axes):
        return None
    calls = (session.run(None, each) for each in (first, last, both))
    if not all(stacks(*map(np.asarray, outputs)) for outputs in zip(*calls, strict=True)):
        return None
    return min(time_call(session.run, None, each) for each in (first, last))
