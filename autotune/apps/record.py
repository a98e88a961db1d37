"""`record`: running a program, and merging what its processes noted into a recording."""

from __future__ import annotations

import filecmp
import json
import math
import mmap
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import numpy as np

from autotune.apps.batches import cut_slow_batches
from autotune.apps.hooks import sampling
from autotune.apps.hooks.counts import Shapes
from autotune.apps.hooks.observe import MODELS
from autotune.apps.program import ProcessRecord, run_program
from autotune.apps.recording import INPUTS, MODEL, SESSION, RecordedModel, Recording, ShapeCount
from autotune.builder.child.model_jobs import weight_files
from autotune.builder.client import Builder
from autotune.disk import scratch_folder
from autotune.errors import AutotuneError, InputError, require_utf8
from autotune.measure.clock import Clock
from autotune.model.recorded import SEQUENCES, STEPS, write_weights

_SCRATCH = ".autotune-scratch"
# The key under which a tensor names its external file, as protobuf stores it.
_EXTERNAL = b"\n\x08location"
_PLAIN_NAMES = {"model", "onnx", "inference", "models"}
_PARSE_LIMIT = 600.0


def record(command: Sequence[str], folder: Path) -> Recording:
    """Run a program and record it. The folder is written only if the program ran a model."""
    folder = folder.expanduser().absolute()
    require_utf8(folder)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Choose another --out.")
    existed = folder.exists()
    try:
        run = run_program(command, folder / _SCRATCH, record=True)
        models: dict[str, RecordedModel] = {}
        for parts in _by_model([part for part in run.parts if part.counts]):
            name = _name(parts[0].about, {each.lower() for each in models})
            models[name] = _merge(parts, folder / name)
        recording = Recording(round(run.seconds, 4), run.status, models)
        if models:
            recording.write(folder)
        return recording
    finally:
        shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
        with suppress(OSError):
            if not existed:
                folder.rmdir()


def _copy_of(part: ProcessRecord) -> Path:
    return part.folder.parent / MODELS / str(part.about["copy"])


def _by_model(parts: Sequence[ProcessRecord]) -> list[list[ProcessRecord]]:
    """Group the parts whose models are the same, with the slowest parts and groups first."""
    groups: list[list[ProcessRecord]] = []
    for part in sorted(parts, key=lambda part: -part.seconds):
        group = next((group for group in groups if _same_model(group[0], part)), None)
        groups.append([part]) if group is None else group.append(part)
    return sorted(groups, key=lambda group: -sum(part.seconds for part in group))


def _same_model(one: ProcessRecord, other: ProcessRecord) -> bool:
    a, b = _copy_of(one), _copy_of(other)
    # Two graphs may be the same and have other weights beside them.
    return a == b or (filecmp.cmp(a, b, shallow=False) and not _has_external_weights(a))


def _has_external_weights(model: Path) -> bool:
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(_EXTERNAL) >= 0


def _name(about: dict[str, str], taken: Container[str]) -> str:
    """Name a model after its file or, if that is just model.onnx, after a folder."""
    path = Path(about["path"])
    words = [path.stem, *(parent.name for parent in path.parents)]
    word = next((each for each in words if each and each.lower() not in _PLAIN_NAMES), "model")
    stem = re.sub(r"[^\w-]+", "_", word).strip("_-")[:60] or "model"
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(name for name in names if name.lower() not in taken)


