"""From a model's name or folder and raw samples to the settings of an ordinary study."""

from __future__ import annotations

import importlib.metadata
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from autotune.builder.client import Builder
from autotune.disk import cache_folder, scratch_folder
from autotune.errors import InputError
from autotune.hub.child.export import export
from autotune.hub.child.feeds import write_feeds
from autotune.hub.child.samples import count_samples
from autotune.hub.layout import side_files
from autotune.hub.tasks import CONFIG, find_task, require_trust
from autotune.measure.child import ChildError
from autotune.measure.clock import Clock
from autotune.model.facts import file_hash
from autotune.space.recipe import digest
from autotune.spec import Spec

_LIMIT = 3600.0
_OPSET = 18
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "*.py")


def prepare(
    spec: Spec, folder: Path, opset: int | None, say: Callable[[str], None]
) -> Mapping[str, Any]:
    """Export the model in a folder unless the spec's is ONNX, and make feeds of the samples."""
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} has no {CONFIG}, so it is not a model of transformers.")
    task, trusted = find_task(folder, spec.task), spec.trust_remote_code
    require_trust(folder, trusted)
    assert spec.samples is not None
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    model, exports = spec.model, spec.model.is_dir()
    versions = _versions(["transformers", *["torch"] * exports])
    try:
        with scratch_folder() as scratch, closing(Builder(scratch, Clock())) as child:
            count = child.run(_LIMIT, count_samples, spec.samples, task)
            if exports:
                weights = [path for each in _WEIGHTS for path in sorted(folder.glob(each))]
                # The preprocessor gives the export its inputs and their fixed sizes.
                sources = [*side_files(folder), *weights]
                key = [*map(file_hash, sources), task.loader, opset, versions]
                name = folder.parent.name if folder.is_relative_to(cache_folder()) else folder.name
                model = cache_folder() / "exports" / digest(key)[:16] / name / "model.onnx"
                if not model.is_file():
                    say(f"Exporting {name} for {task.name}. The budget starts after that.")
                    draft = scratch / "export" / model.name
                    child.run(_LIMIT, export, folder, task, opset or _OPSET, trusted, draft)
                    _keep(draft.parent, model.parent)
            say(f"Making feeds of {count} samples with the model's own preprocessor")
            arguments = folder, task, model, spec.samples, spec.batch_size, trusted
            made = child.run(_LIMIT, write_feeds, *arguments, draft := scratch / "feeds")
            files = [*sorted(draft.iterdir()), *side_files(folder)]
            feeds = cache_folder() / "samples" / digest([*map(file_hash, files)])[:16]
            _keep(draft, feeds)
    except ChildError as error:
        raise InputError(f"Cannot prepare {folder} for {task.name}: {error}") from None
    for notice in made.notices:
        say(f"Note: {notice}")
    return {
        "model": model,
        "inputs": feeds,
        "hub_folder": folder,
        "measure": spec.measure or {made.output: task.measure},
        "mask": spec.mask or made.mask,
    }


def _versions(packages: Iterable[str]) -> list[str]:
    try:
        return [*map(importlib.metadata.version, packages)]
    except importlib.metadata.PackageNotFoundError as error:
        raise InputError(
            f'--samples needs {error.name}: pip install "onnx-autotune[export]"'
        ) from None


def _keep(draft: Path, place: Path) -> None:
    """Move a finished folder into the cache, where another command may just have put the same."""
    place.parent.mkdir(parents=True, exist_ok=True)
    if not place.exists():
        draft.rename(place)
