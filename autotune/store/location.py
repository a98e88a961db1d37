"""Finding a study's files after its folder was moved or copied, alone or with its project.

A study stores absolute paths, and in `out` the folder that it was in. From another folder, each
file is looked for at the same place relative to the study. See docs/settings.md for the rules.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from autotune.model.facts import ModelFile
from autotune.spec import Spec, map_paths
from autotune.store.address import holds_study

# What a study reads whenever it resumes, beside the settings that only name a place.
_READ = ("model", "inputs", "dataset", "custom_ops", "evaluator", "space", "load_calibration")
_PLACES = ("evaluator_folder", "save_calibration")


@dataclass(frozen=True)
class Located:
    """A spec with the paths that are valid now. `notes` say which they are, by setting."""

    spec: Spec
    notes: dict[str, list[str]] = field(default_factory=dict)

    def notices(self, given: Collection[str] = ()) -> list[str]:
        """Say which files are used, but for the settings that the user has `given` again."""
        replaced = {*given, *(("inputs", "dataset") if {"inputs", "dataset"} & {*given} else ())}
        return [
            note for name, notes in self.notes.items() if name not in replaced for note in notes
        ]


def locate(
    spec: Spec, folder: Path, absolute: Collection[str], measured: ModelFile | None
) -> Located:
    """Adapt a stored spec to its study's folder.

    The user gave the paths in `absolute` as such, and `measured` is the model that was tuned.
    """
    folder = folder.resolve()
    before = spec.out or _guess_folder(spec.model, folder)
    if before == folder:
        return Located(spec.model_copy(update={"out": folder}))
    # If the study alone was moved, a file of the same name beside it is a coincidence.
    model = _beside(spec.model, before, folder)
    copied = holds_study(before) or (model != spec.model and _is(model, measured))
    notes: dict[str, list[str]] = {}
    followed = []

    def find(name: str, path: str) -> str:
        old, own = Path(path), _beside(Path(path), before, folder)
        if name not in (*_READ, "runner"):
            return path
        has_own = own != old and own.exists()
        if has_own and (not old.exists() or (copied and path not in absolute)):
            notes.setdefault(name, []).append(f"The study uses {own} in place of {old}.")
            followed.append(name)
            return str(own)
        if name in _READ and old.exists():
            other = f", not {own}" * has_own
            notes.setdefault(name, []).append(f"The study still uses {old}{other}.")
        return path

    def place(name: str, path: str) -> str:
        if name not in _PLACES or not followed or path in absolute:
            return path
        own = _beside(Path(path), before, folder)
        return str(own) if name == "save_calibration" or own.is_dir() else path

    settings = map_paths(map_paths(spec.model_dump(), find), place) | {"out": folder}
    moved = {"out": [f"The study in {folder} was moved or copied from {before}."]}
    # A guess that changed nothing may be wrong, so it only names the files.
    return Located(Spec.model_validate(settings), moved | notes if spec.out or followed else notes)


def _beside(path: Path, before: Path, folder: Path) -> Path:
    """Give the path that is to `folder` what `path` is to `before`."""
    try:
        return Path(os.path.normpath(folder / os.path.relpath(path, before)))
    except ValueError:  # They are on different drives.
        return path


def _is(path: Path, model: ModelFile | None) -> bool:
    with suppress(OSError):
        return model is not None and ModelFile.read(path, model.weights).sha256 == model.sha256
    return False


def _guess_folder(model: Path, folder: Path) -> Path:
    """Release 0.1.0 stored no folder unless `--out` was given: look for a copy of the model."""
    guesses = []
    for root in folder.parents:
        if model.is_relative_to(root):
            break
        for old_root in model.parents:
            if (root / model.relative_to(old_root)).is_file():
                before = old_root / folder.relative_to(root)
                if holds_study(before):
                    return before
                if root == folder.parent or not model.exists():
                    guesses.append(before)
    return guesses[0] if guesses else folder
