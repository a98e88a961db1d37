"""Starting, resuming and exporting: each opens a folder, a store and processes for a `Run`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from optuna.samplers import BaseSampler

from autotune.builder.processes import open_processes
from autotune.bundle.contents import read_recipe
from autotune.configs.exchange import check_document
from autotune.disk import cache_folder, is_full
from autotune.errors import (
    InputError,
    Interrupted,
    Unavailable,
    out_of_memory,
    quoted,
    require_utf8,
    resume_command,
)
from autotune.measure.client import Unreachable
from autotune.measure.clock import Clock
from autotune.objective.objective import objectives_of
from autotune.objective.resource_limits import read_resource_limits
from autotune.objective.task import Task
from autotune.report.schema import Report
from autotune.space.assemble import check_names
from autotune.space.catalog import read_catalog
from autotune.spec import Spec, absolute_paths
from autotune.store.address import Address, database_at, holds_study
from autotune.store.membership import Membership
from autotune.store.store import ABSOLUTE, SPEC, Store
from autotune.study import folder as folders
from autotune.study.prepare.warm_start import winning_knobs
from autotune.study.progress import Progress
from autotune.study.run import Run
from autotune.study.search.chosen_sampler import make_sampler
from autotune.study.state import GIVEN, HINTS, SEARCHED, STAGE, require_study_plugins, stage_of
from autotune.study.study_file import relocated
from autotune.targets.target import Target

_BESIDE_CACHES = {"latency", "tail", "throughput", "offload", "size"}


def start(
    spec: Spec,
    progress: Progress,
    started: float,
    absolute: Sequence[str] = (),
    sampler: BaseSampler | None = None,
    *,
    shared: bool = True,
    overtime: float = 0,
) -> Report:
    """Run a new study, whose budget counts from `started` on the monotonic clock.

    The user wrote the paths in `absolute` as such, so they do not follow a copy of the study.
    A storage that is not `shared` is not offered to other workers. A confirmation that is nearly
    done may take up to `overtime` seconds more.
    """
    cache_folder()  # Refuses a cache that the runtime could not read.
    target = _target(spec)
    check_settings(spec)
    hints = [knobs for other in spec.warm_start for knobs in winning_knobs(other)]
    recipe = read_recipe(spec.recipe) if spec.recipe else None
    if spec.storage:
        database_at(spec.storage)
    folder = folders.choose(spec)
    with folders.tentative(folder), folders.hold(folder):
        folders.require_unused(folder)
        keep, clock = False, Clock(spec.budget, started, overtime)
        try:
            with (
                _resumable(folder),
                open_processes(target, clock, folder / folders.SCRATCH) as processes,
            ):
                attributes = (
                    STAGE.entry("prepare")
                    | HINTS.entry(hints)
                    | GIVEN.entry(recipe)
                    | ABSOLUTE.entry([*absolute])
                )
                Store.create(folder, spec, attributes)
                keep = True
                with Store.open(folder, spec.storage) as store:
                    _announce(folder, store, progress, shared=shared and bool(spec.storage))
                    try:
                        return Run(folder, store, processes, progress, sampler).tune()
                    except Exception as error:
                        may_pass = isinstance(
                            error, Unavailable | Unreachable | OSError | MemoryError
                        )
                        keep = may_pass or bool(store.trials())
                        raise
        except Exception:
            if not keep:  # The corrected command can then use the same folder.
                Store.discard(folder, spec.storage)
            raise


def resume_study(
    folder: Path,
    changes: Mapping[str, Any],
    progress: Progress,
    started: float,
    sampler: BaseSampler | None = None,
    *,
    overtime: float = 0,
) -> Report:
    """Resume a study, with those of its settings replaced that are not None in `changes`."""
    folder, url = folder.expanduser().absolute(), changes.get("storage")
    address = Address.of(folder, url)
    cache_folder()  # Refuses a cache that the runtime could not read.
    with folders.hold(folder), _resumable(folder), Store.open(folder, url) as store:
        require_study_plugins(store)
        before = store.spec
        given = {name: value for name, value in changes.items() if value is not None}
        progress.note(*store.located.notices(given))
        spec = relocated(before, changes)
        if spec.quick and stage_of(store) == "done":
            spec = spec.model_copy(update={"quick": False})
        if spec.sampler != before.sampler and spec.sampler:
            make_sampler(spec.sampler)
        Membership(store).require_no_coordinator(folder)
        if url:
            address.point(folder)
        if spec.trials != before.trials and stage_of(store) == "finalize":
            store.put(STAGE, "search")
            store.put(SEARCHED, None)
        store.put(ABSOLUTE, sorted({*(store.get(ABSOLUTE) or ()), *absolute_paths(given)}))
        store.put(SPEC, spec.model_copy(update={"budget": before.budget}))
        clock = Clock(spec.budget, started, overtime)
        with open_processes(_target(spec), clock, folder / folders.SCRATCH) as processes:
            return Run(folder, store, processes, progress, sampler).tune()


def export_trial(folder: Path, number: int, out: Path, progress: Progress) -> Report:
    """Publish one trial of the study in a folder into `out`."""
    folder, out = (path.expanduser().absolute() for path in (folder, out))
    Address.of(folder)  # Refuses a folder without a study, which `hold` would create.
    require_utf8(out.resolve())
    folders.require_unused(out)
    with folders.hold(folder), Store.open(folder) as store:
        require_study_plugins(store)
        spec = store.spec
        progress.note(*store.located.notices())
        clock = Clock(spec.budget)
        with open_processes(_target(spec), clock, folder / folders.SCRATCH) as processes:
            return Run(folder, store, processes, progress).export(number, out)


def check_settings(spec: Spec) -> None:
    """Read each setting that can be bad, before anything is written."""
    target = Target.of(spec)
    check_document(target)
    check_names(read_catalog(target.name, spec.space), spec)
    objectives_of(spec)
    if spec.sampler is not None:
        make_sampler(spec.sampler)
    read_resource_limits(spec.limit)
    Task.of(spec)
    if (file := spec.save_calibration) and (
        file.is_dir() or any(p.is_file() for p in file.parents)
    ):
        raise InputError(f"--save-calibration takes a file, and {file} cannot be one.")


def _target(spec: Spec) -> Target:
    """Let the provider keep what it compiles, unless loading is part of what is measured."""
    return replace(Target.of(spec), caches=set(spec.aims) <= _BESIDE_CACHES)


def _announce(folder: Path, store: Store, progress: Progress, *, shared: bool) -> None:
    progress.say(f"Study folder: {folder}")
    if shared:
        words = [
            "autotune",
            "worker",
            "--storage",
            store.connection.database.url,
            "--study",
            store.name,
        ]
        progress.say(f"Others can join with: {quoted(words)}")


@contextmanager
def _resumable(folder: Path) -> Iterator[None]:
    """Add the command that goes on to the errors that a study outlasts."""
    try:
        yield
    except KeyboardInterrupt:
        if holds_study(folder):
            raise Interrupted(folder) from None
        raise
    except Unreachable as error:
        raise Unreachable(f"{error} Once it is back: {resume_command(folder)}") from None
    except (Unavailable, OSError, MemoryError) as error:
        if isinstance(error, OSError) and not is_full(folder, error):
            raise
        cause = (
            str(error)
            if isinstance(error, Unavailable)
            else f"The disk that holds {folder} is full."
        )
        if isinstance(error, MemoryError):
            cause = out_of_memory(error)
        then = f" No finished trial is lost. Once that is mended: {resume_command(folder)}"
        raise Unavailable(f"{cause}{then * holds_study(folder)}") from None
