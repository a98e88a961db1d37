"""Cutting a recording's slow calls on large batches into parts that a study can afford.

A study runs each feed some hundred times. The parts also give it feeds to hold out.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autotune.apps.hooks.sampling import MAX_FEEDS, save_arrays
from autotune.apps.recording import INPUTS, MODEL, RecordedModel
from autotune.builder.child.model_jobs import is_batched, read_facts
from autotune.builder.client import Builder
from autotune.disk import scratch_folder
from autotune.errors import AutotuneError
from autotune.measure.clock import Clock
from autotune.model.recorded import read_weights, write_weights
from autotune.model.resize import batch_axes

# A slower call is cut. A part is long enough to fill the threads and outgrow the caches.
_SLOW_CALL, _PART_SECONDS = 1.0, 0.25
_LEAST_SAMPLES = 2
_JOB_LIMIT = 600.0


@dataclass(frozen=True)
class _Batch:
    """A feed's file, with its `samples`, of which a part gets `size`."""

    file: Path
    samples: int
    size: int


def cut_slow_batches(folder: Path, model: RecordedModel) -> RecordedModel:
    """Replace a model's slow feeds by parts, if a run shows that its samples are independent."""
    seconds = {json.dumps(s.shapes, sort_keys=True): s.seconds / s.calls for s in model.shapes}
    if model.unusable or model.sequences or max(seconds.values()) <= _SLOW_CALL:
        return model
    weights = read_weights(folder / INPUTS)
    try:
        with scratch_folder() as scratch, closing(Builder(scratch, Clock())) as child:
            axes = dict(batch_axes(child.run(_JOB_LIMIT, read_facts, folder / MODEL).inputs))
            slow = [b for name in weights if (b := _slow(folder / INPUTS / name, axes, seconds))]
            if not slow or not child.run(
                _JOB_LIMIT, is_batched, folder / MODEL, axes, slow[0].file, slow[0].size
            ):
                return model
    except AutotuneError:  # The feeds are good as they are, and `tune` reports a faulty model.
        return model
    most = (MAX_FEEDS - len(weights)) // len(slow) + 1
    for batch in slow:
        parts = _write_parts(batch, axes, most)
        calls = weights.pop(batch.file.name) * batch.samples / batch.size
        weights |= dict.fromkeys(parts, round(calls / len(parts)))
    write_weights(folder / INPUTS, weights)
    for batch in slow:
        batch.file.unlink()
    return replace(model, feeds=len(weights), in_parts=True)


def _slow(file: Path, axes: Mapping[str, int], seconds: Mapping[str, float]) -> _Batch | None:
    """Size the parts of a feed that is slow and has samples for two."""
    with np.load(file) as saved:
        shapes = {name: saved[name].shape for name in saved}
    own = seconds.get(json.dumps(shapes, sort_keys=True), 0)
    sizes = {shapes[name][axis] if name in shapes else 0 for name, axis in axes.items()}
    if own <= _SLOW_CALL or len(sizes) != 1 or (samples := min(sizes)) < 2 * _LEAST_SAMPLES:
        return None
    # Powers of two leave few shapes to time.
    size = 2 ** math.floor(math.log2(samples * _PART_SECONDS / own))
    return _Batch(file, samples, max(int(size), _LEAST_SAMPLES))


def _write_parts(batch: _Batch, axes: Mapping[str, int], most: int) -> list[str]:
    """Write parts from all over a batch, which may be sorted, and give their names."""
    with np.load(batch.file) as saved:
        arrays = dict(saved)
    count, names = min(most, batch.samples // batch.size), []
    for index in range(count):
        rows = np.arange(batch.size) + index * batch.samples // count
        names.append(f"{batch.file.stem}-{index:02}.npz")
        part = {name: arrays[name].take(rows, axis) for name, axis in axes.items()}
        save_arrays(batch.file.with_name(names[-1]), arrays | part)
    return names
