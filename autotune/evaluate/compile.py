"""The full compile of a finalist, into the EPContext model that is checked, timed and shipped."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path

from autotune.builder.cache import CHAMPION, Candidate
from autotune.builder.processes import Processes
from autotune.measure.child import RequestFailed
from autotune.model.facts import ModelFile
from autotune.targets.observation import compiling


def compile_context(
    processes: Processes, store: Path, candidate: Candidate, embedded: bool
) -> Candidate:
    """Compile into the folder `store`, unless it is there: two compiles can differ in bytes."""
    folder = store / candidate.fingerprint
    if not folder.is_dir():
        draft = folder.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        with processes.worker() as worker:
            plan = compiling(candidate.plan, processes.target.profile, CHAMPION, embedded=embedded)
            worker.open(candidate.built.file, plan.data())
            files = worker.written(f"{Path(CHAMPION).stem}*")
        if CHAMPION not in files:
            raise RequestFailed("the provider wrote no compiled model", "")
        draft.mkdir(parents=True)
        for name, data in files.items():
            (draft / Path(name).name).write_bytes(data)
        with processes.worker() as worker:
            worker.open(_read(draft), candidate.plan.data())
        draft.rename(folder)
    return stored_context(store, candidate)


def stored_context(store: Path, candidate: Candidate) -> Candidate:
    """Give a candidate its compiled model, if there is one."""
    folder = store / candidate.fingerprint
    return replace(candidate, compiled=_read(folder) if (folder / CHAMPION).is_file() else None)


def _read(folder: Path) -> ModelFile:
    companions = sorted(path.name for path in folder.iterdir() if path.name != CHAMPION)
    return ModelFile.read(folder / CHAMPION, tuple(companions))
