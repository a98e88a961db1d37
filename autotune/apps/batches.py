"""Cutting a recording's slow calls on large batches into parts that a study can afford.

A study runs each feed a few hundred times. The parts also give it feeds to hold out.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from autotune.apps.hooks.sampling import MAX_FEEDS, save_arrays
from autotune.apps.recording import INPUTS, MODEL, SLOW_CALL, RecordedModel
from autotune.builder.child.model_jobs import read_facts, time_apart
from autotune.builder.client import Builder
from autotune.disk import scratch_folder
from autotune.errors import AutotuneError
from autotune.measure.clock import Clock
from autotune.model.facts import Port
from autotune.model.recorded import read_weights, write_weights

# Long enough to fill the threads and outgrow the caches, as the whole call does.
_PART_SECONDS = 0.25
_LEAST_SAMPLES = 2
# Parts that take longer than this in all, beside the whole call, repeat work that it does once.
_MOST_TIME = 1.5
_JOB_LIMIT = 600.0


@dataclass(frozen=True)
class _Batch:
    """A feed and its time, with `samples` along the `axes` of some inputs. A part gets `size`.

    So many parts as `room` take no more bytes than the whole.
    """

    file: Path
    seconds: float
    axes: dict[str, int]
    samples: int
    size: int
    room: int


def cut_slow_batches(
    folder: Path, model: RecordedModel, session: Mapping[str, Any]
) -> RecordedModel:
    """Replace a model's slow feeds by parts, if a run shows that those can stand for them."""
    # An accelerator's gain depends on the batch's size, and its first call on compiling.
    on_cpu = session["provider"] == "CPUExecutionProvider"
    if model.unusable or model.sequences or model.slowest_call <= SLOW_CALL or not on_cpu:
        return model
    weights = read_weights(folder / INPUTS)
    try:
        slow = _batches(folder, model, session, weights)
    except AutotuneError:  # The feeds are good as they are, and `tune` reports a faulty model.
        slow = []
    if not slow:
        return model
    most = (MAX_FEEDS - len(weights)) // len(slow) + 1
    for index, batch in enumerate(slow):
        parts = _write_parts(batch, min(most, batch.room), index / len(slow))
        calls = weights.pop(batch.file.name) * batch.samples / batch.size
        weights |= dict.fromkeys(parts, round(calls / len(parts)))
    write_weights(folder / INPUTS, weights)
    for batch in slow:
        batch.file.unlink()
    return replace(model, feeds=len(weights), in_parts=True)


def _batches(
    folder: Path, model: RecordedModel, session: Mapping[str, Any], names: Iterable[str]
) -> list[_Batch]:
    """Find the feeds to cut, and try parts of the first in a session like the program's."""
    seconds = {json.dumps(s.shapes, sort_keys=True): s.mean for s in model.shapes}
    libraries, threads = session["libraries"], session["options"].get("intra_op_num_threads")
    with scratch_folder() as scratch, closing(Builder(scratch, Clock(), libraries)) as child:
        ports = child.run(_JOB_LIMIT, read_facts, folder / MODEL).inputs
        slow = [b for name in names if (b := _slow(folder / INPUTS / name, ports, seconds))]
        if not slow:
            return []
        one = slow[0]
        part = child.run(
            _JOB_LIMIT, time_apart, folder / MODEL, threads, one.axes, one.file, one.size
        )
    if part is None or part * one.samples / one.size > _MOST_TIME * one.seconds:
        return []
    return [batch for batch in slow if batch.axes == one.axes]


def _slow(file: Path, ports: Sequence[Port], seconds: Mapping[str, float]) -> _Batch | None:
    """Size the parts of a feed that is slow, unless they would be mostly the same inputs."""
    with np.load(file) as saved:
        arrays = dict(saved)
    own = seconds.get(json.dumps({n: a.shape for n, a in arrays.items()}, sort_keys=True), 0)
    axes = {p.name: axis for p in ports if p.name in arrays and (axis := _axis(p)) is not None}
    if own <= SLOW_CALL or not axes:
        return None
    sizes = {name: arrays[name].shape[axis] for name, axis in axes.items()}
    samples = sizes[max(axes, key=lambda name: arrays[name].nbytes)]
    if samples < 2 * _LEAST_SAMPLES:
        return None
    axes = {name: axis for name, axis in axes.items() if sizes[name] == samples}
    # Powers of two leave few shapes to time.
    size = max(int(2 ** math.floor(math.log2(samples * _PART_SECONDS / own))), _LEAST_SAMPLES)
    whole = sum(array.nbytes for array in arrays.values())
    batched = sum(arrays[name].nbytes for name in axes)
    shared, part = whole - batched, batched * size // samples
    room = whole // (shared + part)
    return _Batch(file, own, axes, samples, size, room) if shared < part else None


def _axis(port: Port) -> int | None:
    """Give the axis that is named as a batch, or else the first if it is free."""
    named = (index for index, axis in enumerate(port.shape or ()) if "batch" in str(axis).lower())
    return next(named, 0 if port.shape and not isinstance(port.shape[0], int) else None)


def _write_parts(batch: _Batch, count: int, phase: float) -> list[str]:
    """Write parts from all over a batch, which may be sorted, and give their names.

    They begin `phase` of a step into it, so that single parts of many batches differ too.
    """
    with np.load(batch.file) as saved:
        arrays = dict(saved)
    names = [f"{batch.file.stem}-{index:02}.npz" for index in range(count)]
    for index, name in enumerate(names):
        rows = np.arange(batch.size) + int((index + phase) * batch.samples / count)
        part = {key: arrays[key].take(rows, axis, mode="wrap") for key, axis in batch.axes.items()}
        save_arrays(batch.file.with_name(name), arrays | part)
    return names