def _merge(parts: Sequence[ProcessRecord], folder: Path) -> RecordedModel:
    """Write one model's folder. The session that took the most time gives the settings."""
    about = parts[0].about
    (folder / INPUTS).mkdir(parents=True)
    _copy_of(parts[0]).rename(folder / MODEL)
    (folder / SESSION).write_bytes(json.dumps(about["session"], indent=2).encode() + b"\n")
    calls: Counter[str] = Counter()
    seconds: dict[str, float] = defaultdict(float)
    for shapes, number, time in (each for part in parts for each in part.counts):
        calls[json.dumps(shapes)] += number
        seconds[json.dumps(shapes)] += time
    feeds, sequences = _move_feeds(parts, folder / INPUTS), _move_sequences(parts, folder / INPUTS)
    unusable = _copy_weights(folder / MODEL, about["path"])
    if about["override"]:
        unusable = f"the program changes it with {about['override']}"
    model = RecordedModel(
        calls=calls.total(),
        seconds=sum(seconds.values()),
        feeds=feeds,
        sequences=len(sequences),
        **{key: about[key] for key in ("inputs", "outputs", "python", "onnxruntime")},
        shapes=[ShapeCount(json.loads(key), n, seconds[key]) for key, n in calls.most_common()],
        state=_state(sequences),
        unusable=unusable or ("" if feeds else "none of its feeds could be saved"),
    )
    return cut_slow_batches(folder, model, about["session"])


def _move_feeds(parts: Sequence[ProcessRecord], folder: Path) -> int:
    """Keep the feeds of highest priority, and count the calls that each stands for.

    The calls of a shape that has no feed go to the feeds that are nearest in size.
    """
    drawn = []
    for part in parts:
        for file in (part.folder / sampling.FEEDS).glob("*.npz"):
            priority, number = file.stem.split("_")
            drawn.append((float(priority), _size(part.counts[int(number)][0]), file))
    by_size: dict[int, list[str]] = defaultdict(list)
    room = sampling.MAX_BYTES
    for index, (_, size, file) in enumerate(sorted(drawn, reverse=True)[: sampling.MAX_FEEDS]):
        if (room := room - file.stat().st_size) >= 0 or not index:
            by_size[size].append(file.rename(folder / f"{index:02}.npz").name)
    calls: Counter[int] = Counter()
    for shapes, number_of_calls, _ in (each for part in parts for each in part.counts if by_size):
        calls[min(by_size, key=lambda size: abs(size - _size(shapes)))] += number_of_calls
    weights = {
        name: max(1, round(calls[size] / len(names)))
        for size, names in by_size.items()
        for name in names
    }
    write_weights(folder, weights)
    return len(weights)


def _size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _move_sequences(parts: Sequence[ProcessRecord], folder: Path) -> list[Path]:
    files = [f for part in parts for f in sorted((part.folder / sampling.SEQUENCES).glob("*.npz"))]
    if files:
        (folder / SEQUENCES).mkdir()
    kept = enumerate(files[: sampling.MAX_SEQUENCES])
    return [file.rename(folder / SEQUENCES / f"{index}.npz") for index, file in kept]


def _state(sequences: Sequence[Path]) -> dict[str, str]:
    """Find the outputs that went into the same input at every step."""
    steps: list[set[tuple[str, str]]] = []
    for file in sequences:
        with np.load(file) as saved:
            for last, step in enumerate(json.loads(str(saved[STEPS]))[1:]):
                prefix = f"{last}/out/"
                steps.append(
                    {(s.removeprefix(prefix), n) for n, s in step.items() if s.startswith(prefix)}
                )
    return dict(sorted(set.intersection(*steps))) if steps else {}


def _copy_weights(model: Path, original: str) -> str:
    """Copy the files with a model's weights, or say why the model cannot be tuned."""
    with model.open("rb") as file:
        if file.read(8)[4:] == b"ORTM":
            return "it is in the runtime's own format, not in ONNX"
    if not _has_external_weights(model):
        return ""
    if not original:
        return "it was opened from bytes, and has its weights elsewhere"
    try:
        with scratch_folder() as scratch, closing(Builder(scratch, Clock())) as child:
            for name in child.run(_PARSE_LIMIT, weight_files, Path(original)):
                (model.parent / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(Path(original).parent / name, model.parent / name)
    except (AutotuneError, OSError) as error:
        return f"its weights could not be copied: {error}"
    return ""
